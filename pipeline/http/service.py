"""Holds what all routes of one pipeline share: its settings, the handles on its index, and the watcher of its jobs."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from pipeline.core.bottleneck import Finding, find_bottleneck
from pipeline.core.child_protocol.link import Link
from pipeline.core.child_protocol.shared_status import Order
from pipeline.core.child_protocol.specs import ServedPipeline
from pipeline.core.config import Config
from pipeline.core.counters import Snapshot
from pipeline.http.auth import Caller
from pipeline.http.delivery.job_watcher import JobWatcher
from pipeline.http.request.body_reader import BodyReader
from pipeline.http.submit_batcher import SubmitBatcher
from pipeline.http.threads import IndexHandle, IndexThread, refuse_during_silence
from pipeline.index.contract import Jobs

if TYPE_CHECKING:
    from pipeline.tracing.job_spans import JobSpans

OpenIndex: TypeAlias = Callable[[Config, bool], Jobs]
"""It is told whether the handle may wait for the write lock."""

_LONGEST_REST = 30.0
_AWAKE_AFTER_A_REQUEST = 10.0


class Service:
    def __init__(
        self,
        served: ServedPipeline,
        link: Link,
        open_index: OpenIndex,
        metrics_command: list[str],
        spans: "JobSpans | None",
    ) -> None:
        self.spans = spans
        self.has_reports = spans is not None or served.config.job_log is not None
        self.served = served
        """What the supervisor last said of the pipeline. Of its settings, only the teams can change."""
        self.config = config = served.config
        self.link = link
        self.metrics_command = metrics_command
        self.is_shared = config.index != "sqlite"
        """Whether the index is across a network, with other servers on it."""
        self.has_file_runs = asyncio.Event()
        """It is set when there is new work on a file of requests."""
        self.has_expired_files = False
        self._requests = 0
        self._tasks: list[asyncio.Task[None]] = []
        self._awake = asyncio.Event()
        self._awake_until = 0.0
        with contextlib.ExitStack() as stack:
            jobs, *others = (
                stack.enter_context(contextlib.closing(open_index(config, number > 0)))
                for number in range(5 if self.is_shared else 3)
            )
            self._threads = threads = list(map(IndexThread, others))
            self.writes, self.slow_reads = threads[:2]
            self.reads = IndexThread(jobs) if self.is_shared else IndexHandle(jobs)
            """For the reads that take little time, whatever the index holds."""
            self.watcher = JobWatcher(jobs, self.reads)
            self._close_handles = stack.pop_all().close
        # On a shared index, small jobs must not queue behind the upload of a large file, or the steps of a cancel.
        submits, self.large_writes = threads[2:] or (self.writes, self.writes)
        if isinstance(self.reads, IndexThread):
            threads.insert(0, self.reads)
            self.start(refuse_during_silence(threads, self.pause))
        self.files = jobs.files
        self.submit_batcher = SubmitBatcher(config, jobs, submits, self.large_writes, self.watcher)
        self.bodies = BodyReader(config.limits, Path(config.state), self.files)
        self.encoder = ThreadPoolExecutor(1, "encoder")
        """For large replies. Each further thread would be one more that the event loop waits for at the GIL."""

    @property
    def code(self) -> Path:
        """The predictors' folder."""
        return Path(self.served.code)

    @property
    def is_draining(self) -> bool:
        """Whether it refuses new jobs."""
        return self.is_stopping or self.served.is_finishing

    @property
    def is_stopping(self) -> bool:
        return self.link.shared_status.order != Order.RUN or self.served.state != "serving"

    @property
    def is_resting(self) -> bool:
        return self.served.is_resting and time.monotonic() > self._awake_until

    @property
    def is_idle(self) -> bool:
        return self.submit_batcher.is_idle and self.watcher.is_idle

    def update(self, served: ServedPipeline) -> None:
        self.served = served
        if not served.is_resting:
            self._awake.set()

    def bottleneck(self, snapshot: Snapshot) -> Finding:
        return find_bottleneck(snapshot.stages, self.config.stages, self.served.on_demand, self.config.listed_as)

    def note_request(self) -> None:
        if self.served.is_resting:
            self._awake_until = time.monotonic() + _AWAKE_AFTER_A_REQUEST
            self._awake.set()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps the index open for a request, even if the pipeline is removed meanwhile."""
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    async def visible(self, caller: Caller, ids: Collection[str]) -> Collection[str]:
        """Those of the jobs that the caller may know of. To a team, another's job is one that does not exist."""
        team = caller.confined_to
        return ids if team is None else await self.reads.do(lambda jobs: jobs.of_team(ids, team))

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs it for as long as the pipeline is served."""
        self._tasks.append(task := asyncio.create_task(work))
        task.add_done_callback(partial(_report_if_failed, self.link))

    async def pause(self, seconds: float) -> None:
        """For such work. It lasts longer while the pipeline rests, so that many unused ones cost next to nothing."""
        await asyncio.sleep(seconds)
        if self.is_resting:
            self._awake.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_REST):
                    await self._awake.wait()

    async def close(self) -> None:
        """Tells those who wait where their jobs are, and lets go of the index when the last reply has been sent."""
        self.watcher.close()
        await asyncio.sleep(0.1)
        while self._requests or not self.is_idle:
            await asyncio.sleep(0.1)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.watcher.stop_listening()
        for thread in self._threads:
            await thread.close()
        self.encoder.shutdown(wait=False)
        self._close_handles()


def _report_if_failed(link: Link, task: asyncio.Task[None]) -> None:
    """asyncio says nothing of a failed task that is still referred to."""
    if not task.cancelled() and (error := task.exception()):
        link.report_failure(f"the task {getattr(task.get_coro(), '__qualname__', '')}", error)
