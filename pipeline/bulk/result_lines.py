"""Writes and checks one line of the output. It opens with its row's number and input, to show whose it is."""

import hashlib
import json
import re
from typing import Any

import msgspec

from pipeline.bulk.rows import Row
from pipeline.client.errors import InputError

_encode = msgspec.json.Encoder().encode


class _Outcome(msgspec.Struct, gc=False):
    row: int
    error: dict[str, Any] | None = None


class _Line(msgspec.Struct, gc=False):
    input: msgspec.Raw
    sha256: str = ""
    output: msgspec.Raw = msgspec.Raw(b"null")
    error: dict[str, Any] | None = None
    version: str = ""
    has_nan: bool = False


class Earlier(msgspec.Struct, gc=False):
    """A row's result in an earlier output."""

    digest: str
    rest: bytes
    has_failed: bool
    version: str
    has_nan: bool


_decode = msgspec.json.Decoder(_Outcome).decode
_decode_all = msgspec.json.Decoder(_Line).decode
_VERSION = re.compile(rb',"version":"([^"]*)"}\n')


def opening(number: int, row: Row) -> bytes:
    start = b'{"row":%d,"input":%b,' % (number, _encode(row.input))
    if row.keep is not None:
        start += b'"keep":%b,' % _encode(row.keep)
    return start + b'"sha256":"%b",' % row.sha256.encode() if row.sha256 else start


def line_of(start: bytes, outcome: Any, version: str, *, has_nan: bool) -> bytes:
    if isinstance(outcome, InputError):
        error = {"stage": outcome.stage, "code": outcome.code, "message": outcome.message}
        return start + rest_of(None, error, version, has_nan)
    return start + rest_of(outcome, None, version, has_nan)


def rest_of(output: Any, error: dict[str, Any] | None, version: str, has_nan: bool) -> bytes:
    """What follows a line's opening."""
    end = b',"has_nan":true' * has_nan + (b',"version":%b}\n' % _encode(version) if version else b"}\n")
    return b'"output":%b%b' % (_encode(output), end) if error is None else b'"error":%b%b' % (_encode(error), end)


def has_nan(start: bytes, row: Row) -> bool:
    """Or an infinity. Its line shows either as null, so `--reuse` could take it for another input."""
    if b"null" not in start:
        return False
    try:
        json.dumps(row.input, allow_nan=False, default=str, skipkeys=True)
    except ValueError:
        return True
    return False


def digest(input: bytes | msgspec.Raw, sha256: str, options: str) -> str:
    """Of all that the predictors were given for a row."""
    return hashlib.blake2b(b"%b\n%b" % (f"{options}{sha256}".encode(), input), digest_size=12).hexdigest()


def digest_of(row: Row, options: str) -> str:
    return digest(_encode(row.input), row.sha256 or "", options)


def earlier_in(line: bytes, options: str) -> Earlier:
    own = _decode_all(line)
    rest = rest_of(own.output, own.error, own.version, own.has_nan)
    return Earlier(digest(own.input, own.sha256, options), rest, own.error is not None, own.version, own.has_nan)


def version_in(line: bytes) -> bytes:
    found = _VERSION.fullmatch(line, max(0, line.rfind(b',"version":"')))
    return found[1] if found else b""


def is_whole(line: bytes, number: int) -> bool:
    try:
        return line.endswith(b"\n") and _decode(line).row == number
    except (msgspec.DecodeError, ValueError):
        return False


def starts_right(piece: bytes, number: int) -> bool:
    """Whether that row's line could start so, even if its write was cut short. A power cut can leave zeros too."""
    start, written = b'{"row":%d,"input":' % number, piece.rstrip(b"\0")
    return start.startswith(written) or written.startswith(start)


def is_success(line: bytes, start: bytes) -> bool:
    return line.startswith(start + b'"output":')


def error_in(line: bytes) -> dict[str, Any] | None:
    return _decode(line).error if b',"error":{"stage":' in line else None
