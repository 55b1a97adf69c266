"""Follows a job's events through the index. Each reader goes at its own pace, so one that stalls holds up nobody."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from typing import Any

from starlette.types import Receive

from pipeline.core.jobs import RESULTS_A_READ, Event, Events, Job
from pipeline.http.delivery.job_watcher import until_disconnect
from pipeline.http.service import Service
from pipeline.index.contract import Jobs, Unavailable

HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the chunks back.
]
_NOTHING_YET = Events((), has_more=False, has_ended=False)


async def follow(service: Service, id: str, after: int) -> AsyncGenerator[tuple[Sequence[Event], Job | None], None]:
    """The next events, at least once a second, and with the last of them the job.

    If the job is deleted or the server stops, it ends without giving the job.
    """
    watcher = service.watcher
    with watcher.subscribe(id) as updated:
        while True:
            updated.clear()
            page, job = _NOTHING_YET, None
            with contextlib.suppress(Unavailable):  # The watcher's poll brings it back here.
                if (read := await service.reads.do(events_after(id, after))) is None:
                    return
                page, after = read, read.events[-1].id if read.events else after
                if page.has_ended:
                    job = (await service.reads.do(lambda jobs: jobs.read_ended([id], RESULTS_A_READ))).get(id)
            yield page.events, job
            if job is not None or watcher.is_closed:
                return
            await (asyncio.sleep(0) if page.has_more else updated.wait())


def events_after(id: str, after: int) -> Callable[[Jobs], Events | None]:
    return lambda jobs: jobs.events(id, after)


async def while_connected(sending: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Cancels it if the caller leaves."""
    tasks = [asyncio.create_task(sending), asyncio.create_task(until_disconnect(receive))]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in done:
        task.result()
