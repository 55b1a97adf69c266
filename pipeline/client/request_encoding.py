"""Encodes a caller's values as a request body that can be sent any number of times."""

import contextlib
import io
import json
import os
import secrets
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict
from urllib.parse import quote

import msgspec
from msgspec import Raw, Struct

from pipeline.client.errors import InputError
from pipeline.core.errors import PipelineError
from pipeline.core.json_values import NoJsonForm, to_json_value

JSON_TYPE = "application/json"
MSGPACK_TYPE = "application/msgpack"

_PIECE = 256 * 1024
_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
_BINARY = (bytes, bytearray, memoryview)


class MapOptions(TypedDict, total=False):
    params: Mapping[str, Any] | None
    function: str | None
    priority: int | None
    queue_timeout: float | None
    metadata: Mapping[str, Any] | None


class Options(MapOptions, total=False):
    webhook: str | None
    idempotency_key: str | None


class Upload:
    """An input that is in memory here, and reaches the predictor as the `Path` of a file with this name."""

    def __init__(self, name: str, content: bytes) -> None:
        self.name = name
        self.content = content


class EncodedInput(Struct, frozen=True, gc=False):
    """One input, copied so that later changes to the caller's object do not affect it."""

    kind: Literal["msgpack", "json", "file"]
    content: bytes | Path
    size: int
    name: str = ""


class RequestBody(Struct, frozen=True):
    key: str
    media_type: str
    parts: Sequence[bytes | EncodedInput]

    @property
    def size(self) -> int:
        return sum(len(part) if isinstance(part, bytes) else part.size for part in self.parts)

    @property
    def has_files(self) -> bool:
        return len(self.parts) > 1

    def pieces(self) -> Iterator[bytes]:
        for part in self.parts:
            if isinstance(part, bytes):
                yield part
            elif isinstance(part.content, bytes):
                yield part.content
            else:
                yield from _read(part.content, part.size)


def check_options(options: Mapping[str, object], known: type) -> None:
    if unknown := options.keys() - known.__annotations__.keys():
        names = ", ".join(known.__annotations__)
        raise TypeError(f"there is no option {min(unknown)!r}, only {names}; a predictor's own options go in `params`")


def check_inputs(inputs: object) -> None:
    """Iterating over these would quietly give letters, keys, column names or pieces of a file."""
    if isinstance(inputs, str | bytes | bytearray | Mapping | os.PathLike | Upload | io.BufferedIOBase | io.RawIOBase):
        raise TypeError(f"expected a list of inputs, but got a {type(inputs).__name__}; put even one input in a list")
    if hasattr(inputs, "columns") and hasattr(inputs, "to_dict"):
        raise TypeError("expected a list of inputs, but got a data frame; pass one column, or its rows as dicts")


def encode_input(index: int, value: object) -> EncodedInput:
    """Raises InputError."""
    try:
        if isinstance(value, Upload):
            return EncodedInput("file", bytes(value.content), len(value.content), value.name)
        if isinstance(value, os.PathLike):
            return _file(Path(value).absolute())
        if isinstance(value, io.IOBase):
            return _opened(value)
        plain = value if type(value) in _SCALARS else _plain(value)
        try:
            encoded = msgspec.msgpack.encode(plain)
        except OverflowError:
            encoded = _as_json(index, plain, "this input")
            return EncodedInput("json", encoded, len(encoded))
        return EncodedInput("msgpack", encoded, len(encoded))
    except OSError as error:
        raise InputError(index, None, "bad_input", f"cannot read {error.filename or 'it'}: {error.strerror}") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(index, None, "bad_input", str(error)) from None


def encode_request(inputs: Iterable[object], options: Options) -> RequestBody:
    check_options(options, Options)
    check_inputs(inputs)
    values = list(inputs)
    encoded = [encode_input(index, value) for index, value in enumerate(values)]
    for index, value in enumerate(values if any(one.kind == "file" for one in encoded) else ()):
        if isinstance(value, str):
            encoded[index] = EncodedInput("json", value.encode(), len(value.encode()))
        elif encoded[index].kind != "file":
            message = f"beside files a job takes only text, not a {type(value).__name__}; put options in `params`"
            raise InputError(index, None, "bad_input", message)
    return assemble(encoded, options)


