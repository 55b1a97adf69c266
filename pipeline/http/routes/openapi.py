"""`GET /openapi.json`. The schemas come from the structures that the routes use, and from the workers."""

import contextlib
from collections.abc import Mapping
from typing import Any, TypeAlias, get_args

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from pipeline.core.config import Config
from pipeline.core.jobs import Status
from pipeline.http.delivery.job_response import json_response
from pipeline.http.errors import MEDIA_TYPE, ProblemDocument
from pipeline.http.request.parameters import LARGEST_NUMBER, LONGEST_KEY, LONGEST_WAIT
from pipeline.http.routes.jobs import LARGEST_PAGE
from pipeline.http.routes.notices import NoticesReply
from pipeline.http.routes.openapi_types import COMPONENTS, add_types
from pipeline.http.routes.outputs import LARGEST_INDEX
from pipeline.http.routes.status import Health, StagesReply
from pipeline.http.service import Service
from pipeline.index.contract import Unavailable
from pipeline.jobs.replies import JobPage, JobReply
from pipeline.jobs.submission import JobRequest

_Json: TypeAlias = dict[str, Any]

_REFERENCE = COMPONENTS + "{name}"
_PROBLEMS = {
    400: "The request is malformed.",
    401: "The API key is missing or wrong.",
    403: "The origin, the host name or the action is not allowed.",
    404: "There is no such job or worker.",
    408: "The body came too slowly.",
    409: "The job's state does not allow it.",
    413: "The body is past a limit of size, count or nesting.",
    415: "The type or the encoding is not supported.",
    422: "The body is no job, names an unknown function or webhook host, or reuses an Idempotency-Key.",
    429: "The queue is full, or the team is past a quota; see Retry-After.",
    503: "The server is draining, is not ready, or cannot reach its index; see Retry-After.",
    507: "The disk is nearly full.",
}
_SUBMITTING = (400, 404, 408, 413, 415, 422, 429, 507)
_WITHOUT_INDEX = ("live", "openapi")


async def openapi(service: Service, request: Request) -> Response:
    described = document(service.served.config)
    with contextlib.suppress(Unavailable):  # The document still holds, with the predictors' types left open.
        add_types(described, service.config, await service.slow_reads.do(lambda jobs: jobs.schemas()))
    return json_response(described)


