"""The bytes of a body, from the caller to whoever reads them: paced, decompressed and within limits.body."""

import asyncio
import time
from collections.abc import Callable

from starlette.types import Message, Receive

from pipeline.core.config import Limits
from pipeline.http.body.formats import Format
from pipeline.http.body.inflate import PIECE, Inflater
from pipeline.http.body.messages import too_large
from pipeline.http.body.pace import Pace

_TURN_SECONDS = 0.002


async def receive_pieces(
    message: Message, receive: Receive, pace: Pace, declared: Format, limits: Limits, take: Callable[[bytes], None]
) -> None:
    """Gives `take` the body in small pieces, from its first `message` on, and lets the event loop turn meanwhile."""
    inflater = Inflater(declared.compression) if declared.compression else None
    on_the_wire = inflated = 0
    while True:
        chunk = pace.body_of(message)
        if (on_the_wire := on_the_wire + len(chunk)) > limits.body:
            raise too_large(limits)
        turn_ends = time.monotonic() + _TURN_SECONDS
        for start in range(0, len(chunk), PIECE):
            data = chunk[start : start + PIECE]
            for piece in inflater.feed(data) if inflater else (data,):
                if (inflated := inflated + len(piece)) > limits.body:
                    raise too_large(limits, ", decompressed,")
                take(piece)
                if time.monotonic() > turn_ends:
                    await asyncio.sleep(0)
                    turn_ends = time.monotonic() + _TURN_SECONDS
        if not message.get("more_body"):
            break
        await asyncio.sleep(0)  # `receive` does not yield while the caller keeps ahead of us.
        message = await pace.wait(receive())
    if inflater:
        inflater.finish()
