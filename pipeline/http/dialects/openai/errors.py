"""Refusals and failures in OpenAI's form, with the status that makes its clients do the right thing."""

from typing import Any

import msgspec
from starlette.responses import Response

from pipeline.core.text import encodable
from pipeline.jobs.refusals import Problem

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_NO_RETRY = {"x-should-retry": "false"}


class ApiError(Problem):
    """Another try cannot help, so the clients are told to make none."""

    def __init__(self, status: int, detail: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, detail, _NO_RETRY)
        self.param = param
        self.code = code


def status_of(problem: Problem) -> int:
    return 400 if problem.status == 422 else problem.status


def body_of(problem: Problem) -> dict[str, Any]:
    status = problem.status
    kind = _TYPES.get(status) or ("server_error" if status >= 500 else "invalid_request_error")
    param, code = (problem.param, problem.code) if isinstance(problem, ApiError) else (None, _CODES.get(status))
    return {"error": {"message": encodable(problem.detail), "type": kind, "param": param, "code": code}}


def response_for(problem: Problem, path: str) -> Response:
    status, body = status_of(problem), body_of(problem)
    if path.endswith("/rerank"):
        # Cohere's clients read the message here. They try again after any 409 or 5xx, whatever the headers say.
        body["message"] = body["error"]["message"]
        status = 424 if isinstance(problem, ApiError) and status in (409, 500) else status
    return Response(msgspec.json.encode(body), status, problem.headers, "application/json")
