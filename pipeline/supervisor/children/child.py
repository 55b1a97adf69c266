"""One child as its supervisor sees it: whether it is ready, whether it is stuck, and why it ended."""

import contextlib
import signal
import time
from pathlib import Path

import psutil

from pipeline.core.child_protocol.events import Quitting
from pipeline.core.child_protocol.link import OUT_OF_MEMORY_EXIT
from pipeline.core.child_protocol.shared_status import Order
from pipeline.core.states import Cause, Loss
from pipeline.core.stop_signals import SPREAD, STOP_SIGNALS
from pipeline.supervisor.children.process_group import ProcessGroup

_SILENT_SECONDS = 20.0
_FROZEN_SECONDS = 10.0
_LINGER_SECONDS = 3.0
_SLOW_LOAD = 60.0
_LONGEST_LOCK = 60.0
_STOPPED = Loss(Cause.STOPPED, "was stopped")


class Child:
    def __init__(self, name: str, group: ProcessGroup, timeout: float) -> None:
        self.name = name
        self.group = group
        self.status = group.shared_status
        self.started_at = time.monotonic()
        self.is_ready = False
        self.exit_code: int | None = None
        self.quitting: Quitting | None = None
        self.output = ""
        """The last of what it printed before it was ready."""
        self.unlogged = ""
        """The start of a traceback, which waits for its end."""
        self.printed_at = 0.0
        self._killed_for: Loss | None = None
        self._timeout = timeout
        self._frozen_at: float | None = None
        self._last_frozen = 0.0
        self._told_of_load = False
        self._ended_at: float | None = None
        self._oom_kills = _oom_kills()

    @property
    def call_size(self) -> int:
        """The number of inputs in the call that it is making."""
        return self.status.call_size if self.status.call_began_at else 0

    def order(self, order: Order) -> None:
        self.status.order = max(order, self.status.order)

    def kill(self, loss: Loss = _STOPPED) -> None:
        self._killed_for = self._killed_for or loss
        self.group.kill()

    def start_companion(self) -> None:
        try:
            self.group.start_companion()
        except OSError as error:
            self.kill(Loss(Cause.SILENT, f"could not be given a companion process ({error})"))

    def stuck(self, now: float, *, awake_since: float, writable_since: float) -> Loss | None:
        """Time counts against a child only while the supervisor ran, and its silence only while the index was free."""
        status = self.status
        began, beat = status.call_began_at, max(status.beat_at, awake_since)
        if now - min(beat, self.group.companion_beat_at) > min(2.0, self._timeout) and self._is_frozen():
            self._frozen_at, self._last_frozen = self._frozen_at or now, now
            return Loss(Cause.SILENT, "was frozen") if now - self._frozen_at > _FROZEN_SECONDS else None
        self._frozen_at = None
        if self._is_silent(now, max(self.group.companion_beat_at, awake_since), writable_since):
            return Loss(Cause.SILENT, "had a companion that stopped answering")
        # Loading and the first call, which may compile the model, take what they need. Trying out a size does not.
        if not self.is_ready and not (began and status.cpu_seconds and status.call_size > 1):
            return None
        if began or status.is_hung:
            # An input is not to blame for the time that its worker spent frozen, or waiting for the lock.
            since = max(began, awake_since, self._last_frozen)
            if status.is_hung or now - max(since, min(writable_since, since + _LONGEST_LOCK)) > self._timeout:
                return Loss(Cause.TIMEOUT, f"was killed, because a call ran past the timeout of {self._timeout:g} s")
            return None
        if status.order == Order.STOP and now - max(beat, writable_since) > _LINGER_SECONDS:
            return _STOPPED
        if self._is_silent(now, beat, writable_since):
            return Loss(Cause.SILENT, "stopped answering")
        return None

    def slow_load(self, now: float) -> str | None:
        """What to tell the operator, once."""
        if self._told_of_load or self.status.loaded_at or now - self.started_at < _SLOW_LOAD:
            return None
        self._told_of_load = True
        return "it has been loading for over a minute; jobs are accepted meanwhile, and wait for it"

    def may_yet_be_a_stop(self, now: float, exit_code: int) -> bool:
        """Whether a signal to every process could have ended it, and still be on its way to the supervisor."""
        self._ended_at = self._ended_at or now
        return (exit_code >= 0 or -exit_code in STOP_SIGNALS) and now - self._ended_at < SPREAD

    def why_it_ended(self, exit_code: int) -> Loss:
        reason = self.quitting and self.quitting.reason
        if self._killed_for:
            return self._killed_for
        if self.status.order == Order.STOP and not self.status.call_began_at and reason is None:
            return _STOPPED
        if self.group.has_lost_companion and reason is None:  # No input's code runs there.
            return Loss(Cause.SERVER_DIED, f"lost its companion (status {exit_code})")
        if exit_code == OUT_OF_MEMORY_EXIT:
            return Loss(Cause.OUT_OF_MEMORY, f"{reason or 'ran out of memory'} (exit status {exit_code})")
        if exit_code == -signal.SIGKILL and _oom_kills() > self._oom_kills:
            return Loss(Cause.OUT_OF_MEMORY, "was killed by the system for lack of memory")
        if exit_code < 0:
            return Loss(Cause.CRASHED, f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})")
        return Loss(Cause.CRASHED, reason or f"exited with status {exit_code}")

    def _is_silent(self, now: float, beat: float, writable_since: float) -> bool:
        """The second bound is for a process that is itself what keeps the index locked."""
        return now - max(beat, writable_since) > _SILENT_SECONDS or now - beat > _SILENT_SECONDS + self._timeout

    def _is_frozen(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return any(psutil.Process(pid).status() == psutil.STATUS_STOPPED for pid in self.group.index_users)
        return False


def _oom_kills() -> int:
    """Linux's count of the processes that it has killed for memory: in this container if it says, else anywhere."""
    for path in ("/sys/fs/cgroup/memory.events", "/proc/vmstat"):
        with contextlib.suppress(OSError, KeyError):
            return int(dict(line.split() for line in Path(path).read_text().splitlines())["oom_kill"])
    return 0
