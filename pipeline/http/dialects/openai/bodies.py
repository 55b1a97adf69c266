"""Reads a request's body, before it is known which pipeline the request is for."""

import contextlib
import shutil
from collections.abc import Collection
from pathlib import Path

import msgspec
from msgspec import Raw
from msgspec.structs import astuple, replace
from starlette.requests import Request

from pipeline.core.config import Limits
from pipeline.http.dialects.openai.errors import ApiError
from pipeline.http.dialects.openai.fields import Fields
from pipeline.http.request.body_reader import LARGE_BYTES, Receiver
from pipeline.http.service import Service
from pipeline.http.threads import in_thread_if
from pipeline.jobs.body.buffering import Collector, Dialect
from pipeline.jobs.body.content_type import Format, declared_format
from pipeline.jobs.body.decoding import decode_request
from pipeline.jobs.body.error_messages import Body
from pipeline.jobs.body.form_reader import FormReader
from pipeline.jobs.body.parser import QUICK_BYTES
from pipeline.jobs.body.uploads import Upload, Uploads
from pipeline.jobs.body.value_count import HEAVY
from pipeline.jobs.refusals import quoted
from pipeline.jobs.submission import MAX_PARAMS

MOST_OPTION_BYTES = 2 * 1024 * 1024
"""For a chat, whose `tools` can be long. It has one input, so its params are passed on only once at each stage."""

_DIALECT = Dialect(("input", "messages", "documents"), 2 * MOST_OPTION_BYTES, (), decode_request)
_PLAIN = declared_format(b"", b"")
_MOST_PARTS = 100


def loosest(limits: Collection[Limits]) -> Limits:
    return Limits(*map(max, zip(*map(astuple, limits), strict=True)))


async def read_json(request: Request, limits: Limits, scratch: Path) -> Body:
    """Within the limits, and in UTF-8."""
    headers = dict(request.scope["headers"])
    declared = declared_format(headers.get(b"content-type", b""), headers.get(b"content-encoding", b""))
    if declared.msgpack or declared.boundary:
        raise ApiError(415, "This route takes JSON.")
    receiver = Receiver(limits, headers, request.receive)
    first = await receiver.next_chunk()
    if not (declared.compression or declared.charset or receiver.has_more) and _is_plainly_within(first, limits):
        return first
    with contextlib.closing(Collector(declared, limits, scratch, _DIALECT)) as collector:
        await receiver.stream(collector.feed, declared.compression, first)
        return (await in_thread_if(collector.size > LARGE_BYTES, collector.finish)).body


def require_within(body: Body, limits: Limits, scratch: Path) -> None:
    """For a body that was read under other limits, or from a file."""
    if not (isinstance(body, bytes) and _is_plainly_within(body, limits)):
        with contextlib.closing(Collector(_PLAIN, limits, scratch, _DIALECT)) as collector:
            for start in range(0, len(body), QUICK_BYTES):
                collector.feed(body[start : start + QUICK_BYTES])
            collector.finish()


def _is_plainly_within(body: bytes, limits: Limits) -> bool:
    is_small = len(body) <= min(QUICK_BYTES, limits.body, limits.values // HEAVY)
    is_plain = is_small and body.startswith(b'{"') and body.count(b"[") + body.count(b"{") <= limits.nesting
    return is_plain and body.decode(errors="ignore").encode() == body


class Form(FormReader):
    """One file, in the part `file`, and fields of text. A name that ends in `[]` makes a list."""

    def __init__(self, boundary: str, uploads: Uploads) -> None:
        super().__init__(boundary, uploads)
        self._fields: dict[str, object] = {}
        self._parts = 0

    @classmethod
    async def read(cls, request: Request, limits: Limits, uploads: Uploads) -> tuple[Fields, Upload]:
        headers = dict(request.scope["headers"])
        declared: Format = declared_format(headers.get(b"content-type", b""), headers.get(b"content-encoding", b""))
        if not declared.boundary:
            raise ApiError(400, "This route takes a form; with curl, use -F file=@FILE.", "file")
        form = cls(declared.boundary, uploads)
        await Receiver(limits, headers, request.receive).stream(form.feed, declared.compression)
        form._require_complete()
        if not uploads.all:
            raise ApiError(400, "The form has no file in a part named `file`; with curl, use -F file=@FILE.", "file")
        given = {name: Raw(msgspec.json.encode(value)) for name, value in form._fields.items()}
        return Fields(given, uploads.size), uploads.all[0]

    def _begin_part(self, name: str, file_name: str | None) -> None:
        self._parts += 1
        if self._parts > _MOST_PARTS or name in self._fields or (name == "file" and self._uploads.all):
            raise ApiError(400, f"The form has {quoted(name)} more than once, or has too many parts.", name[:100])
        if name == "file":
            self._uploads.begin(file_name or "file")
        else:
            self._expect_text(name, MAX_PARAMS)

    def _take_text(self, name: str, text: str) -> None:
        if name.endswith("[]"):
            earlier = self._fields.get(name[:-2])
            self._fields[name[:-2]] = [*earlier, text] if isinstance(earlier, list) else [text]
        elif text:
            self._fields[name] = _number_in(text) if name in ("temperature", "expires_after[seconds]") else text


def moved(upload: Upload, source: Service, target: Service) -> Upload:
    """A file can come before the `model` that says whose spool it belongs in. It may take long."""
    if source is target:
        return upload
    key, path = target.files.create()
    try:
        target.files.require_room((draft := source.files.path(upload.file.key)).stat().st_size, for_new_job=True)
        shutil.move(draft, path)
    except BaseException:
        target.files.discard([key])
        raise
    return replace(upload, file=replace(upload.file, key=key))


def _number_in(text: str) -> object:
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(text, type=int | float)
    return text
