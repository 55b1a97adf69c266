"""Decodes a whole body into a submission, or says what is wrong with it."""

import difflib
from typing import Any

import msgspec
from msgspec import Raw

from pipeline.core.encoded_values import JSON, MSGPACK
from pipeline.jobs.body.base64_files import SHAPE, Base64Decoder
from pipeline.jobs.body.buffering import ScannedBody
from pipeline.jobs.body.error_messages import Body, malformed_json, reason, repeated, too_large_field
from pipeline.jobs.body.input_check import check_input
from pipeline.jobs.body.limit_scanners import NOT_MSGPACK_CONTAINERS
from pipeline.jobs.body.uploads import Uploads
from pipeline.jobs.refusals import Problem, quoted
from pipeline.jobs.submission import (
    MAX_FUNCTION,
    MAX_METADATA,
    MAX_PARAMS,
    MAX_PRIORITY,
    MAX_QUEUE_TIMEOUT,
    MAX_URL,
    Function,
    JobRequest,
    Priority,
    QueueTimeout,
    Submission,
    Url,
)

FIELDS = JobRequest.__struct_fields__
_THE_FIELDS = "a request has only " + ", ".join(f"`{name}`" for name in FIELDS)

# Beside its own errors, which are ValueErrors only in newer versions, msgspec lets out UnicodeDecodeError,
# TypeError for an unhashable key, and OverflowError.
UNDECODABLE = (msgspec.DecodeError, ValueError, TypeError, OverflowError)
_NULLS = (b"null", b"\xc0")
_BINARY = b"\xc4\xc5\xc6"
_OPTIONS: dict[str, tuple[Any, str]] = {
    "priority": (Priority, f"a whole number from -{MAX_PRIORITY} to {MAX_PRIORITY}"),
    "queue_timeout": (QueueTimeout, f"a number of seconds above 0 and at most {MAX_QUEUE_TIMEOUT} (a year)"),
    "params": (dict[str, Any], "an object with text for keys"),
    "metadata": (dict[str, Any], "an object with text for keys"),
    "function": (Function, f"text of 1 to {MAX_FUNCTION} characters"),
    "webhook": (Url, f"text of 1 to {MAX_URL} characters"),
}
"""Each optional field's type, and that type in words."""


class QuickDecoder:
    """Decodes the usual small request with msgspec alone. It declines whatever it cannot cheaply prove to be valid."""

    def __init__(self, *, msgpack: bool, inputs: int, depth: int) -> None:
        codec: Any = msgspec.msgpack if msgpack else msgspec.json
        self._skim = codec.Decoder(Raw).decode
        self._request = codec.Decoder(JobRequest).decode
        self._anything = codec.Decoder().decode
        self._encode = codec.encode
        self._tag = MSGPACK if msgpack else JSON
        self._msgpack = msgpack
        self._inputs = inputs
        self._depth = depth

    def decode(self, body: bytes) -> Submission | None:
        size = len(body)
        if size > self._depth and self._most_containers(body) > self._depth:
            return None
        try:
            if self._msgpack:
                self._skim(body)  # Finds a lying length without allocating for it.
            request = self._request(body)
            names = self._anything(body)
        except (*UNDECODABLE, RecursionError):
            return None
        if request.inputs is None or request.files is not None or len(request.inputs) > self._inputs:
            return None
        for name in names:
            if body.count(name.encode()) != 1:  # It may be a repeated field, of which the decoder keeps the last.
                return None
        params = self._tag + self._encode(request.params) if request.params else b""
        timing, metadata = (request.priority, request.queue_timeout), None
        if request.metadata is not None:
            try:
                metadata = _metadata_in_json(request.metadata)
            except Problem:
                return None
        return Submission(
            request.inputs, self._msgpack, *timing, size, params, request.function, request.webhook, "", metadata
        )

    def _most_containers(self, body: bytes) -> int:
        if self._msgpack:
            return len(body.translate(None, NOT_MSGPACK_CONTAINERS))
        return body.count(b"[") + body.count(b"{")


def decode_request(scanned: ScannedBody, uploads: Uploads) -> Submission:
    """The inputs stay encoded, as views of the body. `uploads` has the files that were taken out of it on the way."""
    msgpack = scanned.msgpack
    try:
        fields = _fields(scanned.body, msgpack, scanned.fields)
        options = {name: _option(name, fields[name], msgpack) for name in _OPTIONS if name in fields}
        if options.pop("params", None):
            options["params"] = (MSGPACK if msgpack else JSON) + bytes(fields["params"])
        if options.get("metadata") is not None:
            options["metadata"] = _metadata_in_json(options["metadata"])
        timing = options.pop("priority", None), options.pop("queue_timeout", None)
        if "files" not in fields:
            return Submission(_inputs(fields["inputs"], msgpack), msgpack, *timing, len(scanned.body), **options)
        _files(fields["files"], msgpack, uploads)
        return Submission(uploads.all, msgpack, *timing, uploads.size, **options)
    except RecursionError:
        raise Problem(413, "An input is nested too deeply to decode, whatever limits.nesting allows.") from None