def document(config: Config) -> _Json:
    from importlib.metadata import version  # Nothing else in this process needs it.

    kinds = (JobRequest, JobReply, JobPage, StagesReply, NoticesReply, Health, ProblemDocument)
    _, schemas = msgspec.json.schema_components(kinds, ref_template=_REFERENCE)
    request, most = schemas["JobRequest"], min(config.limits.inputs, config.limits.queued)
    request["properties"]["inputs"]["maxItems"] = request["properties"]["files"]["maxProperties"] = most
    request["oneOf"] = [
        {"required": [name], "properties": {name: {"type": kind}}}
        for name, kind in (("inputs", "array"), ("files", "object"))
    ]
    return {
        "openapi": "3.1.0",
        "info": {"title": "predictor-pipeline", "version": version("predictor-pipeline")},
        "servers": [{"url": config.root_path or "/"}],
        "security": [{"apiKey": []}] if config.has_keys else [],
        "paths": _paths(),
        "components": {"schemas": schemas, "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}}},
    }


def _paths() -> _Json:
    id = _parameter("id", "path", "The job's id.", type="string")
    wait = _parameter(
        "wait", "query", f"Seconds to wait for the end; at most {LONGEST_WAIT} count.", type="number", minimum=0
    )
    prefer = _parameter("Prefer", "header", "`wait=S` does what the `wait` parameter does.", type="string")
    key = _parameter(
        "Idempotency-Key",
        "header",
        "The same key with the same content is the same job, while that is kept.",
        type="string",
        minLength=1,
        maxLength=LONGEST_KEY,
    )
    paging = [
        _parameter("status", "query", "Only jobs with this status.", type="string", enum=get_args(Status)),
        _parameter("limit", "query", "Jobs in a page.", type="integer", minimum=1, maximum=LARGEST_PAGE, default=100),
        _parameter("cursor", "query", "`next` of the page before.", type="integer", minimum=0, maximum=LARGEST_NUMBER),
    ]
    body = {"requestBody": {"required": True, "content": _content(JobRequest) | _form()}}
    index = _parameter("index", "path", "The input's position.", type="integer", minimum=0, maximum=LARGEST_INDEX)
    file = [_parameter(name, "path", "As in the file's `url`.", type="string") for name in ("key", "name")]
    last = _parameter("Last-Event-ID", "header", "Resume after this event.", type="string", pattern="^[0-9]{0,15}$")
    ranges = {206: "The Range of the file that was asked for.", 416: "The Range is outside the file."}
    output = {200: "The output, as JSON or msgpack, or the file that it is.", 204: "The output is null."} | ranges
    events = {200: "Server-sent events: `chunk`, `reset` and `end`.", 204: "Nothing follows the `end` that you have."}
    submitted = {200: "The job ended within the wait.", 202: "The job is committed; see Location."}
    predicted = {
        200: "The job succeeded.",
        202: "The server stopped first; the job is kept, see Location.",
        409: "The job was cancelled.",
        422: "The job failed, and each of its errors is `invalid_input`.",
        500: "The job failed.",
        504: "The job timed out in the queue.",
    }
    job = {200: "The job."}
    worker = _parameter("id", "path", "The worker's id, from `/stages`.", type="string")
    told = {202: "It will finish its batch and go."}
    return {
        "/jobs": {
            "post": _operation("submit", "Submit a job", submitted, JobReply, _SUBMITTING, wait, prefer, key) | body,
            "get": _operation("list", "List jobs", {200: "A page."}, JobPage, (400,), *paging),
        },
        "/predict": {
            "post": _operation("predict", "Submit a job and wait", predicted, JobReply, _SUBMITTING, key) | body
        },
        "/jobs/{id}": {
            "get": _operation("read", "Read a job", job, JobReply, (400, 404), id, wait, prefer),
            "delete": _operation("delete", "Forget a job", {204: "It is gone."}, None, (404, 507), id),
        },
        "/jobs/{id}/outputs/{index}": {
            "get": _operation("output", "Read one output", output, None, (400, 404, 409), id, index, wait, prefer)
        },
        "/jobs/{id}/files/{key}/{name}": {
            "get": _operation("file", "Fetch a job's file", {200: "The file."} | ranges, None, (404,), id, *file)
        },
        "/jobs/{id}/events": {"get": _operation("events", "Follow a job's chunks", events, None, (400, 404), id, last)},
        "/jobs/{id}/cancel": {"post": _operation("cancel", "Cancel a job", job, JobReply, (404, 507), id)},
        "/jobs/{id}/retry": {
            "post": _operation("retry", "Reopen what did not succeed", job, JobReply, (404, 409, 429, 503, 507), id)
        },
        "/stages": {"get": _operation("stages", "Show the stages", {200: "The stages."}, StagesReply, ())},
        "/notices": {"get": _operation("notices", "Show the last notices", {200: "Newest first."}, NoticesReply, ())},
        "/workers/{id}/stop": {"post": _operation("stop", "Stop a worker", told, None, (404, 507), worker)},
        "/health/live": {"get": _operation("live", "The server answers", {200: "Yes."}, Health, ()) | {"security": []}},
        "/health/ready": {
            "get": _operation("ready", "Every stage is loaded", {200: "Yes."}, Health, ()) | {"security": []}
        },
        "/metrics": {"get": _operation("metrics", "Metrics for Prometheus", {200: "The metrics, as text."}, None, ())},
        "/openapi.json": {"get": _operation("openapi", "This document", {200: "OpenAPI 3.1."}, None, ())},
    }


def _operation(
    name: str,
    summary: str,
    replies: Mapping[int, str],
    kind: type | None,
    problems: tuple[int, ...],
    *parameters: _Json,
) -> _Json:
    responses = {
        str(status): {"description": text} | ({"content": _content(kind)} if kind else {})
        for status, text in replies.items()
    }
    for status in (401, 403, *problems, *([] if name in _WITHOUT_INDEX else [503])):
        shared: Any = responses.get(str(status))
        responses[str(status)] = {
            "description": f"{_PROBLEMS[status]} Or: {shared['description']}" if shared else _PROBLEMS[status],
            "content": _content(ProblemDocument) | (shared["content"] if shared else {}),
        }
    return {
        "operationId": name,
        "summary": summary,
        "parameters": parameters,
        "responses": dict(sorted(responses.items())),
    }


def _content(kind: type) -> Any:
    media_types = [MEDIA_TYPE if kind is ProblemDocument else "application/json"]
    media_types += ["application/msgpack"] if kind in (JobRequest, JobReply, JobPage) else []
    return {media_type: {"schema": {"$ref": _REFERENCE.format(name=kind.__name__)}} for media_type in media_types}


def _form() -> _Json:
    def own(name: str) -> _Json:
        return {"$ref": _REFERENCE.format(name=f"JobRequest/properties/{name}")}

    fields = {name: own(name) for name in JobRequest.__struct_fields__ if name not in ("inputs", "files")}
    fields["inputs"] = {"type": "array", "minItems": 1, "items": {"type": "string", "format": "binary"}}
    schema = {"type": "object", "properties": fields, "required": ["inputs"], "additionalProperties": False}
    return {"multipart/form-data": {"schema": schema, "encoding": {"params": {"contentType": "application/json"}}}}


def _parameter(name: str, place: str, description: str, **schema: object) -> _Json:
    return {"name": name, "in": place, "required": place == "path", "description": description, "schema": schema}
