"""The routes that report on the stages and on health, and the one that stops a worker."""

from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from pipeline.core.bottleneck import Finding
from pipeline.core.counters import StageSnapshot
from pipeline.core.graph import Graph
from pipeline.core.jobs import ENDINGS
from pipeline.core.records import Worker
from pipeline.http.auth import caller_of
from pipeline.http.delivery.job_response import json_response
from pipeline.http.service import Service
from pipeline.index.contract import DiskFull
from pipeline.jobs.refusals import Problem, unavailable


class WorkerReply(Struct):
    """One process of a stage."""

    id: str
    pid: int
    host: str
    state: Literal["loading", "idle", "busy"]
    hardware: str
    remote: Annotated[bool, Meta(description="Whether it is a remote worker.")]
    load: Annotated[float | None, Meta(description="Of a remote worker: its machine's load average.")]
    memory: Annotated[int | None, Meta(description="Of a remote worker: the bytes that it has in memory.")]
    version: Annotated[str, Meta(description="Of the code that it has loaded.")] = ""


class StageReply(Struct):
    """A stage as it is now. Times are in seconds, and what only a loaded worker knows is null without one."""

    name: str
    workers: list[WorkerReply]
    depth: Annotated[int, Meta(description="Records that wait for it.")]
    running: int
    oldest_seconds: float
    batch_size: Annotated[int | None, Meta(description="The most records that it now takes in one call.")]
    max_wait: Annotated[float | None, Meta(description="The longest that it now holds a part-filled batch.")]
    load_seconds: float | None
    utilisation: Annotated[float, Meta(description="The share of the last seconds that its workers spent in calls.")]
    totals: Annotated[dict[str, int], Meta(description="Records that have ever left it, by outcome.")]
    restarts: Annotated[dict[str, int], Meta(description="Workers that have ever been replaced, by reason.")]
    delayed: Annotated[int, Meta(description="Waiting records that a Retry has put back for now.")] = 0
    after: Annotated[list[str], Meta(description="Its sources: earlier stages, or `input` for the job's input.")] = []
    workers_wanted: Annotated[int, Meta(description="How many it should have now, on all machines together.")] = 0
    version: Annotated[
        str | None, Meta(description="Of its loaded workers, or else of the server's code. Null while they differ.")
    ] = None


class StagesReply(Struct):
    """The stages, in order, and what holds them back."""

    stages: list[StageReply]
    bottleneck: Finding


class Health(Struct):
    """All is well."""

    status: Literal["ok"]


async def stages(service: Service, request: Request) -> Response:
    snapshot = await service.slow_reads.do(lambda jobs: jobs.snapshot())
    bottleneck = service.bottleneck(snapshot)
    graph = Graph(service.config.stages)
    replies = [_stage_reply(service, stage, graph.after(at)) for at, stage in enumerate(snapshot.stages)]
    return json_response(StagesReply(replies, bottleneck))


async def stop_worker(service: Service, request: Request) -> Response:
    config, id = service.served.config, request.path_params["id"]
    # `open` lets strangers use the model. A worker that one of them stopped would not come back by itself.
    if config.open and not config.has_keys and not caller_of(request).is_owner:
        raise Problem(403, "Only the owner can stop a worker of an open server; use its folder, or set api_keys.")
    if not await service.writes.do(lambda jobs: jobs.dismiss(id)):
        raise Problem(404, "There is no such worker. `/stages` and `pipeline workers list` give their ids.")
    return Response(status_code=202)


async def live(service: Service, request: Request) -> Response:
    return json_response(Health("ok"))


async def ready(service: Service, request: Request) -> Response:
    if reason := await why_not_ready(service):
        raise unavailable(reason)
    return json_response(Health("ok"))


async def why_not_ready(service: Service) -> str | None:
    if service.is_draining:
        return "The server is draining."
    if trouble := await storage_failure(service):
        return f"{trouble}."
    lacking = lacking_stages(service, await service.reads.do(lambda jobs: jobs.workers()))
    return f"No worker has loaded for {', '.join(lacking)}." if lacking else None


def lacking_stages(service: Service, workers: Iterable[Worker]) -> list[str]:
    """One that was unloaded for want of work is not lacking."""
    loaded = {worker.stage for worker in workers if worker.state == "ready"}
    names = [name for stage, name in enumerate(service.config.stages) if stage not in loaded]
    return [name for name in names if name not in service.served.on_demand]


async def storage_failure(service: Service) -> str | None:
    """Why a new job could not be stored just now."""
    try:
        await service.reads.do(lambda jobs: jobs.check_storage())
    except DiskFull as error:
        return f"The server cannot store jobs: {error}"
    return None


def _worker_reply(stage: StageSnapshot, worker: Worker) -> WorkerReply:
    return WorkerReply(
        id=worker.name,
        pid=worker.pid,
        host=worker.host,
        state=stage.state_of(worker),
        hardware=worker.hardware,
        remote=worker.is_remote,
        load=worker.load,
        memory=worker.memory,
        version=worker.version,
    )


def _stage_reply(service: Service, stage: StageSnapshot, after: list[str]) -> StageReply:
    loaded = next((worker for worker in stage.workers if worker.state == "ready"), None)
    versions = {worker.version for worker in stage.workers if worker.state == "ready"}
    own = service.served.versions.get(stage.counters.name)
    return StageReply(
        version=versions.pop() if len(versions) == 1 else None if versions else own,
        name=stage.counters.name,
        after=after,
        workers_wanted=service.served.workers_wanted(stage.counters.name),
        workers=[_worker_reply(stage, worker) for worker in stage.workers],
        depth=stage.waiting,
        delayed=stage.delayed,
        running=stage.running,
        oldest_seconds=round(stage.oldest_seconds, 3),
        batch_size=loaded.batch_size if loaded else None,
        max_wait=loaded.max_wait if loaded else None,
        load_seconds=loaded.load_seconds if loaded else None,
        utilisation=round(stage.counters.utilisation, 3),
        totals={outcome: stage.counters.records[state] for state, outcome in ENDINGS.items()},
        restarts=stage.counters.restarts_by_reason(),
    )
