"""`GET /jobs/{id}/events`: a job's chunks, as server-sent events.

The id of a chunk or a reset is twice that of its row. The id of the end is the odd number after the last.
"""

import contextlib
import time

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from pipeline.core.jobs import Event, Job
from pipeline.http.delivery import event_pages, job_response
from pipeline.http.delivery.large_reply import JobChanged
from pipeline.http.request import parameters
from pipeline.http.service import Service
from pipeline.index.contract import Unavailable
from pipeline.jobs import replies
from pipeline.jobs.refusals import no_such_job

_QUIET_SECONDS = 15.0


async def stream_events(service: Service, request: Request) -> ASGIApp:
    id = request.path_params["id"]
    given = request.headers.get("last-event-id") or "0"
    after, saw_end = divmod(parameters.whole_number("Last-Event-ID", given), 2)
    first = await service.reads.do(event_pages.events_after(id, after))
    if first is None:
        raise no_such_job()
    # 204 is what tells a browser's EventSource not to connect again.
    status = 204 if saw_end and first.has_ended and not first.events else 200

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": status, "headers": event_pages.HEADERS})
        if status == 200 and request.method != "HEAD":
            await event_pages.while_connected(_send_all(service, id, after, send), receive)
        await send({"type": "http.response.body"})

    return respond


async def _send_all(service: Service, id: str, after: int, send: Send) -> None:
    """If the job is deleted or the server stops, it ends with no `end` event."""
    sent_at = time.monotonic()
    async with contextlib.aclosing(event_pages.follow(service, id, after)) as pages:
        async for events, job in pages:
            body = b"".join([_encode_event(service, id, event) for event in events])
            after = events[-1].id if events else after
            if job is not None:
                await _send_end(service, job, body + b"id: %d\nevent: end\ndata: " % (2 * after + 1), send)
            elif body or time.monotonic() - sent_at > _QUIET_SECONDS:
                await send({"type": "http.response.body", "body": body or b":\n\n", "more_body": True})
                sent_at = time.monotonic()


async def _send_end(service: Service, job: Job, before: bytes, send: Send) -> None:
    """If the job cannot be read to its end, the event lacks its blank line, so a reader drops it and asks again."""
    with contextlib.suppress(Unavailable, JobChanged):
        async for piece in job_response.pieces_of(service, job):
            await send({"type": "http.response.body", "body": before + piece, "more_body": True})
            before = b""
        await send({"type": "http.response.body", "body": b"\n\n", "more_body": True})


def _encode_event(service: Service, id: str, event: Event) -> bytes:
    kind = b"reset" if event.data is None else b"chunk"
    return b"id: %d\nevent: %b\ndata: %b\n\n" % (
        2 * event.id,
        kind,
        replies.event_json(event, id, service.config.root_path),
    )
