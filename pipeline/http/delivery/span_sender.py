"""Takes what traced jobs have done out of the index, and has it exported."""

import asyncio
import contextlib

from pipeline.core.errors import PipelineError
from pipeline.http.service import Service

_EVERY = 1.0
_AT_ONCE = 256
_BETWEEN_STEPS = 0.02


async def keep_sending(service: Service) -> None:
    while True:
        await (asyncio.sleep(_BETWEEN_STEPS) if await send_some(service) else service.pause(_EVERY))


async def send_some(service: Service) -> bool:
    """Returns whether more may be left."""
    assert service.spans is not None
    with contextlib.suppress(PipelineError):  # The supervisor reports an index that cannot be written.
        if done := await service.slow_reads.do(lambda jobs: jobs.take_spans(_AT_ONCE)):
            await asyncio.to_thread(service.spans.send, done, service.served.config)
        return len(done) == _AT_ONCE
    return False
