"""The routes of the dashboard."""

import contextlib
import time
from functools import partial

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pipeline.core.errors import PipelineError
from pipeline.core.graph import Graph
from pipeline.core.jobs import ENDINGS
from pipeline.core.stage_discovery import name_of
from pipeline.http.auth import caller_of
from pipeline.http.dashboard import assets, job_details, views
from pipeline.http.dashboard.plot_points import EVERY_SECONDS, PlotHistory
from pipeline.http.delivery.job_response import json_response
from pipeline.http.request import parameters
from pipeline.http.routes.status import storage_failure
from pipeline.http.service import Service
from pipeline.jobs.refusals import Problem, no_such_job

PUBLIC_PATHS = (*assets.PAGES, *(f"{assets.FOLDER}/{name}" for name in assets.NAMES))
"""Those that need no key."""

_SAMPLED_JOBS = 500
_MOST_SUMMARIES = 100
_json = partial(json_response, headers={"Cache-Control": "no-store"})


class DashboardRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._graph = Graph(service.config.stages)
        self._started_at = time.time()
        self._history = PlotHistory()
        self._failures: dict[int | None, views.Failures] = {}
        service.start(self._record())
        self.routes = [
            *assets.routes(assets.PAGES, is_listed=bool(service.config.listed_as)),
            Route(f"{assets.FOLDER}/overview", self.overview),
            Route(f"{assets.FOLDER}/jobs", self.jobs),
            Route("/jobs/{id}/_details", self.details),
            Route(f"{assets.FOLDER}/failures", self.failures),
            Route(f"{assets.FOLDER}/form", self.form),
        ]

    async def overview(self, request: Request) -> Response:
        """`after` is the time of the last point that the page has, in milliseconds, rounded up."""
        service, query = self._service, parameters.query(request.scope["query_string"], ["after"])
        after = parameters.whole_number("after", query.get("after", "0"))
        snapshot = await service.slow_reads.do(lambda jobs: jobs.snapshot())
        snapshot = replace(snapshot, stages=list(map(self._history.as_plotted, snapshot.stages)))
        view = views.Overview(
            now=time.time(),
            started_at=self._started_at,
            is_draining=service.is_draining,
            trouble=await storage_failure(service),
            finding=service.bottleneck(snapshot),
            stages=[
                views.stage_view(stage, self._graph.after(at), service.served.on_demand)
                for at, stage in enumerate(snapshot.stages)
            ],
            jobs={status: snapshot.counters.jobs[state] for state, status in ENDINGS.items()},
            is_team=caller_of(request).confined_to is not None,
            points=self._history.after(after / 1000),
        )
        return _json(view)

    async def jobs(self, request: Request) -> Response:
        """`ids` is a list with commas. A job that is no longer kept is left out of the answer."""
        ids = parameters.query(request.scope["query_string"], ["ids"]).get("ids", "").split(",")
        if len(ids) > _MOST_SUMMARIES:
            raise Problem(400, f"`ids` can name {_MOST_SUMMARIES} jobs, but it names {len(ids)}. Ask for fewer.")
        visible = await self._service.visible(caller_of(request), ids)
        found = await self._service.slow_reads.do(lambda jobs: jobs.read(visible, 0))
        return _json([views.job(job, self._graph) for job in found])

    async def details(self, request: Request) -> Response:
        found = await self._service.slow_reads.do(lambda jobs: job_details.details_of(jobs, request.path_params["id"]))
        if found is None:
            raise no_such_job()
        return _json(found)

    async def failures(self, request: Request) -> Response:
        failures = self._failures.setdefault(team := caller_of(request).confined_to, views.Failures(team))
        return _json(await self._service.slow_reads.do(failures.latest))

    async def form(self, request: Request) -> Response:
        sample = await self._service.slow_reads.do(lambda jobs: jobs.sample())
        return _json(
            views.form(
                sample, self._service.config.listed_as or name_of(self._service.code), self._service.config.limits.body
            )
        )

    async def _record(self) -> None:
        while True:
            with contextlib.suppress(PipelineError):  # An index that is out of reach leaves a gap in the plots.
                snapshot, times = await self._service.slow_reads.do(
                    lambda jobs: (jobs.snapshot(), jobs.job_times(self._history.job_times, _SAMPLED_JOBS))
                )
                self._history.add(time.time(), snapshot, times)
            await self._service.pause(EVERY_SECONDS)
