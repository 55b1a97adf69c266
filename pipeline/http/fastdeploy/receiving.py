"""Receiving a body that may be a bare list, under the same limits as any other."""

import re
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace
from starlette.requests import Request

from pipeline.core.config import Limits
from pipeline.http.body.form import Form
from pipeline.http.body.formats import OPENING_BYTES, Format, declared_format
from pipeline.http.body.intake import MAX_FIELDS
from pipeline.http.body.messages import Body, too_large, too_many_inputs
from pipeline.http.body.pace import MIN_RATE, PATIENCE, Pace
from pipeline.http.body.receiving import receive_pieces
from pipeline.http.body.scanners import ENVELOPE, MAPS, JsonScanner, MsgpackScanner
from pipeline.http.body.store import Store
from pipeline.http.body.submission import deepest
from pipeline.http.body.text import Transcoder
from pipeline.http.fastdeploy.wire import Wire
from pipeline.http.problems import Problem

_NO_PICKLE = (
    "Pickle is never accepted, because loading it runs code of the sender's choice; use input_type=msgpack or json. "
    "An FDClient changes to msgpack by itself when it is made anew."
)
# By how a body opens: whether the request named msgpack, if that matters, and what is wrong.
_MISTAKES = (
    (rb"\Z", None, 'The body is empty; send a list of inputs, such as ["a", "b"].'),
    (rb"\x80[\x02-\x05]", None, _NO_PICKLE),
    (rb"\x28\xb5\x2f\xfd", None, "The body is compressed with zstd; compress it once, and add compressed=true."),
    (rb"\x1f\x8b", None, "The body is compressed with gzip; send it with `Content-Encoding: gzip`."),
    (rb"[\[{]", True, "The body looks like JSON, not msgpack; send it with input_type=json."),
    (rb"[\x80-\x9f\xdc-\xdf]", False, "The body is not JSON. For msgpack, send it with input_type=msgpack."),
)


def format_of(request: Request, wire: Wire) -> Format:
    """fastDeploy goes by the query alone, so a `Content-Type` that is not ours means nothing."""
    if wire.encoding == "pickle":
        raise Problem(400, _NO_PICKLE)
    headers = dict(request.scope["headers"])
    content_type = headers.get(b"content-type", b"")
    if not content_type.lower().startswith((b"application/json", b"text/plain", b"multipart/form-data")):
        content_type = b""
    declared = declared_format(content_type, b"zstd" if wire.compressed else headers.get(b"content-encoding", b""))
    return replace(declared, msgpack=wire.encoding == "msgpack")


async def receive_body(request: Request, declared: Format, limits: Limits, take: Callable[[bytes], None]) -> None:
    """Gives `take` the body, decompressed, in small pieces."""
    if int(request.headers.get("content-length", 0)) > limits.body:
        raise too_large(limits)
    pace = Pace(PATIENCE, MIN_RATE)
    await receive_pieces(await pace.wait(request.receive()), request.receive, pace, declared, limits, take)


class AnyNamesForm(Form):
    """In fastDeploy 2, a file's part may have any name."""

    def _begin_part(self) -> None:
        if re.search(rb"(?i);\s*+filename\*?\s*+=", self._headers):
            name = rb'(?i);\s*+name\s*+=\s*+("(?:[^"\\]++|\\.)*+"|[^;\r]*)'
            self._headers[:] = re.sub(name, b'; name="inputs"', self._headers, count=1)
        super()._begin_part()


class Whole(Struct, frozen=True):
    """JSON in UTF-8, or msgpack, which is within the limits and so is safe to decode."""

    body: Body
    msgpack: bool
    is_object: bool
    fields: int


class Gathering:
    """Call `take` for each piece, then `finish`; and `close` whatever happens."""

    def __init__(self, declared: Format, limits: Limits, scratch: Path) -> None:
        self._declared = declared
        self._limits = limits
        self._opening: bytes | None = b""
        self._transcoder: Transcoder | None = None
        self._scanner = MsgpackScanner() if declared.msgpack else JsonScanner()
        self._is_object: bool | None = None
        self._store = Store(scratch)

    def take(self, piece: bytes, *, final: bool = False) -> None:
        if self._opening is not None:
            piece = self._opening = self._opening + piece
            if len(piece) < OPENING_BYTES and not final:
                return
            self._open(piece)
        if self._transcoder:
            piece = self._transcoder.feed(piece, final=final)
        if self._store.size + len(piece) > self._limits.body:
            raise too_large(self._limits, ", as UTF-8,")
        self._measure(piece)
        self._store.write(piece)

    def finish(self) -> Whole:
        self.take(b"", final=True)
        self._scanner.finish()
        return Whole(self._store.whole(), self._declared.msgpack, bool(self._is_object), self._scanner.fields)

    def close(self) -> None:
        self._store.close()

    def _open(self, opening: bytes) -> None:
        self._opening = None
        for pattern, msgpack, detail in _MISTAKES:
            if msgpack in (None, self._declared.msgpack) and re.match(pattern, opening):
                raise Problem(400, detail)
        if not self._declared.msgpack:
            self._transcoder = Transcoder(opening, self._declared.charset)

    def _measure(self, piece: bytes) -> None:
        scanner, msgpack = self._scanner, self._declared.msgpack
        if self._is_object is None and (start := piece if msgpack else piece.lstrip()):
            self._is_object = start[0] in (MAPS if msgpack else b"{")
            if not self._is_object:  # A scanner looks for the inputs inside an object.
                scanner.feed(b"\x81\xa0" if msgpack else b'{"":')
        scanner.feed(piece)
        if scanner.inputs > self._limits.inputs:
            raise too_many_inputs(self._limits.inputs)
        if scanner.depth > (most := deepest(self._limits)) + ENVELOPE:
            raise Problem(413, f"An input has more levels than limits.nesting allows, which is {most}; flatten it.")
        if scanner.fields > MAX_FIELDS:
            raise Problem(400, f"The body has over {MAX_FIELDS} fields; put the inputs in a list.")
