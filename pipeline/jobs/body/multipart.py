"""A `multipart/form-data` body: its parts named `inputs` are the inputs, and the others are the request's fields."""

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from pipeline.core.config import Limits
from pipeline.jobs.body.buffering import ScannedBody
from pipeline.jobs.body.decoding import FIELDS, decode_request, field_name
from pipeline.jobs.body.error_messages import repeated, too_many_inputs
from pipeline.jobs.body.form_reader import MOST_TEXT, FormReader
from pipeline.jobs.body.limit_scanners import JsonScanner
from pipeline.jobs.body.uploads import Upload, Uploads
from pipeline.jobs.refusals import Problem, quoted
from pipeline.jobs.submission import MAX_PARAMS, Submission

_IN_JSON = ("params", "metadata", "priority", "queue_timeout")


class FormParser(FormReader):
    def __init__(self, boundary: str, limits: Limits, uploads: Uploads, *, any_file_is_input: bool = False) -> None:
        super().__init__(boundary, uploads)
        self._any_file_is_input = any_file_is_input
        self._limits = limits
        self._inputs: list[Raw | Upload] = []
        self._fields: dict[str, bytes] = {}

    def finish(self) -> Submission:
        self._require_complete()
        if not self._inputs:
            raise Problem(422, "The form has no part named `inputs`; with curl, use -F inputs=@FILE.")
        body = msgspec.json.encode({"inputs": []} | {name: Raw(value) for name, value in self._fields.items()})
        rest = decode_request(
            ScannedBody(body, msgpack=False, is_object=True, fields=len(self._fields) + 1), self._uploads
        )
        return replace(rest, inputs=self._inputs, size=self._uploads.size + self._text_bytes)

    def _begin_part(self, name: str, file_name: str | None) -> None:
        name = "inputs" if self._any_file_is_input and file_name is not None else name.removesuffix("[]").lower()
        name = field_name(name) if file_name is None or name in FIELDS else "files"
        if name == "files":
            raise Problem(422, "In a form, each file is a part named `inputs`; with curl, use -F inputs=@FILE.")
        if name in self._fields:
            raise repeated(f"`{name}`")
        if name == "inputs" and len(self._inputs) == self._limits.inputs:
            raise too_many_inputs(self._limits.inputs)
        if name == "inputs" and file_name is not None:
            self._inputs.append(self._uploads.begin(file_name))
        else:
            self._expect_text(name, MOST_TEXT if name == "inputs" else MAX_PARAMS)

    def _take_text(self, name: str, text: str) -> None:
        if name == "inputs":
            self._inputs.append(Raw(msgspec.json.encode(text)))
        elif not text.strip():
            self._fields[name] = b"null"  # A browser sends the fields that were left empty too.
        else:
            self._fields[name] = self._as_json(text) if name in _IN_JSON else msgspec.json.encode(text)

    def _as_json(self, text: str) -> bytes:
        scanner, encoded = JsonScanner(), text.encode()
        scanner.feed(encoded)
        if scanner.depth > self._limits.nesting:
            raise Problem(413, f"`{self._name}` is nested too deeply; flatten it, or raise limits.nesting.")
        try:
            msgspec.json.decode(encoded)
        except (msgspec.DecodeError, ValueError):
            raise Problem(422, f"The part `{self._name}` must hold JSON, but it is {quoted(text)}.") from None
        return encoded
