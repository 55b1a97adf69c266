"""The fields of one request. Those that the translation takes out are its own, and the rest become the job's params."""

from typing import Any

import msgspec
from msgspec import Raw

from pipeline.core.encoded_values import JSON
from pipeline.http.dialects.openai.errors import ApiError
from pipeline.jobs.body.decoding import UNDECODABLE
from pipeline.jobs.body.error_messages import Body, malformed_json, reason
from pipeline.jobs.refusals import quoted

REQUIRED: Any = object()


class Fields:
    def __init__(self, given: dict[str, Raw], size: int) -> None:
        """A field that is `null` counts as left out."""
        self.size = size
        self._given = {name: value for name, value in given.items() if memoryview(value)[0] != ord("n")}

    @classmethod
    def in_body(cls, body: Body | Raw) -> "Fields":
        """For JSON that is within the limits."""
        try:
            return cls(msgspec.json.decode(body, type=dict[str, Raw]), len(body))
        except msgspec.ValidationError:
            raise ApiError(400, 'The body must be a JSON object, such as {"model": "NAME", ...}.') from None
        except (*UNDECODABLE, RecursionError) as error:
            raise ApiError(400, malformed_json(bytes(body), error, "input")) from None

    def take(self, name: str, kind: Any, expected: str, default: Any = None) -> Any:
        value = self.peek(name, kind, expected, default)
        self._given.pop(name, None)
        return value

    def peek(self, name: str, kind: Any, expected: str, default: Any = None) -> Any:
        """The field stays among the params."""
        if (given := self._given.get(name)) is None:
            if default is REQUIRED:
                raise ApiError(400, f"`{name}` is missing; it must be {expected}.", name, "missing_required_parameter")
            return default
        try:
            return msgspec.json.decode(given, type=kind)
        except UNDECODABLE as error:
            raise ApiError(400, f"`{name}` must be {expected}: {reason(error)}.", name, "invalid_value") from None

    def refuse(self, name: str, harmless: tuple[object, ...], why: str) -> None:
        """For what no answer of ours could honour."""
        if (given := self.take(name, Any, "JSON")) is not None and given not in harmless:
            raise ApiError(400, f"`{name}` is not supported: {why}.", name, "unsupported_parameter")

    def as_params(self, most: int) -> bytes:
        if not self._given:
            return b""
        if len(encoded := msgspec.json.encode(self._given)) > most:
            name = max(self._given, key=lambda name: len(self._given[name]))
            raise ApiError(400, f"The options take over {most} bytes, and {quoted(name)} is the largest.", name[:100])
        try:
            msgspec.json.decode(encoded)
        except UNDECODABLE as error:
            raise ApiError(400, f"An option cannot be decoded: {reason(error)}.") from None
        return JSON + encoded