def _decode(data: Any, msgpack: bool, kind: Any = Any) -> Any:
    return msgspec.msgpack.decode(data, type=kind) if msgpack else msgspec.json.decode(data, type=kind)


def _fields(body: Body, msgpack: bool, field_count: int) -> dict[str, Raw]:
    try:
        given = _decode(body, msgpack, dict[str, Raw])
    except msgspec.ValidationError as error:
        raise Problem(422, _not_a_request(error)) from None
    except UNDECODABLE as error:
        detail = f"The body is not valid msgpack: {reason(error)}." if msgpack else malformed_json(body, error)
        raise Problem(400, detail) from None
    fields = {field_name(name): value for name, value in given.items()}
    if "inputs" not in fields and "files" not in fields:
        raise Problem(422, 'The field `inputs` is missing; send an object such as {"inputs": ["a", "b"]}.')
    if len(fields) < field_count:
        which = f"`{next(iter(fields))}`" if len(fields) == 1 else "one of " + ", ".join(f"`{name}`" for name in fields)
        raise repeated(which)
    if "inputs" in fields and "files" in fields:
        absent = next((name for name in ("files", "inputs") if bytes(memoryview(fields[name])[:5]) in _NULLS), None)
        if absent is None:
            raise Problem(422, "The request has both `inputs` and `files`; give one, and put options in `params`.")
        del fields[absent]
    return fields


def _not_a_request(error: Exception) -> str:
    if "`key`" in str(error):
        return f"The names of a request's fields must be text: {_THE_FIELDS}."
    if _found(error) == "a list":
        return 'The body is a bare list; wrap it in an object, as in {"inputs": [...]}.'
    return f'The body is {_found(error)}; send an object such as {{"inputs": ["a", "b"]}}.'


def _found(error: Exception) -> str:
    """What came instead of the expected type."""
    kind = reason(error).rpartition("got ")[2].strip("`")
    names = {"array": "a list", "object": "an object", "str": "a string", "bool": "a boolean", "null": "null"}
    return "a number" if kind in ("int", "float") else names.get(kind, "a value of another type")


def field_name(given: str) -> str:
    name = given[:64].lower()
    if name in FIELDS:
        return name
    nearest = difflib.get_close_matches(name, FIELDS, n=1, cutoff=0.6)
    hint = f" Did you mean `{nearest[0]}`?" if nearest else " A predictor's own options go in `params`."
    raise Problem(422, f"Unknown field {quoted(given)}: {_THE_FIELDS}.{hint}")


def _inputs(encoded: Raw, msgpack: bool) -> list[Raw]:
    try:
        inputs: list[Raw] = _decode(encoded, msgpack, list[Raw])
    except UNDECODABLE as error:
        detail = f"`inputs` must be a list, not {_found(error)}; put even a single input in a list."
        raise Problem(422, detail) from None
    for position, raw in enumerate(inputs):
        try:
            check_input(raw, msgpack=msgpack)
        except UNDECODABLE as error:
            raise Problem(422, f"inputs[{position}] cannot be decoded: {reason(error)}.") from None
    return inputs


def _files(encoded: Raw, msgpack: bool, uploads: Uploads) -> None:
    """Those of msgpack, and any in JSON that were not recognised on the way in."""
    try:
        for name, raw in _decode(encoded, msgpack, dict[str, Raw]).items():
            if msgpack and memoryview(raw)[0] in _BINARY:
                uploads.begin(name)
                uploads.write(_decode(raw, msgpack, memoryview))
            else:
                Base64Decoder(uploads, name).feed(_decode(raw, msgpack, str).encode(), final=True)
    except UNDECODABLE:
        raise Problem(422, SHAPE) from None
    uploads.end()


def _metadata_in_json(metadata: dict[str, Any]) -> bytes:
    try:
        encoded = msgspec.json.encode(metadata)
    except UNDECODABLE as error:
        raise Problem(422, f"`metadata` must have a form in JSON: {reason(error)}.") from None
    if len(encoded) > MAX_METADATA:
        raise too_large_field("metadata", MAX_METADATA)
    return encoded


def _option(name: str, encoded: Raw, msgpack: bool) -> Any:
    if name in ("params", "metadata") and len(encoded) > MAX_PARAMS:
        raise too_large_field(name, MAX_PARAMS if name == "params" else MAX_METADATA)
    kind, expected = _OPTIONS[name]
    try:
        if name == "priority" and isinstance(number := _decode(encoded, msgpack, float | None), float):
            return msgspec.convert(int(number) if number.is_integer() else number, kind)  # 1.0 is whole too.
        return _decode(encoded, msgpack, kind | None)
    except UNDECODABLE:
        instead = "" if msgpack else ", not " + quoted(bytes(memoryview(encoded)[:200]).decode(errors="ignore"))
        raise Problem(422, f"`{name}` must be {expected}{instead}.") from None
