"""The routes that say how the pipeline is: `/stages` and the two for health."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pipeline.core.tally import StageNow
from pipeline.http.problems import Problem
from pipeline.http.service import Service


class WorkerReply(Struct):
    """One process of a stage."""

    pid: int
    host: str
    state: Literal["loading", "idle", "busy"]
    hardware: str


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


class StagesReply(Struct):
    """The stages, in order."""

    stages: list[StageReply]


class Health(Struct):
    """All is well."""

    status: Literal["ok"]


class StatusRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.routes = [
            Route("/stages", self.stages),
            Route("/health/live", self.live),
            Route("/health/ready", self.ready),
        ]

    async def stages(self, request: Request) -> Response:
        snapshot = await self._service.slow_reads.do(lambda jobs: jobs.snapshot())
        return _json(StagesReply(list(map(_stage_reply, snapshot.stages))))

    async def live(self, request: Request) -> Response:
        return _json(Health("ok"))

    async def ready(self, request: Request) -> Response:
        if self._service.is_draining:
            raise Problem(503, "The server is draining.", {"Retry-After": "1"})
        loaded = {worker.stage for worker in self._service.jobs.workers() if worker.state == "ready"}
        if lacking := [name for stage, name in enumerate(self._service.config.stages) if stage not in loaded]:
            raise Problem(503, f"No worker has loaded for {', '.join(lacking)}.", {"Retry-After": "1"})
        return _json(Health("ok"))


def _stage_reply(stage: StageNow) -> StageReply:
    workers = [
        WorkerReply(worker.pid, worker.host, stage.state_of(worker), worker.hardware) for worker in stage.workers
    ]
    loaded = next((worker for worker in stage.workers if worker.state == "ready"), None)
    return StageReply(
        name=stage.tally.name,
        workers=workers,
        depth=stage.waiting,
        running=stage.running,
        oldest_seconds=round(stage.oldest_seconds, 3),
        batch_size=loaded.batch_size if loaded else None,
        max_wait=loaded.max_wait if loaded else None,
        load_seconds=loaded.load_seconds if loaded else None,
        utilisation=round(stage.tally.utilisation, 3),
    )


def _json(reply: Struct) -> Response:
    return Response(msgspec.json.encode(reply), media_type="application/json")
