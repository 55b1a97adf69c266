"""The routes at the top of a server of several pipelines. One that is slow or broken keeps none of them waiting."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Literal, TypeAlias, TypeVar

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pipeline.core.child_protocol.specs import ServedPipeline
from pipeline.core.counters import Snapshot
from pipeline.core.errors import PipelineError
from pipeline.core.jobs import ENDINGS
from pipeline.http.auth import Caller, caller_of
from pipeline.http.dashboard import assets
from pipeline.http.delivery.job_response import json_response
from pipeline.http.pipelines import Pipelines
from pipeline.http.routes import metric_families, metrics, status
from pipeline.http.routes.notices import without_traceback
from pipeline.http.service import Service
from pipeline.jobs.refusals import unavailable

State: TypeAlias = Literal["loading", "ready", "unloaded", "draining", "failed"]

_PATIENCE = 3.0
_T = TypeVar("_T")


class PipelineReply(Struct):
    """One of the server's pipelines. The counts are null while its index cannot be read."""

    name: str
    state: State
    task: str | None
    detail: Annotated[str, Meta(description="How it is doing, in a sentence.")]
    workers: int | None = None
    unfinished_inputs: int | None = None
    jobs: Annotated[dict[str, int] | None, Meta(description="Jobs that have ever ended, by status.")] = None


class PipelinesReply(Struct):
    """The pipelines that the caller may use."""

    pipelines: list[PipelineReply]


def routes(pipelines: Pipelines) -> list[Route]:
    table = {"/pipelines": _list, "/metrics": _metrics, "/health/live": _live, "/health/ready": _ready}
    return [
        *(Route(path, partial(handle, pipelines)) for path, handle in table.items()),
        *assets.routes(assets.SERVER_PAGES),
    ]


async def _list(pipelines: Pipelines, request: Request) -> Response:
    caller = caller_of(request)
    served = pipelines.callable_by(caller)
    snapshots = await _ask_each(pipelines, caller, lambda service: service.slow_reads.do(lambda jobs: jobs.snapshot()))
    replies = [
        _described(pipelines.open[name].service, snapshots[name])
        if name in snapshots and name in pipelines.open
        else _not_open(own, caller, is_open=name in pipelines.open)
        for name, own in served.items()
    ]
    return json_response(PipelinesReply(replies))


async def _metrics(pipelines: Pipelines, request: Request) -> Response:
    caller = caller_of(request)
    found = await _ask_each(pipelines, caller, lambda service: metrics.read_families(service, caller))
    up = metric_families.up({name: name in found for name in pipelines.callable_by(caller)})
    return await metrics.response_with([up, *(family for own in found.values() for family in own)], request)


async def _live(pipelines: Pipelines, request: Request) -> Response:
    return json_response(status.Health("ok"))


async def _ready(pipelines: Pipelines, request: Request) -> Response:
    """A load balancer that dropped the server for one pipeline's sake would take the others down with it."""
    for pipeline in list(pipelines.open.values()):
        if await _ask(pipeline.service, _is_ready):
            return json_response(status.Health("ok"))
    raise unavailable("No pipeline is ready; /pipelines says how each is doing.")


async def _is_ready(service: Service) -> bool:
    return await status.why_not_ready(service) is None


async def _ask_each(pipelines: Pipelines, caller: Caller, ask: Callable[[Service], Awaitable[_T]]) -> dict[str, _T]:
    services = {name: pipeline.service for name, pipeline in pipelines.open.items() if caller.may_call(name)}
    answers = await asyncio.gather(*(_ask(service, ask) for service in services.values()))
    return {name: answer for name, answer in zip(services, answers, strict=True) if answer is not None}


async def _ask(service: Service, ask: Callable[[Service], Awaitable[_T]]) -> _T | None:
    with contextlib.suppress(PipelineError, TimeoutError):  # The supervisor reports an index that cannot be read.
        async with asyncio.timeout(_PATIENCE):
            return await ask(service)
    return None


def _described(service: Service, snapshot: Snapshot) -> PipelineReply:
    workers = [worker for stage in snapshot.stages for worker in stage.workers]
    state: State = "ready" if workers else "unloaded"
    if service.is_draining or status.lacking_stages(service, workers):
        state = "draining" if service.is_draining else "loading"
    finding = service.bottleneck(snapshot)
    jobs = {str(ending): snapshot.counters.jobs[own] for own, ending in ENDINGS.items()}
    unfinished = sum(snapshot.unfinished.values())
    return PipelineReply(
        service.config.listed_as, state, service.config.task, finding.summary, len(workers), unfinished, jobs
    )


def _not_open(served: ServedPipeline, caller: Caller, *, is_open: bool) -> PipelineReply:
    name, task = served.config.listed_as, served.config.task
    if is_open:
        return PipelineReply(name, "failed", task, "Its index does not answer.")
    if served.state != "failed":
        return PipelineReply(name, "loading" if served.state in ("opening", "serving") else "draining", task, "")
    why = served.problem if caller.is_owner else without_traceback(served.problem)
    return PipelineReply(
        name, "failed", task, "It could not be loaded" + (f": {why}" if caller.confined_to is None else ".")
    )
