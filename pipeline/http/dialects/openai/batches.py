"""`/v1/batches`: starting, reading and cancelling the run of a file. `batch_runner.py` does the work."""

import asyncio
import contextlib
import time
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from pipeline.core.config import Limits
from pipeline.core.request_files import FileRun, RunStatus, StoredFile, new_id
from pipeline.http.auth import caller_of
from pipeline.http.delivery.job_response import json_response
from pipeline.http.dialects.openai import batch_file, bodies, lookup
from pipeline.http.dialects.openai.errors import ApiError
from pipeline.http.dialects.openai.fields import REQUIRED, Fields
from pipeline.http.dialects.openai.files import KEPT_SECONDS, KeptSeconds
from pipeline.http.dialects.openai.models import Models
from pipeline.http.dialects.openai.paths import PATHS
from pipeline.http.request import parameters
from pipeline.http.request.body_reader import LARGE_BYTES
from pipeline.jobs.refusals import unavailable

_WINDOW = 24 * 3600
_Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]
_Endpoint = Literal["/v1/embeddings", "/v1/chat/completions", "/v1/rerank"]
_DATED: tuple[RunStatus, ...] = ("in_progress", "cancelling", "completed", "failed", "expired", "cancelled")


class _Expiry(Struct):
    seconds: KeptSeconds


async def list_or_create(models: Models, request: Request) -> Response:
    if request.method == "POST":
        return json_response(_described(await _create(models, request)))
    query = parameters.query(request.scope["query_string"], ["after", "limit"])
    limit = parameters.whole_number("limit", query.get("limit", "20"), 1, 100)
    return await lookup.page(models, request, FileRun, query, limit, _described)


async def read(models: Models, request: Request) -> Response:
    _, run = await lookup.find(models, caller_of(request), FileRun, request.path_params["id"])
    return json_response(_described(run))


async def cancel(models: Models, request: Request) -> Response:
    service, found = await lookup.find(models, caller_of(request), FileRun, request.path_params["id"])
    run = await service.writes.do(lambda jobs: jobs.change_run(found.id, lambda run: run.moved_to("cancelling")))
    if run.status not in ("cancelling", "cancelled"):
        raise ApiError(409, f"The batch is {run.status}, and can no longer be cancelled.", code="batch_has_ended")
    service.has_file_runs.set()
    return json_response(_described(run))


async def _create(models: Models, request: Request) -> FileRun:
    caller = caller_of(request)
    scratch = Path(models.open_to(caller)[0].config.state)
    fields = Fields.in_body(await bodies.read_json(request, Limits(body=LARGE_BYTES), scratch))
    id = fields.take("input_file_id", str, "the id of an uploaded file", REQUIRED)
    endpoint = fields.take("endpoint", _Endpoint, "/v1/embeddings, /v1/chat/completions or /v1/rerank", REQUIRED)
    fields.take("completion_window", Literal["24h"], "24h")
    metadata = fields.take("metadata", _Metadata, "up to 16 texts of 512 characters, with names of up to 64")
    kept = fields.take(
        "output_expires_after", _Expiry, "an object with `seconds`, from an hour to 30 days", _Expiry(KEPT_SECONDS)
    )
    service, file = await lookup.find(models, caller, StoredFile, id)
    if not file.key:
        raise ApiError(400, "That file holds results, and a batch needs one of requests.", "input_file_id")
    model = None  # A batch whose file is gone, or begins with a bad line, says so itself.
    with contextlib.suppress(FileNotFoundError):
        model = await asyncio.to_thread(lambda: batch_file.first_model(service.files.path(file.key)))
    if model is not None and models.find(caller, model or None, None).service is not service:
        raise ApiError(400, "The file was uploaded before its model was served; upload it again.", "input_file_id")
    if model is not None and (task := service.config.task) and endpoint != PATHS[task]:
        detail = (
            f"The file is for {service.config.listed_as or 'this model'}, whose route is {PATHS[task]}, not {endpoint}"
        )
        raise ApiError(400, f"{detail}; check `endpoint`, and the `model` of its first line.", "endpoint")
    if service.is_draining:
        raise unavailable("The server is draining, and takes no new batches.")
    now, team = time.time(), caller.confined_to or 0
    run = FileRun(
        new_id("batch_"),
        team,
        id,
        file.key,
        endpoint,
        metadata,
        kept.seconds,
        "validating",
        {"validating": now},
        now + _WINDOW,
    )
    if not await service.writes.do(lambda jobs: jobs.add_run(run)):
        raise ApiError(404, "The file has just been deleted.", "input_file_id")
    service.has_file_runs.set()
    return run


def _described(run: FileRun) -> dict[str, object]:
    return {
        "id": run.id,
        "object": "batch",
        "endpoint": run.endpoint,
        "input_file_id": run.input_file,
        "completion_window": "24h",
        "status": run.status,
        "output_file_id": run.files[0],
        "error_file_id": run.files[1],
        "errors": {"object": "list", "data": run.bad_lines} if run.bad_lines else None,
        "request_counts": {"total": run.total, "completed": run.counts[0], "failed": run.counts[1]},
        "metadata": run.metadata,
        "created_at": int(run.times["validating"]),
        "expires_at": int(run.expires_at),
        **{f"{status}_at": int(run.times[status]) if status in run.times else None for status in _DATED},
    }
