"""Cutting off a caller who sends too slowly. uvicorn has no read timeout of its own."""

import asyncio
import types
from collections.abc import Awaitable, Generator
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Message

from pipeline.http.problems import Problem

PATIENCE = 20.0
MIN_RATE = 1000.0


class Pace:
    """Only time spent waiting for the caller counts against it, not time spent working on what it sent."""

    def __init__(self, patience: float, min_rate: float) -> None:
        self._patience = patience
        self._min_rate = min_rate
        self._credit = patience

    async def wait(self, receiving: Awaitable[Message]) -> Message:
        loop = asyncio.get_running_loop()
        started = loop.time()
        try:
            async with asyncio.timeout(min(self._patience, self._credit)):
                message = await receiving
        except TimeoutError:
            raise self._refusal() from None
        self._credit -= loop.time() - started
        return message

    def body_of(self, message: Message) -> bytes:
        if message["type"] != "http.request":
            raise ClientDisconnect
        chunk: bytes = message.get("body", b"")
        self._credit += len(chunk) / self._min_rate
        return chunk

    def _refusal(self) -> Problem:
        if self._credit >= self._patience:
            detail = f"No more of the body came for {self._patience:g} s; check that Content-Length is right."
        else:
            detail = (
                f"The body came too slowly: after the first {self._patience:g} s, it must average "
                f"{self._min_rate:g} bytes a second. Check the connection, and that Content-Length is right."
            )
        return Problem(408, detail, {"Connection": "close"})


@types.coroutine
def resume(steps: Generator[Any, Any, Message], blocked_on: Any) -> Generator[Any, Any, Message]:
    """Goes on with an awaitable whose first step was taken by hand, as `await` would have."""
    try:
        while True:
            try:
                yield blocked_on
            except BaseException as error:
                blocked_on = steps.throw(error)
            else:
                blocked_on = next(steps)
    except StopIteration as done:
        message: Message = done.value
        return message
