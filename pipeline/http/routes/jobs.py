"""The routes that read and control jobs."""

from collections.abc import Callable
from typing import cast, get_args

from starlette.requests import Request
from starlette.responses import Response

from pipeline.core.jobs import CANCEL_SECONDS, Status
from pipeline.http.auth import caller_of
from pipeline.http.delivery import job_response
from pipeline.http.request import parameters
from pipeline.http.service import Service
from pipeline.index.contract import Jobs
from pipeline.jobs import replies
from pipeline.jobs.refusals import Problem, no_such_job, quoted, unavailable

LARGEST_PAGE = 1000


async def read_or_delete(service: Service, request: Request) -> Response:
    id = request.path_params["id"]
    if request.method == "DELETE":
        await _write(service, lambda jobs: jobs.delete(id))
        return Response(status_code=204)
    seconds = parameters.wait_seconds(request.scope["query_string"], dict(request.scope["headers"]))
    return await _reply(service, request, seconds)


async def cancel(service: Service, request: Request) -> Response:
    id = request.path_params["id"]
    await _write(service, lambda jobs: jobs.cancel(id))
    return await _reply(service, request, CANCEL_SECONDS)


async def retry(service: Service, request: Request) -> Response:
    id = request.path_params["id"]
    if service.is_draining:
        raise unavailable("The server is draining, and reopens no jobs.")
    await _write(service, lambda jobs: jobs.retry(id, service.served.config.teams.values()))
    return await _reply(service, request)


async def list_jobs(service: Service, request: Request) -> Response:
    query = parameters.query(request.scope["query_string"], ["status", "limit", "cursor"])
    status = cast(Status, query["status"].lower()) if "status" in query else None
    if status is not None and status not in get_args(Status):
        known = ", ".join(get_args(Status))
        raise Problem(400, f"`status` must be one of {known}, but it is {quoted(status)}.")
    limit = parameters.whole_number("limit", query.get("limit", "100"), 1, LARGEST_PAGE)
    start = parameters.whole_number("cursor", query["cursor"]) if "cursor" in query else None
    page = await service.slow_reads.do(lambda jobs: jobs.page(status, start, limit, caller_of(request).confined_to))
    reply = replies.JobPage(list(map(replies.summary, page.jobs)), None if page.next is None else str(page.next))
    media_type = _wanted_type(request)
    return Response(replies.encode(reply, media_type), media_type=media_type.decode())


async def _write(service: Service, write: Callable[[Jobs], bool]) -> None:
    if not await service.writes.do(write):
        raise no_such_job()


async def _reply(service: Service, request: Request, seconds: float = 0) -> Response:
    """Responds with the job, once it has ended or `seconds` have passed."""
    job = await service.watcher.wait(request.path_params["id"], request.receive, seconds)
    if job is None:
        raise no_such_job()
    is_owner = caller_of(request).is_owner
    return await job_response.response_of(service, job, 200, _wanted_type(request), {}, tracebacks=is_owner)


def _wanted_type(request: Request) -> bytes:
    return job_response.wanted_type(request.headers.get("accept", "").encode("latin-1"))
