"""From a whole body to a submission: quickly if it is small and flawless, else carefully and with a reason."""

import difflib
from typing import Any

import msgspec
from msgspec import Raw

from pipeline.http.body.checking import check_input
from pipeline.http.body.messages import Body, malformed_json, quote, reason
from pipeline.http.body.scanners import NOT_MSGPACK_CONTAINERS
from pipeline.http.body.submission import (
    MAX_PRIORITY,
    MAX_QUEUE_TIMEOUT,
    JobRequest,
    Priority,
    QueueTimeout,
    Submission,
)
from pipeline.http.problems import Problem

FIELDS = JobRequest.__struct_fields__
THE_FIELDS = "a request has only " + ", ".join(f"`{name}`" for name in FIELDS)

# Beside its own errors, which are ValueErrors only in newer versions, msgspec lets out UnicodeDecodeError,
# TypeError for an unhashable key, and OverflowError.
_UNDECODABLE = (msgspec.DecodeError, ValueError, TypeError, OverflowError)


class _EncodedRequest(JobRequest):
    inputs: list[Raw]


class QuickDecoder:
    """The usual request in two passes of C. It declines whatever it cannot cheaply prove to be in order."""

    def __init__(self, *, msgpack: bool, inputs: int, depth: int) -> None:
        codec: Any = msgspec.msgpack if msgpack else msgspec.json
        self._skim = codec.Decoder(Raw).decode
        self._request = codec.Decoder(_EncodedRequest).decode
        self._anything = codec.Decoder().decode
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
        except (*_UNDECODABLE, RecursionError):
            return None
        if len(request.inputs) > self._inputs:
            return None
        for name in names:
            if body.count(name.encode()) != 1:  # It may be a repeated field, of which the decoder keeps the last.
                return None
        return Submission(request.inputs, self._msgpack, request.priority, request.queue_timeout, size)

    def _most_containers(self, body: bytes) -> int:
        if self._msgpack:
            return len(body.translate(None, NOT_MSGPACK_CONTAINERS))
        return body.count(b"[") + body.count(b"{")


def decode_scanned(body: Body, *, msgpack: bool, field_count: int) -> Submission:
    """Decodes a body that a scanner has passed. The inputs stay encoded, as views of it."""
    try:
        fields = _fields(body, msgpack, field_count)
        priority = _priority(fields["priority"], msgpack) if "priority" in fields else None
        queue_timeout = _queue_timeout(fields["queue_timeout"], msgpack) if "queue_timeout" in fields else None
        return Submission(_inputs(fields["inputs"], msgpack), msgpack, priority, queue_timeout, len(body))
    except RecursionError:
        raise Problem(413, "An input is nested too deeply to decode, whatever limits.nesting allows.") from None


def _decode(data: Any, msgpack: bool, kind: Any = Any) -> Any:
    return msgspec.msgpack.decode(data, type=kind) if msgpack else msgspec.json.decode(data, type=kind)


def _fields(body: Body, msgpack: bool, field_count: int) -> dict[str, Raw]:
    try:
        given = _decode(body, msgpack, dict[str, Raw])
    except msgspec.ValidationError as error:
        raise Problem(422, _not_a_request(error)) from None
    except _UNDECODABLE as error:
        detail = f"The body is not valid msgpack: {reason(error)}." if msgpack else malformed_json(body, error)
        raise Problem(400, detail) from None
    fields = {_field_name(name): value for name, value in given.items()}
    if "inputs" not in fields:
        raise Problem(422, 'The field `inputs` is missing; send an object such as {"inputs": ["a", "b"]}.')
    if len(fields) < field_count:
        which = "`inputs`" if len(fields) == 1 else "one of " + ", ".join(f"`{name}`" for name in fields)
        raise Problem(422, f"The request gives {which} more than once; give each field once.")
    return fields


def _not_a_request(error: Exception) -> str:
    if "`key`" in str(error):
        return f"The names of a request's fields must be text: {THE_FIELDS}."
    if _found(error) == "a list":
        return 'The body is a bare list; wrap it in an object, as in {"inputs": [...]}.'
    return f'The body is {_found(error)}; send an object such as {{"inputs": ["a", "b"]}}.'


def _found(error: Exception) -> str:
    """What came instead of the expected type."""
    kind = reason(error).rpartition("got ")[2].strip("`")
    names = {"array": "a list", "object": "an object", "str": "a string", "bool": "a boolean", "null": "null"}
    return "a number" if kind in ("int", "float") else names.get(kind, "a value of another type")


def _field_name(given: str) -> str:
    name = given[:64].lower()
    if name in FIELDS:
        return name
    nearest = difflib.get_close_matches(name, FIELDS, n=1, cutoff=0.6)
    hint = f" Did you mean `{nearest[0]}`?" if nearest else ""
    raise Problem(422, f"Unknown field {quote(given)}: {THE_FIELDS}.{hint}")


def _inputs(encoded: Raw, msgpack: bool) -> list[Raw]:
    try:
        inputs: list[Raw] = _decode(encoded, msgpack, list[Raw])
    except _UNDECODABLE as error:
        detail = f"`inputs` must be a list, not {_found(error)}; put even a single input in a list."
        raise Problem(422, detail) from None
    for position, raw in enumerate(inputs):
        try:
            check_input(raw, msgpack=msgpack)
        except _UNDECODABLE as error:
            raise Problem(422, f"inputs[{position}] cannot be decoded: {reason(error)}.") from None
    return inputs


def _priority(encoded: Raw, msgpack: bool) -> int | None:
    try:
        number = _decode(encoded, msgpack, int | float | None)
        if isinstance(number, float) and number.is_integer():
            number = int(number)
        return None if number is None else msgspec.convert(number, Priority)
    except _UNDECODABLE:
        expected = f"a whole number from -{MAX_PRIORITY} to {MAX_PRIORITY}"
        raise Problem(422, f"`priority` must be {expected}{_instead(encoded, msgpack)}.") from None


def _queue_timeout(encoded: Raw, msgpack: bool) -> float | None:
    try:
        seconds: float | None = _decode(encoded, msgpack, QueueTimeout | None)
    except _UNDECODABLE:
        expected = f"a number of seconds above 0 and at most {MAX_QUEUE_TIMEOUT} (a year)"
        raise Problem(422, f"`queue_timeout` must be {expected}{_instead(encoded, msgpack)}.") from None
    return seconds


def _instead(encoded: Raw, msgpack: bool) -> str:
    return "" if msgpack else ", not " + quote(bytes(memoryview(encoded)[:200]).decode(errors="ignore"))
