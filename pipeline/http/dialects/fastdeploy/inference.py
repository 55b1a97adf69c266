"""`/infer` and `/sync`, which wait for a job, and version 1's `/async` and `/result`."""

import contextlib
import uuid
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from pipeline.core.jobs import Job
from pipeline.core.text import encodable
from pipeline.http.auth import caller_of
from pipeline.http.delivery.job_response import has_only_invalid_inputs
from pipeline.http.delivery.job_watcher import Waiter
from pipeline.http.dialects.fastdeploy import body_formats, decoding
from pipeline.http.dialects.fastdeploy.query_numbers import seconds_in
from pipeline.http.dialects.fastdeploy.recent_totals import RecentTotals
from pipeline.http.dialects.fastdeploy.reply_encoding import Answer, ReplyEncoding, reply_encoding_of
from pipeline.http.errors import as_problem
from pipeline.http.request import parameters
from pipeline.http.request.body_reader import LARGE_BYTES, Receiver
from pipeline.http.routes.submit import Submitter, unless_deleted
from pipeline.http.service import Service
from pipeline.jobs.body.buffering import Collector
from pipeline.jobs.body.content_type import Format
from pipeline.jobs.refusals import Problem

_QUERY = ("unique_id", "timeout", "input_type", "compressed", "async")
_UNKNOWN = "There is no job with this unique_id. One that has ended is forgotten after keep_results."


class _Call(Struct, frozen=True):
    request: Request
    query: Mapping[str, str]
    encoding: ReplyEncoding
    declared: Format


class Inference:
    def __init__(self, service: Service, recent: RecentTotals) -> None:
        self._service = service
        self._recent = recent
        self._submitter = Submitter(service)

    async def infer(self, call: _Call) -> Response:
        timeout = seconds_in("timeout", call.query["timeout"]) if call.query.get("timeout") else None
        job = await self._submitter.outcome(await self._enqueue(call, None, timeout))
        label = call.query.get("unique_id") or job.id
        if job.finished_at is not None:
            is_invalid = job.status == "failed" and await has_only_invalid_inputs(self._service, job)
            return await self._reply(call, job, label, 200 if job.status == "succeeded" else 400 if is_invalid else 500)
        if self._service.watcher.is_closed:
            why = f"The server is stopping, and goes on with the job when it starts; ask /result for {job.id}."
            return call.encoding.response(Answer(False, label, reason=why), 503, self._location(job))
        await self._submitter.write_unless_disk_full(lambda jobs: jobs.cancel(job.id))
        self._recent.client_timeouts += 1
        return call.encoding.response(Answer(False, label, reason="client_timeout"), 500, self._location(job))

    async def submit(self, call: _Call) -> Response:
        job = unless_deleted(await (await self._enqueue(call, 0.0, None)).answer)
        return call.encoding.response(Answer(True, job.id), 200, self._location(job))

    async def result(self, call: _Call) -> Response:
        config = self._service.config
        with contextlib.closing(
            Collector(call.declared, config.limits, Path(config.state), body_formats.DIALECT)
        ) as body:
            await self._receiver(call).stream(body.feed, call.declared.compression)
            if body.size > LARGE_BYTES:
                raise Problem(413, "The body is too long for one that only names a `unique_id`.")
            id = decoding.id_in(body.finish())
        is_visible = await self._service.visible(caller_of(call.request), [id])
        if not is_visible or (job := await self._service.watcher.wait(id, call.request.receive, 0)) is None:
            return call.encoding.response(Answer(False, id, reason=_UNKNOWN), 200)
        return await self._reply(call, job, id, 200)

    async def _enqueue(self, call: _Call, seconds: float | None, patience: float | None) -> Waiter:
        self._recent.in_use.set()
        dialect = body_formats.DIALECT if seconds is None else body_formats.ASYNC_DIALECT
        submission = await self._service.bodies.read_rest(self._receiver(call), call.declared, dialect)
        try:
            caller, receive = caller_of(call.request), call.request.receive
            return self._submitter.enqueue(
                caller,
                dict(call.request.scope["headers"]),
                submission,
                receive,
                seconds,
                paths_as_text=True,
                patience=patience,
            )
        except BaseException:
            self._service.files.discard(submission.drafts())
            raise

    def _receiver(self, call: _Call) -> Receiver:
        return self._service.bodies.receiver(dict(call.request.scope["headers"]), call.request.receive)

    async def _reply(self, call: _Call, job: Job, label: str, status: int) -> Response:
        by_name = not call.declared.boundary
        return await call.encoding.response_of(self._service, job, label, status, self._location(job), by_name=by_name)

    def _location(self, job: Job) -> dict[str, str]:
        return {"Location": f"{self._service.config.root_path}/jobs/{job.id}"}


async def in_dialect(handle: Callable[[_Call], Awaitable[Response]], request: Request) -> Response:
    """Encodes refusals as the request was encoded, because fdclient decodes any reply so, whatever its status."""
    query: Mapping[str, str] = {}
    encoding = ReplyEncoding()
    try:
        query = parameters.query(request.scope["query_string"], _QUERY)
        encoding = reply_encoding_of(query, request.headers.get("content-type", "").partition(";")[0])
        return await handle(_Call(request, query, encoding, body_formats.format_of(request, encoding)))
    except Exception as error:
        if (problem := as_problem(error)) is None:
            raise
        answer = Answer(False, query.get("unique_id") or str(uuid.uuid4()), reason=encodable(problem.detail))
        return encoding.response(answer, 400 if problem.status in (415, 422) else problem.status, problem.headers)
