"""The supervisor's writes to the index, on a thread: a frozen worker may hold the lock, and must still be killed."""

import queue
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence

from msgspec import Struct

from pipeline.core.errors import PipelineError, SetupError
from pipeline.core.jobs import DatedNotice
from pipeline.core.states import Loss
from pipeline.index.contract import Damaged, Registry

_EVERY = 0.2
_BETWEEN_STEPS = 0.002  # Long enough for every waiting writer to have its turn.
_SLOW = 2.0
_ATTEND_EVERY = 1.0
_LAST_ROUND = 2.0


class NoRegistry:
    """For a rank that follows another, which does the reporting."""

    def attend(self) -> None: ...

    def leave(self) -> None: ...

    def retire(self, name: str, stage: int, loss: Loss, *, replaced: bool) -> None: ...

    def announce(self, notice: DatedNotice, url: str | None) -> None: ...

    def wake(self) -> None: ...


class Duties(Struct, frozen=True):
    registry: Registry
    housework: Sequence[Callable[[], object]] = ()
    """Each step returns whether it has more to do."""


class Janitor:
    def __init__(self, duties: Duties, tell: Callable[[str], None]) -> None:
        self.fatal: PipelineError | None = None
        self._registry = duties.registry
        self._steps = self._run_errands, self._attend, *duties.housework
        self._tell = tell
        # SimpleQueue.get waits for ever if a signal wakes it past its timeout, as at the end of a freeze.
        self._inbox: queue.Queue[Callable[[Registry], None] | None] = queue.Queue()
        self._errands: deque[Callable[[Registry], None]] = deque()
        self._round_began: float | None = None
        self._last_held_up = self._attended_at = 0.0
        self._is_waking = False
        self._complaint: type[Exception] | None = None
        self._thread = threading.Thread(target=self._run, name="janitor", daemon=True)
        self._thread.start()

    def do(self, errand: Callable[[Registry], None]) -> None:
        self._inbox.put(errand)

    def wake_workers(self) -> None:
        def wake(registry: Registry) -> None:
            registry.wake()
            self._is_waking = False

        if not self._is_waking:
            self._is_waking = True
            self.do(wake)

    def writable_since(self, now: float) -> float:
        """Since when nothing has kept the index locked."""
        began = self._round_began
        return now if began is not None and now - began > _SLOW else self._last_held_up

    def stop(self) -> None:
        self.do(lambda registry: registry.leave())
        self._inbox.put(None)
        self._thread.join(_LAST_ROUND)

    def _run(self) -> None:
        pause = 0.0
        while True:
            try:
                while (errand := self._inbox.get(timeout=pause)) is not None:
                    self._errands.append(errand)
                    pause = 0.0
            except queue.Empty:
                pass
            else:
                self._round([self._run_errands])
                return
            self._round_began = began = time.monotonic()
            pause = _BETWEEN_STEPS if self._round(self._steps) else _EVERY
            if (now := time.monotonic()) - began > _SLOW:
                self._last_held_up = now
            self._round_began = None

    def _round(self, steps: Sequence[Callable[[], object]]) -> bool:
        """Returns whether more is waiting. A step that fails does not keep the others, which may free room, from it."""
        more, complaint = False, None
        for step in steps:
            try:
                more |= bool(step())
            except (Damaged, SetupError) as error:
                self.fatal = error
            except Exception as error:
                complaint = complaint or type(error)
                if self._complaint is not type(error):
                    self._complaint = type(error)
                    self._tell(str(error) if isinstance(error, PipelineError) else traceback.format_exc())
        self._complaint = complaint
        return more

    def _attend(self) -> None:
        if time.monotonic() - self._attended_at >= _ATTEND_EVERY:
            self._registry.attend()
            self._attended_at = time.monotonic()

    def _run_errands(self) -> None:
        while self._errands:
            self._errands[0](self._registry)
            self._errands.popleft()
