"""The routes of a pipeline, and what a team's key may do on them."""

from collections.abc import Awaitable, Callable
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pipeline.http.auth import caller_of
from pipeline.http.dashboard import routes as dashboard
from pipeline.http.dialects.fastdeploy import routes as fastdeploy
from pipeline.http.routes import events, jobs, notices, openapi, outputs, status
from pipeline.http.service import Service
from pipeline.jobs.refusals import Problem, no_such_job


async def _metrics(service: Service, request: Request) -> Response:
    from pipeline.http.routes.metrics import metrics  # Prometheus's library takes 2 MB, and many are never scraped.

    return await metrics(service, request)


_ROUTES = (
    ("GET", "/jobs", jobs.list_jobs),
    ("GET DELETE", "/jobs/{id}", jobs.read_or_delete),
    ("POST", "/jobs/{id}/cancel", jobs.cancel),
    ("POST", "/jobs/{id}/retry", jobs.retry),
    ("GET", "/jobs/{id}/outputs/{index}", outputs.output),
    ("GET", "/jobs/{id}/files/{key}/{name}", outputs.file),
    ("GET", "/jobs/{id}/events", events.stream_events),
    ("GET", "/stages", status.stages),
    ("POST", "/workers/{id}/stop", status.stop_worker),
    ("GET", "/health/live", status.live),
    ("GET", "/health/ready", status.ready),
    ("GET", "/notices", notices.notices),
    ("GET", "/metrics", _metrics),
    ("GET", "/openapi.json", openapi.openapi),
)
"""A new route goes here, and in routes/openapi.py. The two that submit a job bypass the router, for speed."""

NO_KEY = ("/health/live", "/health/ready", *dashboard.PUBLIC_PATHS, *fastdeploy.PUBLIC_PATHS)
_NOT_FOR_TEAMS = ("/workers/", "/notices")


def routes_of(service: Service) -> list[Route]:
    """It also starts the work that some of them need done in the background."""
    if service.config.task:
        from pipeline.http.dialects.openai.batch_runner import BatchRunner

        service.start(BatchRunner(service).run())
    own = [Route(path, partial(handle, service), methods=methods.split()) for methods, path, handle in _ROUTES]
    return [
        Route(route.path, partial(_guard, service, route.path, route.endpoint), methods=route.methods)
        for route in (*own, *dashboard.DashboardRoutes(service).routes, *fastdeploy.routes(service))
    ]


async def _guard(
    service: Service, path: str, handle: Callable[[Request], Awaitable[Response]], request: Request
) -> Response:
    """A route that is given a job's id in another way than by its path asks `Service.visible` itself."""
    if (caller := caller_of(request)).confined_to is not None:
        if path.startswith(_NOT_FOR_TEAMS):
            raise Problem(403, "A team's key cannot stop workers or read notices; that takes one of the api_keys.")
        if path.startswith("/jobs/{id}") and not await service.visible(caller, [request.path_params["id"]]):
            raise no_such_job()
    return await handle(request)
