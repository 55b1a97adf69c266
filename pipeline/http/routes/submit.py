"""`POST /jobs` and `POST /predict`. They are plain ASGI, because a request object costs as much as the job does."""

import contextlib
from collections.abc import Callable

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from pipeline.core.jobs import Job
from pipeline.http.auth import Caller
from pipeline.http.delivery.job_response import has_only_invalid_inputs, response_of, wanted_type
from pipeline.http.delivery.job_watcher import Waiter
from pipeline.http.request import parameters
from pipeline.http.request.body_reader import LARGE_BYTES
from pipeline.http.request.headers import Headers
from pipeline.http.service import Service
from pipeline.http.threads import in_thread_if
from pipeline.index.contract import DiskFull, Jobs
from pipeline.jobs.building import build_job
from pipeline.jobs.refusals import Problem, unavailable
from pipeline.jobs.submission import Submission, fingerprint

PREDICT_STATUSES = {"succeeded": 200, "failed": 500, "timed_out": 504, "cancelled": 409, "queued": 202, "running": 202}


class Submitter:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._location = f"{service.config.root_path}/jobs/"

    async def jobs(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        seconds = parameters.wait_seconds(scope["query_string"], headers)
        waiter, media_type = await self._submit(scope["caller"], headers, receive, seconds)
        job = unless_deleted(await waiter.answer)
        status = 200 if seconds and job.finished_at is not None else 202
        response = await response_of(self._service, job, status, media_type, {"location": self._location + job.id})
        await response(scope, receive, send)

    async def predict(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        if scope["query_string"] and parameters.query(scope["query_string"], ["wait"]):
            raise Problem(400, "/predict waits until the job ends; to wait for less, use POST /jobs?wait=SECONDS.")
        waiter, media_type = await self._submit(scope["caller"], headers, receive, None)
        await self.respond_when_ended(waiter, media_type, send, keyed=b"idempotency-key" in headers)

    async def respond_when_ended(self, waiter: Waiter, media_type: bytes, send: Send, *, keyed: bool) -> None:
        """Answers a caller of `/predict`."""
        job = await self.outcome(waiter, keyed=keyed)
        location = {"location": self._location + job.id} if job.finished_at is None else {}
        is_invalid = job.status == "failed" and await has_only_invalid_inputs(self._service, job)
        status = 422 if is_invalid else PREDICT_STATUSES[job.status]
        response = await response_of(self._service, job, status, media_type, location)
        await response({"type": "http"}, waiter.receive, send)

    async def outcome(self, waiter: Waiter, *, keyed: bool = False) -> Job:
        """For a caller who waits. If it leaves, its job is cancelled, unless it has a key to come back with."""
        try:
            job = unless_deleted(await waiter.answer)
        except ClientDisconnect:
            if not keyed:
                await self.write_unless_disk_full(lambda jobs: jobs.cancel(waiter.id))
            raise
        if job.finished_at is None and self._service.watcher.is_closed:  # It will ask again after the restart.
            await self.write_unless_disk_full(lambda jobs: jobs.keep([job.id]))
        return job

    def enqueue(
        self,
        caller: Caller,
        headers: Headers,
        submission: Submission,
        receive: Receive,
        seconds: float | None,
        key: str | None = None,
        digest: bytes | None = None,
        *,
        paths_as_text: bool = False,
        patience: float | None = None,
    ) -> Waiter:
        """With no `seconds`, the caller waits for the end, or gives the job up after `patience`."""
        service, waits = self._service, seconds is None
        job = build_job(
            submission,
            service.config,
            waits=waits,
            key=key,
            fingerprint=digest,
            paths_as_text=paths_as_text,
            team=caller.team,
            trace=service.spans.begin(headers) if service.spans else b"",
        )
        if service.is_draining:
            raise unavailable("The server is draining, and takes no new jobs.")
        service.note_request()
        waiter = Waiter(service.watcher.loop.create_future(), receive, patience if waits else seconds)
        service.submit_batcher.submit(job, submission.size, waiter)
        return waiter

    async def _submit(
        self, caller: Caller, headers: Headers, receive: Receive, seconds: float | None
    ) -> tuple[Waiter, bytes]:
        key = parameters.idempotency_key(headers[b"idempotency-key"]) if b"idempotency-key" in headers else None
        submission = await self._service.bodies.read(headers, receive)
        files = self._service.files
        drafts = submission.drafts()
        try:
            digest = None
            if key is not None:
                is_large = bool(drafts) or submission.size > LARGE_BYTES
                digest = await in_thread_if(is_large, lambda: fingerprint(submission, files))
            waiter = self.enqueue(caller, headers, submission, receive, seconds, key, digest)
        except BaseException:
            files.discard(drafts)
            raise
        return waiter, wanted_type(headers.get(b"accept", b""), submission.msgpack)

    async def write_unless_disk_full(self, write: Callable[[Jobs], object]) -> None:
        with contextlib.suppress(DiskFull):
            await self._service.writes.do(write)


def unless_deleted(job: Job | None) -> Job:
    if job is None:
        raise Problem(404, "The job was deleted while you waited for it.")
    return job
