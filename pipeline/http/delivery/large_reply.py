"""Reads and sends an ended job a piece at a time, so that its size costs neither memory nor other callers' time.

No transaction stays open meanwhile. Each read checks that the job still has the same ending, and if it has not, the
reply is broken off.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from msgspec.structs import replace
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pipeline.core.jobs import BRIEF_SECONDS, RESULTS_A_READ, Job, Result
from pipeline.core.states import Failure
from pipeline.http.errors import as_problem
from pipeline.http.service import Service
from pipeline.index.contract import Jobs, Unavailable
from pipeline.jobs.refusals import Problem
from pipeline.jobs.replies import PiecewiseReply

_T = TypeVar("_T")
_WHOLE_BYTES = 1_000_000
_PIECE_BYTES = 128_000
_BYTES_BESIDE_VALUE = 100
_TRIES = 120
_BETWEEN_TRIES = 0.5


class JobChanged(Problem):
    def __init__(self) -> None:
        detail = "The job was retried, deleted or forgotten while it was being read; ask for it again."
        super().__init__(503, detail, {"Retry-After": "1"})


class Streamed(Response):
    """A reply of unknown length. After a fault it is left unfinished, which no HTTP client takes for a whole one."""

    def __init__(self, first: bytes, rest: AsyncIterator[bytes], status: int, headers: Mapping[str, str]) -> None:
        self.status_code, self._first, self._rest = status, first, rest
        self.init_headers(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self._first, "more_body": True})
        try:
            async for piece in self._rest:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        except Exception as error:
            as_problem(error)  # It logs what nobody expected.
            raise ClientDisconnect from None
        await send({"type": "http.response.body", "body": b""})


async def with_first_results(service: Service, job: Job) -> tuple[Job, bool]:
    """Also returns whether those are all, and few enough to be encoded at once."""
    if job.finished_at is None:
        return job, True
    results = list(job.results)
    while (size := sum(map(_size, results))) < _WHOLE_BYTES and len(results) < job.total:
        results += await _read(service, job, len(results))
    return replace(job, results=results), size < _WHOLE_BYTES or job.total == 1


async def slices(service: Service, job: Job) -> AsyncGenerator[tuple[int, Sequence[Result]], None]:
    """All of an ended job's results, as many at a time as make a piece, with the index of the first."""
    # A caller of /predict may need longer for the reply than its job would be kept.
    keep = partial(service.writes.call, lambda jobs: jobs.keep([job.id]), lambda _: None)
    timer, start, results = service.watcher.loop.call_later(BRIEF_SECONDS / 4, keep), 0, job.results
    try:
        while start < job.total:
            results, count, size = results or await _read(service, job, start), 0, 0
            while count < len(results) and size < _PIECE_BYTES:
                count, size = count + 1, size + _size(results[count])
            yield start, results[:count]
            start, results = start + count, results[count:]
    finally:
        timer.cancel()


async def encoded(
    service: Service, encode: Callable[[int, Sequence[Result]], _T], start: int, results: Sequence[Result]
) -> _T:
    """Values that have to be loaded first stay out of the thread that all replies share."""
    is_at_hand = all(isinstance(result.outcome, bytes | Failure) for result in results)
    return await service.watcher.loop.run_in_executor(service.encoder if is_at_hand else None, encode, start, results)


async def pieces(service: Service, job: Job, media_type: bytes, *, tracebacks: bool = False) -> AsyncIterator[bytes]:
    reply = PiecewiseReply(job, service.config.root_path, media_type, tracebacks=tracebacks)
    async for start, results in slices(service, job):
        yield await encoded(service, reply.outputs, start, results)
    yield reply.after_outputs()
    if reply.failures:
        async for start, results in slices(service, job):
            if errors := await encoded(service, reply.errors, start, results):
                yield errors
    yield await service.watcher.loop.run_in_executor(service.encoder, reply.after_errors)


async def _read(service: Service, job: Job, start: int) -> Sequence[Result]:
    """It waits out a short absence of the index, as the caller did before the job ended."""

    def read(jobs: Jobs) -> Sequence[Result]:
        found = jobs.results(job.id, start, min(RESULTS_A_READ, job.total - start))
        if found is None or found.finished_at != job.finished_at or not found.results:
            raise JobChanged
        return found.results

    for _ in range(_TRIES):
        with contextlib.suppress(Unavailable):
            return await service.slow_reads.do(read)
        await asyncio.sleep(_BETWEEN_TRIES)
    return await service.slow_reads.do(read)


def _size(result: Result) -> int:
    outcome = result.outcome
    own = len(outcome.message) + len(outcome.traceback) if isinstance(outcome, Failure) else result.size
    return own + _BYTES_BESIDE_VALUE
