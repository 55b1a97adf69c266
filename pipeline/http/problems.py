"""Refusals, as RFC 9457 problem documents."""

from collections.abc import Mapping
from http import HTTPStatus

import msgspec
from starlette.responses import Response

MEDIA_TYPE = "application/problem+json"


class ProblemDocument(msgspec.Struct, frozen=True):
    """A refusal. `detail` names the cause, and the setting where there is one."""

    type: str
    title: str
    status: int
    detail: str


class Problem(Exception):
    def __init__(self, status: int, detail: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail
        self.headers = headers

    def response(self) -> Response:
        detail = self.detail.encode(errors="backslashreplace").decode()
        document = ProblemDocument("about:blank", HTTPStatus(self.status).phrase, self.status, detail)
        return Response(msgspec.json.encode(document), self.status, self.headers, MEDIA_TYPE)
