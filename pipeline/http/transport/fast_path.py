"""Answers the usual small `POST /predict` straight from its connection.

A task and ASGI messages cost more than a small job does; docs/performance.md says how much this saves.

This path decides nothing by itself. It checks the caller and builds the job with the same functions as the routes, and
takes only a small request that is in order. Whatever it declines goes the ordinary way, from its first byte.
"""

import asyncio
from functools import lru_cache
from http import HTTPStatus
from typing import Protocol

import httptools
from msgspec import Struct
from starlette.types import Message

from pipeline.core.jobs import Job
from pipeline.http.auth import Address
from pipeline.http.delivery import job_response
from pipeline.http.delivery.job_watcher import Waiter
from pipeline.http.errors import as_problem, response_for
from pipeline.http.pipelines import OpenPipeline, Pipelines
from pipeline.http.request.headers import Headers, merged
from pipeline.jobs import replies
from pipeline.jobs.body.content_type import declared_format
from pipeline.jobs.body.parser import QUICK_BYTES
from pipeline.jobs.refusals import Problem

LONGEST_HEAD = 4096
_HEADS_KEPT = 2048
_CHUNKED = b"connection: close\r\ntransfer-encoding: chunked\r\n\r\n"
_CHUNK = b"%x\r\n%b\r\n"
_UNUSUAL = (b"origin", b"idempotency-key", b"expect", b"upgrade", b"transfer-encoding")


class Head(Struct, frozen=True, gc=False):
    """What a request's line and headers say. It holds no decision about the caller, so it can be cached."""

    headers: Headers
    length: int
    msgpack: bool
    media_type: bytes


class Peer(Protocol):
    @property
    def server(self) -> Address | None: ...

    async def receive(self) -> Message: ...

    def reply(self, status_line: bytes, rest: bytes) -> None: ...

    async def stream(self, status_line: bytes, piece: bytes) -> None:
        """Sends a piece of the connection's last reply. Only the first has a status line."""

    def end_stream(self) -> None: ...


class FastPath:
    def __init__(self, pipelines: Pipelines) -> None:
        self._pipelines = pipelines
        self._tasks: set[asyncio.Task[None]] = set()

    def pipeline_for(self, data: bytes) -> OpenPipeline | None:
        """The one whose `/predict` a request is for."""
        return self._pipelines.predict_lines.get(data[: max(0, data.find(b"\r\n", 0, LONGEST_HEAD))])

    def submit(self, pipeline: OpenPipeline, peer: Peer, head: Head, body: bytes) -> bool:
        """Returns whether it took the request. If so, it replies later."""
        service = pipeline.service
        try:
            caller = self._pipelines.access.admit(peer.server, head.headers, needs_key=True)
            if not caller.may_call(service.config.listed_as):
                return False
            if (submission := service.bodies.decode_quickly(body, head.msgpack)) is None:
                return False
            waiter = pipeline.submitter.enqueue(caller, head.headers, submission, peer.receive, None)
        except Problem:
            return False

        def answer(future: "asyncio.Future[Job | None]") -> None:
            job = None if future.exception() else future.result()
            if job is not None and job.status == "succeeded" and job_response.is_small(job):
                body = replies.encode(replies.in_full(job, service.config.root_path), head.media_type)
                rest = b"content-type: %b\r\ncontent-length: %d\r\n\r\n%b" % (head.media_type, len(body), body)
                peer.reply(b"HTTP/1.1 200 OK\r\n", rest)
            else:
                task = asyncio.create_task(self._respond_when_ended(pipeline, waiter, head, peer))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

        waiter.answer.add_done_callback(answer)
        return True

    async def _respond_when_ended(self, pipeline: OpenPipeline, waiter: Waiter, head: Head, peer: Peer) -> None:
        status_line, headers, is_streamed = b"", b"", False

        async def send(message: Message) -> None:
            nonlocal status_line, headers, is_streamed
            if "status" in message:
                status = HTTPStatus(message["status"])
                status_line = f"HTTP/1.1 {status:d} {status.phrase}\r\n".encode()
                headers = header_lines(*message["headers"])
                return
            body = message["body"]
            if is_streamed:
                await peer.stream(b"", _CHUNK % (len(body), body))
            elif is_streamed := "more_body" in message:
                await peer.stream(status_line, headers + _CHUNKED + _CHUNK % (len(body), body))
            else:
                peer.reply(status_line, b"%b\r\n%b" % (headers, body))

        try:
            with pipeline.service.in_use():
                await pipeline.submitter.respond_when_ended(waiter, head.media_type, send, keyed=False)
        except Exception as error:
            if problem := as_problem(error):
                await response_for(problem)({"type": "http"}, waiter.receive, send)
        if is_streamed:
            peer.end_stream()


def header_lines(*headers: tuple[bytes, bytes]) -> bytes:
    return b"".join(b"%b: %b\r\n" % header for header in headers)


@lru_cache(_HEADS_KEPT)  # A client sends the same head again and again, but for its length.
def read_head(head: bytes) -> Head | None:
    """None for a request that must go the ordinary way."""
    parsed = _HeadParser()
    try:
        parsed.parser.feed_data(head)
        headers = merged(parsed.lines)
        declared = declared_format(headers.get(b"content-type", b""), headers.get(b"content-encoding", b""))
    except (httptools.HttpParserError, httptools.HttpParserUpgrade, Problem):
        return None
    length = int(headers.get(b"content-length", 0))
    if not parsed.is_kept_alive or declared.charset or declared.compression or not 0 < length <= QUICK_BYTES:
        return None
    if declared.boundary or any(name in headers for name in _UNUSUAL):
        return None
    return Head(
        headers, length, declared.msgpack, job_response.wanted_type(headers.get(b"accept", b""), declared.msgpack)
    )


class _HeadParser:
    def __init__(self) -> None:
        self.lines: list[tuple[bytes, bytes]] = []
        self.is_kept_alive = False
        self.parser = httptools.HttpRequestParser(self)

    def on_header(self, name: bytes, value: bytes) -> None:
        self.lines.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        self.is_kept_alive = self.parser.should_keep_alive()
