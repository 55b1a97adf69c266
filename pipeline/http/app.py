"""The ASGI application. It checks each caller, routes the request, and turns errors into problem documents."""

import contextlib
from functools import cached_property

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from pipeline.http.dialects.openai import errors as openai_errors
from pipeline.http.dialects.openai import paths as openai_paths
from pipeline.http.errors import as_problem, response_for
from pipeline.http.pipelines import OpenPipeline, Pipelines
from pipeline.http.request.headers import Headers, merged, negotiate
from pipeline.http.route_table import NO_KEY
from pipeline.jobs.refusals import Problem, quoted

_LISTED = "/pipelines/"


def build_app(pipelines: Pipelines) -> ASGIApp:
    dispatch, origins = Dispatcher(pipelines).serve, pipelines.spec.config.cors_origins
    if not origins:
        return dispatch
    shown = ["Location", "Retry-After"]
    with_cors = CORSMiddleware(dispatch, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=shown)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        origin = ""
        with contextlib.suppress(Problem):  # `Dispatcher.serve` refuses it.
            origin = _merge_headers(scope).get(b"origin", b"").decode("latin-1")
        await (with_cors if origin and with_cors.is_allowed_origin(origin) else dispatch)(scope, receive, send)

    return app


class Dispatcher:
    def __init__(self, pipelines: Pipelines) -> None:
        self._pipelines = pipelines
        self._prefix = pipelines.spec.config.root_path
        self._lookalikes = tuple(path for path in openai_paths.ROUTES if path.startswith(self._prefix + "/"))
        """With a prefix such as /v1, these routes begin with it even after a proxy has stripped it."""

    @cached_property
    def _router(self) -> Router:
        """For the routes of the whole server. A lone pipeline without a `task` has no use for their code."""
        from pipeline.http.dialects.openai import routes as openai
        from pipeline.http.routes import server_routes

        return Router([*server_routes.routes(self._pipelines), *openai.routes(self._pipelines)], redirect_slashes=False)

    async def serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        pipeline, (name, path) = None, self._split(scope["path"])
        try:
            headers = _merge_headers(scope)
            if (not path or scope["path"] == self._prefix) and _wants_a_page(headers):
                path = "/"  # The dashboard, which adds the slash.
            scope["path"], scope["app"] = path, self  # With an app, a router raises for 404 and 405.
            scope["caller"] = self._pipelines.access.admit(scope["server"], headers, needs_key=path not in NO_KEY)
            if name is None:
                await self._router(scope, receive, send)
            else:
                await _serve(pipeline := self._pipelines.find(name, scope["caller"]), scope, headers, receive, send)
        except Exception as error:
            problem = self._no_route(error, scope, pipeline) if isinstance(error, HTTPException) else as_problem(error)
            if problem is not None:
                is_openai = name is None and path.startswith(openai_paths.PREFIXES)
                response = openai_errors.response_for(problem, path) if is_openai else response_for(problem)
                await response(scope, receive, send)

    def _split(self, path: str) -> tuple[str | None, str]:
        """The pipeline's name, or None for a route of the whole server, and the rest of the path."""
        if self._prefix and path.startswith(self._prefix + "/") and not path.startswith(self._lookalikes):
            path = path.removeprefix(self._prefix)  # Some proxies strip it, and some do not.
        if path.startswith(openai_paths.PREFIXES):
            return None, path
        if self._pipelines.is_lone:
            return "", path
        name, slash, rest = path.removeprefix(_LISTED).partition("/")
        return (name, slash + rest) if path.startswith(_LISTED) and name else (None, path)

    def _no_route(self, error: HTTPException, scope: Scope, pipeline: OpenPipeline | None) -> Problem:
        path = scope["path"]
        allowed = [(error.headers or {}).get("Allow"), "POST" if pipeline and path in pipeline.submissions else None]
        if methods := ", ".join(filter(None, allowed)):
            return Problem(405, f"{quoted(path)} takes only {methods}.", {"Allow": methods})
        if pipeline is None and path.startswith(openai_paths.PREFIXES):
            return Problem(404, f"There is no route {quoted(path)}; those under /v1 are {openai_paths.NAMES}.")
        if path.removeprefix("/v1").split("/")[1:2] in (["embeddings"], ["chat"], ["models"]):
            advice = f"OpenAI's routes are at {self._prefix}/v1, where `model` names the pipeline"
            return Problem(404, f"There is no route {quoted(path)} here; {advice}.")
        if pipeline is None:
            where = f"each pipeline's routes are under {self._prefix}/pipelines/NAME, and {self._prefix}/pipelines has"
            return Problem(404, f"There is no route {quoted(path)}; {where} their names.")
        root = pipeline.service.config.root_path
        return Problem(404, f"There is no route {quoted(path or '/')}; {root}/openapi.json lists them.")


async def _serve(pipeline: OpenPipeline, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
    service = pipeline.service
    if scope["path"] not in NO_KEY:  # A probe every few seconds must not keep a pipeline from resting.
        service.note_request()
    with service.in_use():
        if scope["method"] == "POST" and (submit := pipeline.submissions.get(scope["path"])):
            await submit(scope, headers, receive, send)
        else:
            await pipeline.router(scope, receive, send)


def _merge_headers(scope: Scope) -> Headers:
    """Leaves one line for each name in the scope too, because starlette reads only the first."""
    headers = merged(scope["headers"])
    if len(headers) < len(scope["headers"]):
        scope["headers"] = list(headers.items())
    return headers


def _wants_a_page(headers: Headers) -> bool:
    return negotiate(headers.get(b"accept", b""), ("application/json",), ("text/html",)).startswith("text/html")
