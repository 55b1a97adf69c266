"""Counting inputs and nesting in a body that arrives in pieces, without decoding or keeping it.

A scanner is exact for a well-formed body. For any other it is right up to the first mistake, where the decoder stops.
"""

import re

from pipeline.http.problems import Problem

ENVELOPE = 2
"""The levels around each input: the request's object, and its list."""

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_JSON_TOKENS = re.compile(rb",+|.")


class Scanner:
    def __init__(self) -> None:
        self.fields = 0
        """Entries of the outermost object, repeated names included."""
        self.inputs = 0
        """Items of the longest list directly in that object. Only `inputs` may be one, so no name need be read."""
        self.depth = 0
        """The most lists and objects that were open at once."""

    def feed(self, piece: bytes) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Called after the last piece."""


class JsonScanner(Scanner):
    """Reads UTF-8. It counts commas, so an empty list or object counts as holding one item."""

    def __init__(self) -> None:
        super().__init__()
        self._escaped = False
        self._in_string = False
        self._level = 0
        self._in_request = False
        self._items = 0  # In the list that is open directly in the request; 0 if what is open there is no list.

    @property
    def is_between_fields(self) -> bool:
        return self._in_request and self._level == 1 and not self._in_string

    def feed(self, piece: bytes) -> None:
        level, depth = self._level, self.depth
        for token in _JSON_TOKENS.findall(self._structure(piece)):
            if token in b"[{":
                level += 1
                if level > depth:
                    depth = level
                if level <= ENVELOPE:
                    self._open(level, token)
            elif token in b"]}":
                level -= 1
            elif level <= ENVELOPE:
                self._count(level, len(token))
        self._level, self.depth = level, depth

    def _structure(self, piece: bytes) -> bytes:
        """The brackets and commas that lie outside strings."""
        if self._escaped:
            piece = b"\\" + piece
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escaped = piece.endswith(b"\\")
        # Two quotes in a row have nothing of interest between them, whether they open or close a string.
        parts = piece.translate(None, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        outside = parts[self._in_string :: 2]
        self._in_string ^= len(parts) % 2 == 0
        return b"".join(outside)

    def _open(self, level: int, bracket: bytes) -> None:
        if level == 1:
            self._in_request = bracket == b"{"
            self.fields = int(self._in_request)
        else:
            self._items = int(self._in_request and bracket == b"[")
            self.inputs = max(self.inputs, self._items)

    def _count(self, level: int, commas: int) -> None:
        if level == 1 and self._in_request:
            self.fields += commas
        elif level == ENVELOPE and self._items:
            self._items += commas
            self.inputs = max(self.inputs, self._items)


# By first byte: how many bytes follow in a value of fixed size.
FIXED_SIZE = {
    **dict.fromkeys((*range(0x80), 0xC0, 0xC2, 0xC3, *range(0xE0, 0x100)), 0),
    **{0xA0 + size: size for size in range(32)},  # Short strings
    **{first + step: 2**step for first in (0xCC, 0xD0) for step in range(4)},  # Unsigned and signed integers
    **{0xD4 + step: 1 + 2**step for step in range(5)},  # Extensions, with their type byte
    0xCA: 4,
    0xCB: 8,
}
# By first byte: the width of the length that follows it.
LENGTH_WIDTH = {
    **dict.fromkeys(range(0x80, 0xA0), 0),
    **dict.fromkeys((0xC4, 0xC7, 0xD9), 1),
    **dict.fromkeys((0xC5, 0xC8, 0xDA, 0xDC, 0xDE), 2),
    **dict.fromkeys((0xC6, 0xC9, 0xDB, 0xDD, 0xDF), 4),
}
MAPS = frozenset((*range(0x80, 0x90), 0xDE, 0xDF))
CONTAINERS = frozenset((*MAPS, *range(0x90, 0xA0), 0xDC, 0xDD))
EXTENSIONS = frozenset((0xC7, 0xC8, 0xC9))  # A type byte follows the length, which does not count it.

NOT_MSGPACK_CONTAINERS = bytes(set(range(256)) - CONTAINERS)

RUN = 32
RUN_OF_NUMBERS = re.compile(
    rb"(?:\xcb.{8}|[\x00-\x7f\xe0-\xff\xc0\xc2\xc3]|[\xcd\xd1]..|[\xca\xce\xd2].{4}|[\xcc\xd0].|[\xcf\xd3].{8}){%d}"
    % RUN,
    re.DOTALL,
)


class MsgpackScanner(Scanner):
    """Also proves that every announced length is really there, before a decoder can allocate for it."""

    def __init__(self) -> None:
        super().__init__()
        self._left = 1  # Values still to come in the innermost container; at first, the body's only value.
        self._outer: list[int] = []  # The same for each container around it.
        self._skip = 0
        self._partial_header = b""
        self._in_request = False

    def feed(self, piece: bytes) -> None:
        data, self._partial_header = self._partial_header + piece, b""
        at, end, left, outer = self._skip, len(data), self._left, self._outer
        while at < end:
            while not left:
                if not outer:
                    raise Problem(400, "More bytes follow the msgpack value; send one map for each request.")
                left = outer.pop()
            # Tried once in a run's length, so that a failed match costs little for each value.
            if left % RUN == 0 and (run := RUN_OF_NUMBERS.match(data, at)):
                at, left = run.end(), left - RUN
                continue
            tag = data[at]
            if tag in FIXED_SIZE:
                at, left = at + 1 + FIXED_SIZE[tag], left - 1
                continue
            if tag not in LENGTH_WIDTH:
                raise Problem(400, f"The body is not valid msgpack: no value starts with byte 0x{tag:02X}.")
            start = at + 1 + LENGTH_WIDTH[tag]
            if start > end:
                self._partial_header, at = data[at:], end
                break
            length = int.from_bytes(data[at + 1 : start]) if tag >= 0xC0 else tag & 0x0F
            if tag in CONTAINERS:
                outer.append(left - 1)
                at, left = start, 2 * length if tag in MAPS else length
                self._open(len(outer), tag in MAPS, length)
            else:
                at, left = start + length + (tag in EXTENSIONS), left - 1
        self._skip, self._left = at - end, left

    def finish(self) -> None:
        if self._skip or self._left or any(self._outer):
            raise Problem(400, "The msgpack body is truncated: it announces more than it holds.")

    def _open(self, level: int, is_map: bool, length: int) -> None:
        if level > self.depth:
            self.depth = level
        if level == 1 and is_map:
            self._in_request, self.fields = True, length
        elif level == ENVELOPE and self._in_request and not is_map:
            self.inputs = max(self.inputs, length)
