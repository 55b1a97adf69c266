"""`/v1/files`: the files of requests that batches run, and the files of their results."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Annotated, Literal

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import FileResponse, Response

from pipeline.core.config import Limits
from pipeline.core.request_files import StoredFile, new_id
from pipeline.http.auth import caller_of
from pipeline.http.delivery.job_response import json_response
from pipeline.http.delivery.large_reply import Streamed
from pipeline.http.dialects.openai import batch_file, lookup
from pipeline.http.dialects.openai.bodies import Form, moved
from pipeline.http.dialects.openai.errors import ApiError
from pipeline.http.dialects.openai.fields import REQUIRED
from pipeline.http.dialects.openai.models import Models
from pipeline.http.request import parameters
from pipeline.http.service import Service
from pipeline.jobs.body.form_reader import MOST_TEXT
from pipeline.jobs.body.uploads import Uploads
from pipeline.jobs.refusals import Problem

KEPT_SECONDS = 30 * 86400
KeptSeconds = Annotated[int, Meta(ge=3600, le=KEPT_SECONDS)]

_LARGEST_PAGE = 10_000
_PIECE_BYTES = 256_000
_HEADERS = {"Content-Type": "application/octet-stream", "X-Content-Type-Options": "nosniff"}
_TOO_LARGE = f"A file may have {batch_file.MOST_BYTES} bytes; split it."


async def list_or_upload(models: Models, request: Request) -> Response:
    if request.method == "POST":
        return json_response(_described(await _upload(models, request)))
    query = parameters.query(request.scope["query_string"], ["after", "limit", "order", "purpose"])
    limit = parameters.whole_number("limit", query.get("limit", str(_LARGEST_PAGE)), 1, _LARGEST_PAGE)

    def described(file: StoredFile) -> dict[str, object] | None:
        own = _described(file)
        return own if query.get("purpose") in (None, own["purpose"]) else None

    return await lookup.page(models, request, StoredFile, query, limit, described)


async def read_or_delete(models: Models, request: Request) -> Response:
    service, file = await lookup.find(models, caller_of(request), StoredFile, request.path_params["id"])
    if request.method != "DELETE":
        return json_response(_described(file))
    await service.writes.do(lambda jobs: jobs.expire_file(file.id))
    service.has_expired_files = True
    service.has_file_runs.set()
    return json_response({"id": file.id, "object": "file", "deleted": True})


async def content(models: Models, request: Request) -> Response:
    service, file = await lookup.find(models, caller_of(request), StoredFile, request.path_params["id"])
    if file.key:
        if not (path := await asyncio.to_thread(service.files.path, file.key)).exists():
            raise ApiError(404, "The file was removed from the server's state folder; upload it again.")
        return FileResponse(path, headers=_HEADERS)
    pieces = _results(service, file)
    return Streamed(await anext(pieces), pieces, 200, _HEADERS | {"Content-Length": str(file.size)})


async def _upload(models: Models, request: Request) -> StoredFile:
    """It goes to the model of its first request. If that is none of ours, the batch says so."""
    caller = caller_of(request)
    first = service = models.open_to(caller)[0]
    with contextlib.ExitStack() as drafts:
        drafts.callback((uploads := Uploads(first.files, 1)).discard)
        try:
            fields, upload = await Form.read(request, Limits(body=batch_file.MOST_BYTES + MOST_TEXT), uploads)
        except Problem as problem:
            raise ApiError(413, _TOO_LARGE, "file") if "limits.body" in problem.detail else problem from None
        if uploads.size > batch_file.MOST_BYTES:
            raise ApiError(413, _TOO_LARGE, "file")
        fields.take("purpose", Literal["batch"], "batch, since files are kept only for batches", REQUIRED)
        seconds = fields.take("expires_after[seconds]", KeptSeconds, "from an hour to 30 days", KEPT_SECONDS)
        model = await asyncio.to_thread(batch_file.first_model, first.files.path(upload.file.key))
        with contextlib.suppress(ApiError):
            service = models.find(caller, model, None).service
        key, now = (await asyncio.to_thread(moved, upload, first, service)).file.key, time.time()
        drafts.callback(service.files.discard, [key])
        file = StoredFile(new_id("file-"), caller.confined_to or 0, upload.name, uploads.size, now, now + seconds, key)
        await service.large_writes.do(lambda jobs: jobs.add_file(file))
    return file


async def _results(service: Service, file: StoredFile) -> AsyncIterator[bytes]:
    start, sent, count = 0, 0, 1
    with service.in_use():
        while sent < file.size:
            lines = await service.slow_reads.do(lambda jobs: jobs.result_lines(file, start, count))  # noqa: B023
            if not lines:
                raise ApiError(404, "The file was deleted while it was being read.")
            yield (piece := b"".join([line.content for line in lines]))
            start, sent = lines[-1].position + 1, sent + len(piece)
            count = max(1, min(2 * count, count * _PIECE_BYTES // len(piece)))


def _described(file: StoredFile) -> dict[str, object]:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size,
        "created_at": int(file.created_at),
        "expires_at": int(file.expires_at),
        "filename": file.name,
        "purpose": "batch" if file.key else "batch_output",
        "status": "processed",
    }
