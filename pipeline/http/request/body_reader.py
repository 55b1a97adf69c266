"""Reads a request's body from its caller: with a timeout, decompressed, and within limits.body."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from pipeline.core.config import Limits
from pipeline.http.request.headers import Headers
from pipeline.http.threads import in_thread_if
from pipeline.index.contract import Files
from pipeline.jobs.body.buffering import Dialect
from pipeline.jobs.body.content_type import Compression, Format, declared_format
from pipeline.jobs.body.decompression import PIECE, Decompressor
from pipeline.jobs.body.error_messages import too_large
from pipeline.jobs.body.parser import NATIVE, BodyDecoder
from pipeline.jobs.refusals import Problem
from pipeline.jobs.submission import Submission

LARGE_BYTES = 128 * 1024
"""A body of more bytes is decoded in a thread."""
_TURN_SECONDS = 0.002
_PATIENCE = 20.0
_MIN_RATE = 1000.0


class Receiver:
    """Cuts off a caller who sends too slowly, as uvicorn has no read timeout of its own.

    A caller may pause for `patience` seconds, and after that long must average `min_rate` bytes a second. Only time
    spent waiting for the caller counts against it, not time spent working on what it sent.
    """

    def __init__(
        self,
        limits: Limits,
        headers: Headers,
        receive: Receive,
        *,
        patience: float = _PATIENCE,
        min_rate: float = _MIN_RATE,
    ) -> None:
        try:
            announced = int(headers.get(b"content-length", 0))
        except ValueError:
            raise Problem(400, "Content-Length must be a number of bytes.") from None
        if announced > limits.body:
            raise too_large(limits)
        self.has_more = True
        self._receive = receive
        self._limits = limits
        self._patience = self._credit = patience
        self._min_rate = min_rate
        self._received = 0

    async def next_chunk(self) -> bytes:
        started = time.monotonic()
        try:
            async with asyncio.timeout(min(self._patience, self._credit)):
                message = await self._receive()
        except TimeoutError:
            raise self._too_slow() from None
        if message["type"] != "http.request":
            raise ClientDisconnect
        chunk: bytes = message.get("body", b"")
        self.has_more = message.get("more_body", False)
        self._credit += len(chunk) / self._min_rate - (time.monotonic() - started)
        self._received += len(chunk)
        if self._received > self._limits.body:
            raise too_large(self._limits)
        return chunk

    async def stream(self, take: Callable[[bytes], None], compression: Compression | None, chunk: bytes = b"") -> None:
        """Gives `take` the rest of the body in small pieces, from `chunk` on, and lets the event loop turn between."""
        decompressor = Decompressor(compression) if compression else None
        decompressed = 0
        while True:
            turn_ends = time.monotonic() + _TURN_SECONDS
            for start in range(0, len(chunk), PIECE):
                data = chunk[start : start + PIECE]
                for piece in decompressor.feed(data) if decompressor else (data,):
                    if (decompressed := decompressed + len(piece)) > self._limits.body:
                        raise too_large(self._limits, ", decompressed,")
                    take(piece)
                    if time.monotonic() > turn_ends:
                        await asyncio.sleep(0)
                        turn_ends = time.monotonic() + _TURN_SECONDS
            if not self.has_more:
                break
            if chunk:
                await asyncio.sleep(0)  # `receive` does not yield while the caller keeps ahead of us.
            chunk = await self.next_chunk()
        if decompressor:
            decompressor.finish()

    def _too_slow(self) -> Problem:
        if self._credit >= self._patience:
            detail = f"No more of the body came for {self._patience:g} s; check that Content-Length is right."
        else:
            detail = (
                f"The body came too slowly: after the first {self._patience:g} s, it must average "
                f"{self._min_rate:g} bytes a second. Check the connection, and that Content-Length is right."
            )
        return Problem(408, detail, {"Connection": "close"})


class BodyReader(BodyDecoder):
    def __init__(
        self, limits: Limits, scratch: Path, files: Files, *, patience: float = _PATIENCE, min_rate: float = _MIN_RATE
    ) -> None:
        super().__init__(limits, scratch, files)
        self.receiver = partial(Receiver, limits, patience=patience, min_rate=min_rate)

    async def read(self, headers: Headers, receive: Receive) -> Submission:
        """Raises `Problem`, `ClientDisconnect`, `DiskFull` or `OSError`."""
        declared = declared_format(headers.get(b"content-type", b""), headers.get(b"content-encoding", b""))
        receiver = self.receiver(headers, receive)
        first = await receiver.next_chunk()
        is_plain = not (declared.compression or declared.charset or declared.boundary or receiver.has_more)
        if is_plain and (submission := self.decode_quickly(first, declared.msgpack)):
            return submission
        return await self.read_rest(receiver, declared, NATIVE, first)

    async def read_rest(self, receiver: Receiver, declared: Format, dialect: Dialect, first: bytes = b"") -> Submission:
        """Reads a body in any dialect. `first` is what has been taken from the receiver already."""
        with self.parser(declared, dialect) as parser:
            await receiver.stream(parser.feed, declared.compression, first)
            return await in_thread_if(parser.collector.size > LARGE_BYTES, parser.finish)
