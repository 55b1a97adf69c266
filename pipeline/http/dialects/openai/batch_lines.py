"""Turns the lines of a batch's file into jobs, and their jobs into lines of results."""

import contextlib
import itertools
import os
import time
from collections import deque
from collections.abc import Generator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from pipeline.core.jobs import Job
from pipeline.core.request_files import BadLine, FileRun, LineJob, LineResult, OpenLine
from pipeline.core.teams import find_team
from pipeline.http.dialects.openai import batch_file, bodies, errors, tasks
from pipeline.http.dialects.openai.batch_file import Line
from pipeline.http.dialects.openai.errors import ApiError
from pipeline.http.dialects.openai.fields import REQUIRED, Fields
from pipeline.http.dialects.openai.reply_options import ReplyOptions
from pipeline.http.service import Service
from pipeline.jobs.building import build_job
from pipeline.jobs.refusals import Problem, quoted
from pipeline.jobs.submission import MAX_PRIORITY

_LINES_AT_ONCE = 128
_BYTES_AT_ONCE = 1_000_000
_GIVEN_UP = {
    "cancelled": ("batch_cancelled", "The batch was cancelled before this request had run."),
    "expired": ("batch_expired", "The batch's 24 hours were over before this request had run."),
}


class _Context(Struct, frozen=True, array_like=True):
    line: int
    custom_id: str
    options: ReplyOptions


class LineReader:
    """The lines of a run that are still to be fed. Its methods may take long, and are for one thread at a time."""

    def __init__(self, service: Service, model: str) -> None:
        self._service = service
        self._model = model
        self._lines: Generator[Line | BadLine, None, None] | None = None
        self._position = 0
        """Of the line that the file gives next."""
        self._ready: deque[tuple[Line, LineJob | LineResult]] = deque()

    def next_lines(self, run: FileRun, ending: str | None) -> list[LineJob | LineResult]:
        """With an `ending`, they get that as their result. Raises FileNotFoundError."""
        while self._ready and self._ready[0][1].position < run.fed:
            self._ready.popleft()
        if not self._ready:
            self._read(run, is_wanted=ending is None)
        if ending is None:
            return [made for _, made in self._ready]
        return [_given_up(made.position, line.custom_id, ending) for line, made in self._ready]

    def close(self) -> None:
        if self._lines is not None:
            with contextlib.suppress(ValueError):  # Its thread is still reading, and the collector closes it.
                self._lines.close()

    def _read(self, run: FileRun, *, is_wanted: bool) -> None:
        service, size = self._service, 0
        if self._lines is None:
            self._lines = batch_file.read_lines(service.files.path(run.key))
        skipped = run.fed - self._position
        for position, line in enumerate(itertools.islice(self._lines, skipped, skipped + _LINES_AT_ONCE), run.fed):
            assert isinstance(line, Line), "the file was checked"
            made = self._translated(run, position, line) if is_wanted else LineResult(position, True, b"")
            self._ready.append((line, made))
            self._position = position + 1
            if (size := size + len(line.body)) > _BYTES_AT_ONCE:
                break

    def _translated(self, run: FileRun, position: int, line: Line) -> LineJob | LineResult:
        service, config = self._service, self._service.served.config
        assert config.task is not None
        try:
            bodies.require_within(line.body, config.limits, Path(config.state))
            fields = Fields.in_body(line.body)
            model = fields.take("model", str, "a text", REQUIRED if config.listed_as else self._model)
            if config.listed_as not in ("", model):
                detail = f"Its `model` is {quoted(model)}, but this batch runs on {config.listed_as}."
                raise ApiError(404, detail, "model", "model_not_found")
            submission, options = tasks.translate(config.task, model, fields, config.limits)
            if options.streams:
                raise ApiError(400, "`stream` is not supported in a batch.", "stream", "unsupported_parameter")
            submission = replace(
                submission, priority=-MAX_PRIORITY, queue_timeout=max(1.0, run.expires_at - time.time())
            )
            team = find_team(config.teams, run.team)
            if run.team and not (team and team.may_call(config.listed_as)):
                raise ApiError(403, "The batch's team may no longer call this model.")
            trace = service.spans.begin({}) if service.spans else b""
            job = build_job(submission, config, team=team, trace=trace, is_of_file=True)
        except Problem as problem:
            return _failed(position, line.number, line.custom_id, "", problem)
        return LineJob(position, msgspec.msgpack.encode(_Context(line.number, line.custom_id, options)), job)


async def result_of(service: Service, line: OpenLine, job: Job | None, ending: str | None) -> LineResult:
    """Raises Problem only if it may work later."""
    context = msgspec.msgpack.decode(line.context, type=_Context)
    if ending and job and job.status in ("cancelled", "timed_out"):
        return _given_up(line.position, context.custom_id, ending)
    try:
        if job is None:
            raise ApiError(409, "Its job was deleted.", code="cancelled")
        body = await tasks.answer(service, job, context.options)
    except Problem as problem:
        if problem.status == 503:
            raise
        return _failed(line.position, context.line, context.custom_id, line.job, problem)
    return _result(line.position, context.custom_id, {"status_code": 200, "request_id": line.job, "body": body}, None)


def _failed(position: int, number: int, custom_id: str, job: str, problem: Problem) -> LineResult:
    body = errors.body_of(problem)
    body["error"]["message"] = f"Line {number}: {body['error']['message']}"
    return _result(
        position, custom_id, {"status_code": errors.status_of(problem), "request_id": job, "body": body}, None
    )


def _given_up(position: int, custom_id: str, ending: str) -> LineResult:
    return _result(position, custom_id, None, dict(zip(("code", "message"), _GIVEN_UP[ending], strict=True)))


def _result(position: int, custom_id: str, response: dict[str, Any] | None, error: object) -> LineResult:
    line = {"id": f"batch_req_{os.urandom(12).hex()}", "custom_id": custom_id, "response": response, "error": error}
    return LineResult(position, not response or response["status_code"] != 200, msgspec.json.encode(line) + b"\n")