def assemble(inputs: Sequence[EncodedInput], options: Options | MapOptions) -> RequestBody:
    """Beside files there may be only bare text. Raises InputError where JSON is needed and cannot hold a value."""
    fields: dict[str, Any] = _plain({name: value for name, value in options.items() if value is not None})
    key = fields.pop("idempotency_key", secrets.token_hex(16))
    if not (isinstance(key, str) and key.isascii() and key.isprintable() and key == key.strip()):
        raise ValueError(f"idempotency_key must be printable ASCII text with no space at its ends, but it is {key!r}")
    if any(one.kind == "file" for one in inputs):
        return _form(key, inputs, fields)
    if all(one.kind == "msgpack" for one in inputs):
        with contextlib.suppress(OverflowError):  # There is an integer past 64 bits in `params`.
            return RequestBody(
                key, MSGPACK_TYPE, [msgspec.msgpack.encode(fields | {"inputs": list(map(_raw, inputs))})]
            )
    values = [
        _raw(one) if one.kind == "json" else Raw(_as_json(index, msgspec.msgpack.decode(_raw(one)), "this input"))
        for index, one in enumerate(inputs)
    ]
    fields = {name: Raw(_as_json(0, value, f"`{name}`")) for name, value in fields.items()}
    return RequestBody(key, JSON_TYPE, [msgspec.json.encode(fields | {"inputs": values})])


def _raw(one: EncodedInput) -> Raw:
    assert isinstance(one.content, bytes)
    return Raw(one.content)


def _form(key: str, inputs: Sequence[EncodedInput], fields: Mapping[str, Any]) -> RequestBody:
    """httpx's own forms hold every file open at once, and read them on the event loop."""
    boundary = secrets.token_hex(16)
    opening = f"--{boundary}\r\nContent-Disposition: form-data; name="
    parts: list[bytes | EncodedInput] = []
    for name, value in fields.items():
        text = value if isinstance(value, str) else _strict_json(value).decode()
        parts.append(f'{opening}"{name}"\r\n\r\n{text}\r\n'.encode())
    for one in inputs:
        name = f"; filename*=UTF-8''{quote(one.name, safe='', errors='replace')}" if one.kind == "file" else ""
        parts += [f'{opening}"inputs"{name}\r\n\r\n'.encode(), one, b"\r\n"]
    return RequestBody(key, f"multipart/form-data; boundary={boundary}", [*parts, f"--{boundary}--\r\n".encode()])


def _file(path: Path) -> EncodedInput:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path} is no file; for a folder, pass the files in it")
    path.open("rb").close()
    return EncodedInput("file", path, status.st_size, path.name)


def _opened(file: io.IOBase) -> EncodedInput:
    """Reads from the start, because a buffer that has just been written is positioned at its end."""
    if isinstance(file, io.TextIOBase) or not file.readable():
        raise ValueError('an open file can be sent only in the mode "rb"; open it so, or pass its Path')
    if file.seekable():
        file.seek(0)
    content, name = bytes(file.read()), getattr(file, "name", None)
    return EncodedInput(
        "file", content, len(content), os.path.basename(name) if name and isinstance(name, str) else "file"
    )


def _read(path: Path, size: int) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            while (piece := file.read(_PIECE)) and (size := size - len(piece)) >= 0:
                yield piece
    except OSError as error:
        raise PipelineError(f"cannot read {path}: {error.strerror}.") from None
    if size:
        raise PipelineError(f"{path} changed while it was being sent; send it once it is whole.")


def _as_json(index: int, plain: object, what: str) -> bytes:
    try:
        encoded, built = _strict_json(plain), msgspec.to_builtins(plain)
        if msgspec.to_builtins(built, str_keys=True) != built:
            raise ValueError("its keys are not all text")
    except (TypeError, ValueError) as error:
        message = f"a job with an integer past 64 bits goes as JSON, which cannot hold {what}: {error}"
        raise InputError(index, None, "bad_input", message) from None
    return encoded


def _strict_json(plain: object) -> bytes:
    """msgspec would quietly turn NaN into null, and bytes into text."""
    return json.dumps(msgspec.to_builtins(plain, builtin_types=_BINARY), allow_nan=False, ensure_ascii=False).encode()


def _plain(value: object) -> Any:
    try:
        return to_json_value(value, _refuse_file)
    except NoJsonForm as error:
        raise TypeError(f"{error}, so it cannot be sent; send plain data, bytes or a Path") from None


def _refuse_file(value: object) -> Any:
    if isinstance(value, os.PathLike | Upload | io.IOBase):
        raise TypeError("a file must be a whole input; inside another value, send its bytes, or its path as a str")
    return NotImplemented
