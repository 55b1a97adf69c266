"""A small HTTP client for load that wrk cannot make. A general one would cost more CPU than the server."""

import asyncio
import gc
import json
import time
from collections.abc import AsyncIterator, Coroutine
from typing import Any, Self, TypeVar

import uvloop

from benchmarks.servers import HOST, Server, ServerError
from benchmarks.workloads import agrees

T = TypeVar("T")

MAX_CONNECTIONS = 2048
# Servers close an idle connection after about 5 s; one taken just then would show as their error.
STALE_SECONDS = 2


class Client:
    """Keeps connections alive, and opens another whenever all are busy."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter, float]] = []
        self._slots = asyncio.Semaphore(MAX_CONNECTIONS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for _reader, writer, _since in self._idle:
            writer.close()

    async def connect(self, count: int) -> None:
        """Opens connections ahead of the load: one costs the client several times what a request does."""
        for _ in range(min(count, MAX_CONNECTIONS)):
            self._idle.append((*await asyncio.open_connection(HOST, self._server.port), time.monotonic()))

    async def predict(self, body: bytes) -> bytes:
        return await self.request("POST", self._server.dialect.path, body)

    async def submit_and_poll(self, body: bytes) -> bytes:
        """Ours only. A job that has not ended within the wait fails its check."""
        job = json.loads(await self.request("POST", "/jobs", body, expect=202))
        return await self.request("GET", f"/jobs/{job['id']}?wait=30")

    async def request(self, method: str, path: str, body: bytes = b"", expect: int = 200) -> bytes:
        head = (
            f"{method} {path} HTTP/1.1\r\nHost: {HOST}:{self._server.port}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        async with self._slots:
            reader, writer = await self._connection()
            try:
                writer.write(head.encode() + body)
                status, reply = await read_response(reader, writer)
            except BaseException:
                writer.close()
                raise
            self._idle.append((reader, writer, time.monotonic()))
        if status != expect:
            raise ServerError(f"{method} {path} gave {status}: {reply[:200]!r}")
        return reply

    async def _connection(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        # Only the newest is looked at. Closing all the stale ones at once would stall both sides for tens of ms.
        if self._idle:
            reader, writer, since = self._idle.pop()
            if time.monotonic() - since < STALE_SECONDS and not (reader.at_eof() or writer.is_closing()):
                return reader, writer
            writer.close()
        return await asyncio.open_connection(HOST, self._server.port)


async def read_response(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> tuple[int, bytes]:
    """It closes the connection if the server says that this response is its last."""
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    _, found, rest = head.partition(b"\r\ncontent-length:")
    if found:
        body = await reader.readexactly(int(rest[: rest.index(b"\r")]))
    elif b"\r\ntransfer-encoding: chunked" in head:
        body = b"".join([chunk async for chunk in read_chunks(reader)])
    else:
        raise ServerError(f"a response has no Content-Length: {head[:200]!r}")
    if b"\r\nconnection: close" in head:
        writer.close()
    return int(head[9:12]), body


async def read_chunks(reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
    while size := int(await reader.readuntil(b"\r\n"), 16):
        yield (await reader.readexactly(size + 2))[:-2]
    await reader.readexactly(2)


def drive(calls: Coroutine[Any, Any, T], limit: float) -> T:
    """Runs the calls; a lost connection, or their lasting over `limit` seconds, is a ServerError."""
    # A full collection would stop the client for tens of milliseconds, and that would count as latency.
    gc.disable()
    try:
        return uvloop.run(asyncio.wait_for(calls, limit))
    except TimeoutError:
        raise ServerError(f"some answers had not come after {limit:g} s") from None
    except (OSError, EOFError) as error:
        raise ServerError(f"a connection failed: {error!r}") from error
    finally:
        gc.enable()


def verify(server: Server, reply: bytes, expected: Any) -> None:
    try:
        output = server.dialect.unwrap(json.loads(reply))
    except (ValueError, LookupError, TypeError) as error:
        raise ServerError(f"an answer could not be read: {reply[:200]!r}") from error
    if not agrees(output, expected):
        raise ServerError(f"wrong answer: expected {expected!r:.80}, got {output!r:.80}")
