"""The supervisor's writes to the index, on a thread: a frozen worker may hold the lock, and must still be killed."""

import queue
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from pipeline.core.counters import Snapshot
from pipeline.core.errors import PipelineError, SetupError
from pipeline.core.jobs import DatedNotice
from pipeline.core.states import Loss
from pipeline.index.contract import Damaged, Registry, Unwritable
from pipeline.index.disk_errors import explain_disk_error

_EVERY = 0.2
_BETWEEN_STEPS = 0.002  # Long enough for every waiting writer to have its turn.
_SLOW = 2.0
_ATTEND_EVERY = 1.0
_REPAIR_EVERY = 0.4
_LAST_ROUND = 2.0
_RESTING = 10.0
"""Half of a lease."""

_Step = Callable[[], object]
_Write = Callable[[Registry], None]


class NoRegistry:
    """For a rank that follows another, which does the reporting."""

    def attend(self) -> None: ...

    def leave(self) -> None: ...

    def retire(self, name: str, stage: int, loss: Loss, *, replaced: bool) -> None: ...

    def announce(self, notice: DatedNotice, url: str | None) -> None: ...

    def wake(self) -> None: ...


class MaintenanceTasks(Struct, frozen=True):
    registry: Registry
    cleanup: Sequence[_Step] = ()
    """Each step returns whether it has more to do."""
    repair: Callable[[], Sequence[str]] = list
    """Makes again what was removed from the state folder, and returns what to tell the operator."""
    check_storage: Callable[[], None] = lambda: None
    """Raises DiskFull while new jobs cannot be stored."""
    snapshot: Callable[[], Snapshot] | None = None
    """For a supervisor that scales its stages."""
    wakeups: Mapping[int, int] = {}
    """For each stage that may be unloaded, a descriptor that is readable when inputs may have come to it."""


class MaintenanceThread:
    def __init__(self, tasks: MaintenanceTasks, notify: Callable[[str], None]) -> None:
        self.fatal: PipelineError | None = None
        self.tasks = tasks
        self.is_resting = False
        """Set it while there is no worker and no unfinished job. Rounds are then rare, but for what is submitted."""
        self.observe: Callable[[], None] = lambda: None
        """It is called in each round."""
        self._notify = notify
        # SimpleQueue.get waits for ever if a signal wakes it past its timeout, as at the end of a freeze.
        self._inbox: queue.Queue[_Write | None] = queue.Queue()
        self._writes: deque[_Write] = deque()
        """Each stays here until it has succeeded."""
        self._round_began: float | None = None
        self._last_held_up = 0.0
        self._is_waking = False
        self._cannot_store = False
        self._reported: set[object] = set()
        self._thread = threading.Thread(target=self._run, name="maintenance", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def submit(self, write: _Write) -> None:
        self._inbox.put(write)

    def wake_workers(self) -> None:
        def wake(registry: Registry) -> None:
            registry.wake()
            self._is_waking = False

        if not self._is_waking:
            self._is_waking = True
            self.submit(wake)

    def writable_since(self, now: float) -> float:
        """Since when nothing has kept the index locked."""
        began = self._round_began
        return now if began is not None and now - began > _SLOW else self._last_held_up

    def begin_stopping(self) -> None:
        self.submit(lambda registry: registry.leave())
        self._inbox.put(None)

    def stop(self, seconds: float | None = _LAST_ROUND) -> None:
        self.begin_stopping()
        if self._thread.is_alive():
            self._thread.join(seconds)

    def _run(self) -> None:
        steps = [
            _every(_REPAIR_EVERY, self._repair),
            _every(_REPAIR_EVERY, self._check_storage),
            self._write,
            lambda: self.observe(),
            _every(_ATTEND_EVERY, self.tasks.registry.attend),
            *self.tasks.cleanup,
        ]
        pause = 0.0
        while True:
            try:
                while (write := self._inbox.get(timeout=pause)) is not None:
                    self._writes.append(write)
                    pause = 0.0
            except queue.Empty:
                pass
            else:
                self._round([self._write, self._repair])
                return
            self._round_began = began = time.monotonic()
            pause = _BETWEEN_STEPS if self._round(steps) else _RESTING if self.is_resting else _EVERY
            if (now := time.monotonic()) - began > _SLOW:
                self._last_held_up = now
            self._round_began = None

    def _round(self, steps: Sequence[_Step]) -> bool:
        """Returns whether more is waiting. When a step fails the others still run, as they may free space."""
        more, errors = False, set[object]()
        for step in steps:
            try:
                more |= bool(step())
            except (Damaged, SetupError) as error:
                self.fatal = error
            except Exception as error:
                cause = explain_disk_error(error)
                # Other messages change while their cause lasts, as with the megabytes that are free.
                errors.add(key := str(cause) if isinstance(cause, Unwritable) else type(cause))
                if key not in self._reported:
                    self._reported.add(key)
                    self._notify(str(cause) if isinstance(cause, PipelineError) else traceback.format_exc())
        self._reported = errors
        return more

    def _repair(self) -> None:
        for news in self.tasks.repair():
            self._notify(news)

    def _check_storage(self) -> None:
        could_not, self._cannot_store = self._cannot_store, True
        self.tasks.check_storage()
        self._cannot_store = False
        if could_not:
            self._notify("jobs can be stored again")

    def _write(self) -> None:
        while self._writes:
            self._writes[0](self.tasks.registry)
            self._writes.popleft()


def _every(seconds: float, step: _Step) -> _Step:
    """Spaces out a step. If it fails, it is tried again in the next round."""
    due_at = 0.0

    def step_if_due() -> None:
        nonlocal due_at
        if time.monotonic() >= due_at:
            step()
            due_at = time.monotonic() + seconds

    return step_if_due
