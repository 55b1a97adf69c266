"""`GET /notices` lists the last notices to the operator."""

from typing import Annotated

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from pipeline.core.text import timestamp
from pipeline.http.auth import caller_of
from pipeline.http.delivery.job_response import json_response
from pipeline.http.service import Service


class NoticeReply(Struct):
    """Something that needs an operator."""

    time: str
    source: Annotated[str, Meta(description="A stage, `http` or `pipeline`.")]
    text: str


class NoticesReply(Struct):
    """The last notices, newest first."""

    notices: list[NoticeReply]


async def notices(service: Service, request: Request) -> Response:
    shown = str if caller_of(request).is_owner else without_traceback
    kept = await service.slow_reads.do(lambda jobs: jobs.notices())
    return json_response(NoticesReply([NoticeReply(timestamp(one.time), one.source, shown(one.text)) for one in kept]))


def without_traceback(text: str) -> str:
    """Keeps what came before a traceback, and the exceptions that it names. Its frames are the indented lines."""
    opening = "Traceback (most recent call last):"
    before, found, after = text.partition(opening)
    if not found:
        return text
    return before + "\n".join(line for line in after.splitlines() if line[:1].strip() and line != opening)
