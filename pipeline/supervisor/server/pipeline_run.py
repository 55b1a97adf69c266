"""One pipeline's life in a server: it is opened, serves, and is drained or fails. One that failed is tried again.

Opening and closing wait for its index, so they happen on threads, and no other pipeline waits with them.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeAlias, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from pipeline.core.child_protocol.specs import ServedPipeline
from pipeline.core.config import Config
from pipeline.core.errors import PipelineError
from pipeline.core.stage_discovery import Folder
from pipeline.core.teams import Team
from pipeline.supervisor.children.process_pool import ProcessPool
from pipeline.supervisor.maintenance import MaintenanceTasks
from pipeline.supervisor.reload.control_socket import Replier, Request
from pipeline.supervisor.reporting.log import OWN, Log
from pipeline.supervisor.supervisor import QUICK_TICK, TICK, Supervisor
from pipeline.supervisor.workers import Workers

_FIRST_DELAY = 30.0
_LONGEST_DELAY = 600.0
_T = TypeVar("_T")


class Opened(Struct, frozen=True):
    pool: ProcessPool
    tasks: MaintenanceTasks
    held: contextlib.ExitStack
    """Its lock, and its handle on the index."""


Opener: TypeAlias = Callable[[Folder, Config], Opened]


class PipelineRun:
    def __init__(
        self,
        supervisor: Supervisor,
        log: Log,
        settings: tuple[Folder, Config],
        open_pipeline: Opener,
        on_reload: Callable[[Request, Replier], None],
    ) -> None:
        self.folder, self.config = settings
        self.log = log.of_pipeline(self.folder.name)
        self.workers: Workers | None = None
        self.is_ready = False
        """Every stage that this server runs has loaded."""
        self.is_leaving = False
        self.is_finishing = self.has_finished = False
        self.remote_workers_left = False
        self.problem = ""
        self._supervisor = supervisor
        self._open_pipeline = open_pipeline
        self._on_reload = on_reload
        self._opening: Future[Opened] | None = None
        self._closing: Future[None] | None = None
        self._held = contextlib.ExitStack()
        self._run = ""
        self._open_at, self._delay = 0.0, _FIRST_DELAY

    @property
    def is_closed(self) -> bool:
        return not (self.workers or self._opening or self._closing)

    def described(self, teams: dict[str, Team], now: float) -> ServedPipeline:
        if teams is not self.config.teams:
            self.config = replace(self.config, teams=teams)
        if (workers := self.workers) is None:
            closed = ServedPipeline(self.config, self.folder.code, "stopping" if self.is_leaving else "opening")
            return replace(closed, state="failed", problem=self.problem) if self.problem else closed
        drain, scaler = workers.drain, workers.scaler
        return ServedPipeline(
            self.config,
            next(iter(workers.pool.history.serving.values())).folder,
            "serving" if not drain.has_begun else "draining" if drain.serves_callers(now) else "stopping",
            self._run,
            workers.pool.plan.lock.name,
            on_demand=scaler.on_demand,
            wanted=scaler.wanted,
            is_resting=workers.maintenance.is_resting,
            is_finishing=self.is_finishing,
            versions=workers.pool.history.versions,
        )

    def adopt(self, opened: Opened) -> None:
        self._held, self._run, self.problem = opened.held, os.urandom(8).hex(), ""
        self.workers = workers = Workers(self._supervisor, opened.pool, opened.tasks, self.log, self._become_ready)
        workers.on_reload = lambda request, replier: self._on_reload(
            replace(request, pipeline=self.folder.name), replier
        )
        workers.start()

    def try_again(self, settings: tuple[Folder, Config]) -> None:
        """For one that has failed."""
        (self.folder, self.config), self.problem, self._open_at, self._delay = settings, "", 0.0, _FIRST_DELAY

    def leave(self, now: float) -> None:
        self.is_leaving = True
        if self.workers:
            self.workers.drain.begin(now)

    def turn(self, now: float, *, may_open: bool) -> float:
        """A lone pipeline's failure is the server's, and is raised."""
        try:
            if self._closing and self._closing.done():
                self._closing = None
            if self._opening and self._opening.done():
                opening, self._opening = self._opening, None
                self.adopt(opening.result())
                if self.is_leaving:
                    self.close_soon()
            if may_open and self.is_closed and not self.is_leaving and now >= self._open_at:
                self._opening = _in_background(lambda: self._open_pipeline(self.folder, self.config))
            return self.workers.turn(now) if self.workers else TICK if self.is_closed else QUICK_TICK
        except Exception as error:
            if not self.folder.top:
                raise
            self._fail(str(error) if isinstance(error, PipelineError) else repr(error))
            return QUICK_TICK

    def close_soon(self) -> None:
        if (workers := self.workers) is not None:
            self.workers, self.is_ready, held = None, False, self._held
            workers.stop()

            def close() -> None:
                with held:
                    workers.maintenance.stop(None)

            self._closing = _in_background(close)

    def wait_until_closed(self, until: float) -> None:
        if self._closing:
            with contextlib.suppress(Exception):
                self._closing.result(max(0.0, until - time.monotonic()))

    def _become_ready(self) -> None:
        self.is_ready, self._delay = True, _FIRST_DELAY

    def _fail(self, problem: str) -> None:
        news = f"it is not served, and is tried again in {self._delay:g} s or at `pipeline reload`: {problem}"
        if self.workers:
            self.workers.notify(OWN, news)
        else:
            self.log.write(OWN, news, is_notice=True)
        self.problem, self._open_at = problem, time.monotonic() + self._delay
        self._delay = min(2 * self._delay, _LONGEST_DELAY)
        self.close_soon()


def _in_background(work: Callable[[], _T]) -> Future[_T]:
    """An executor's threads would keep the process from ending while one of them waits for a lock."""

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    future: Future[_T] = Future()
    threading.Thread(target=run, name="pipeline", daemon=True).start()
    return future
