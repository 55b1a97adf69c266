"""The supervisor's writes to the index, on a thread: a frozen worker may hold the lock, and must still be killed."""

import queue
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable

from pipeline.index.contract import Damaged, DiskFull, Upkeep

_EVERY = 0.2
_BETWEEN_STEPS = 0.002  # Long enough for every waiting writer to have its turn.
_SLOW = 2.0
_ATTEND_EVERY = 1.0


class Janitor:
    def __init__(self, index: Upkeep, tell: Callable[[str], None]) -> None:
        self.damage: Damaged | None = None
        self._index = index
        self._tell = tell
        self._inbox: queue.SimpleQueue[Callable[[Upkeep], None] | None] = queue.SimpleQueue()
        self._errands: deque[Callable[[Upkeep], None]] = deque()
        self._round_began: float | None = None
        self._last_held_up = self._attended_at = 0.0
        self._complaint: type[Exception] | None = None
        self._thread = threading.Thread(target=self._run, name="janitor", daemon=True)
        self._thread.start()

    def do(self, errand: Callable[[Upkeep], None]) -> None:
        self._inbox.put(errand)

    def writable_since(self, now: float) -> float:
        """Since when nothing has kept the index locked."""
        began = self._round_began
        return now if began is not None and now - began > _SLOW else self._last_held_up

    def stop(self, seconds: float) -> bool:
        """Returns whether it finished its errands in time."""
        self._inbox.put(None)
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        pause = 0.0
        while True:
            try:
                errand = self._inbox.get(timeout=pause)
            except queue.Empty:
                pass
            else:
                if errand is None:
                    self._round()
                    return
                self._errands.append(errand)
            self._round_began = began = time.monotonic()
            pause = _BETWEEN_STEPS if self._round() else _EVERY
            if (now := time.monotonic()) - began > _SLOW:
                self._last_held_up = now
            self._round_began = None

    def _round(self) -> bool:
        """Returns whether more is waiting. A step that fails does not keep the others, which may free room, from it."""
        more, complaint = False, None
        for step in (self._run_errands, self._attend, self._index.sweep, self._index.expire, self._index.tidy):
            try:
                more |= bool(step())
            except Damaged as damage:
                self.damage = damage
            except Exception as error:
                complaint = complaint or type(error)
                if self._complaint is not type(error):
                    self._complaint = type(error)
                    self._tell(str(error) if isinstance(error, DiskFull) else traceback.format_exc())
        self._complaint = complaint
        return more

    def _attend(self) -> None:
        if time.monotonic() - self._attended_at >= _ATTEND_EVERY:
            self._index.attend()
            self._attended_at = time.monotonic()

    def _run_errands(self) -> None:
        while self._errands:
            self._errands[0](self._index)
            self._errands.popleft()
