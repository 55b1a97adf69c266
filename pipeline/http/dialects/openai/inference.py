"""The routes that run one request as one job, and wait for it."""

import asyncio
import contextlib
from collections.abc import Iterable
from pathlib import Path

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from pipeline.core.config import ModelTask
from pipeline.core.jobs import Job
from pipeline.http.auth import caller_of
from pipeline.http.delivery import event_pages
from pipeline.http.delivery.job_response import json_response
from pipeline.http.delivery.job_watcher import Waiter
from pipeline.http.dialects.openai import bodies, chat, errors, tasks
from pipeline.http.dialects.openai.fields import Fields
from pipeline.http.dialects.openai.models import Models, name_of_model
from pipeline.http.dialects.openai.reply_options import ReplyOptions
from pipeline.http.errors import as_problem
from pipeline.http.pipelines import OpenPipeline
from pipeline.http.request.body_reader import LARGE_BYTES
from pipeline.http.routes.submit import unless_deleted
from pipeline.http.threads import in_thread_if
from pipeline.index.contract import Unavailable
from pipeline.jobs.body.uploads import Uploads
from pipeline.jobs.refusals import unavailable
from pipeline.jobs.submission import Submission


async def from_json(models: Models, task: ModelTask, request: Request) -> ASGIApp:
    caller = caller_of(request)
    services = models.open_to(caller)
    limits, scratch = bodies.loosest([service.config.limits for service in services]), Path(services[0].config.state)
    body = await bodies.read_json(request, limits, scratch)
    is_large = len(body) > LARGE_BYTES
    fields = await in_thread_if(is_large, lambda: Fields.in_body(body))
    pipeline = models.find(caller, model := fields.take("model", str, "a text"), task)
    own, model = pipeline.service.config.limits, model or await name_of_model(pipeline.service)
    if own != limits:
        await in_thread_if(is_large, lambda: bodies.require_within(body, own, scratch))
    submission, options = await in_thread_if(is_large, lambda: tasks.translate(task, model, fields, own))
    waiter = _enqueue(pipeline, request, submission, options)
    if options.streams:
        return _Stream(pipeline, unless_deleted(await waiter.answer), options)
    return await _answer(pipeline, waiter, options)


async def transcribe(models: Models, request: Request) -> Response:
    caller = caller_of(request)
    services = models.open_to(caller)
    first = min(services, key=lambda service: service.config.task != "transcription")
    with contextlib.ExitStack() as unless_accepted:
        unless_accepted.callback((uploads := Uploads(first.files, 1)).discard)
        fields, upload = await bodies.Form.read(
            request, bodies.loosest([own.config.limits for own in services]), uploads
        )
        pipeline = models.find(caller, model := fields.take("model", str, "a text"), "transcription")
        service = pipeline.service
        upload = await asyncio.to_thread(bodies.moved, upload, first, service)
        unless_accepted.callback(service.files.discard, [upload.file.key])
        submission, options = tasks.translate("transcription", model or "", fields, service.config.limits, upload)
        waiter = _enqueue(pipeline, request, submission, options)
        unless_accepted.pop_all()
    return await _answer(pipeline, waiter, options)


def _enqueue(pipeline: OpenPipeline, request: Request, submission: Submission, options: ReplyOptions) -> Waiter:
    caller, headers, patience = caller_of(request), dict(request.scope["headers"]), 0.0 if options.streams else None
    return pipeline.submitter.enqueue(caller, headers, submission, request.receive, None, patience=patience)


async def _answer(pipeline: OpenPipeline, waiter: Waiter, options: ReplyOptions) -> Response:
    with pipeline.service.in_use():
        if (job := await pipeline.submitter.outcome(waiter)).finished_at is None:
            await _cancel(pipeline, job)
            raise unavailable("The model is stopping, or could not be loaded; send the request again.")
        answer = await tasks.answer(pipeline.service, job, options)
    response = answer if isinstance(answer, Response) else json_response(answer)
    response.headers["x-request-id"] = job.id
    return response


async def _cancel(pipeline: OpenPipeline, job: Job) -> None:
    """The protocol gives a caller no way to come back for it."""
    with contextlib.suppress(Unavailable):
        await pipeline.submitter.write_unless_disk_full(lambda jobs: jobs.cancel(job.id))


class _Stream:
    """It begins with the first chunk, so that what fails before that still gets its own status."""

    def __init__(self, pipeline: OpenPipeline, job: Job, options: ReplyOptions) -> None:
        self._pipeline, self._job, self._options = pipeline, job, options
        self._has_begun = self._is_whole = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._pipeline.service.in_use():
            try:
                await event_pages.while_connected(self._send_all(send), receive)
            finally:
                if not self._is_whole:
                    await _cancel(self._pipeline, self._job)
        if not self._has_begun:
            raise ClientDisconnect
        await send({"type": "http.response.body"})

    async def _send_all(self, send: Send) -> None:
        last = b"data: [DONE]\n\n"
        try:
            async with contextlib.aclosing(chat.stream(self._pipeline.service, self._job, self._options)) as stream:
                async for chunks in stream:
                    if not self._has_begun:
                        self._has_begun = True
                        headers = [*event_pages.HEADERS, (b"x-request-id", self._job.id.encode())]
                        await send({"type": "http.response.start", "status": 200, "headers": headers})
                    await send({"type": "http.response.body", "body": _events(chunks), "more_body": True})
            self._is_whole = True
        except Exception as error:
            if not self._has_begun or (problem := as_problem(error)) is None:
                raise
            last = _events([errors.body_of(problem)])
        await send({"type": "http.response.body", "body": last, "more_body": True})


def _events(values: Iterable[object]) -> bytes:
    """Only `data:` lines, since the clients trip over ids and comments."""
    return b"".join([b"data: %b\n\n" % msgspec.json.encode(value) for value in values])
