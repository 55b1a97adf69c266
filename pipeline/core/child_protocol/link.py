"""A child's link to its supervisor."""

import contextlib
import os
import select
import signal
import sys
import threading
import time
import traceback
from typing import NoReturn

import msgspec

from pipeline.core import stop_signals
from pipeline.core.child_protocol.events import Event, Notice, Quitting
from pipeline.core.child_protocol.shared_status import Order, SharedStatus
from pipeline.core.child_protocol.specs import Spec, decode_spec

OUT_OF_MEMORY_EXIT = 137


class Link:
    def __init__(self) -> None:
        self._events, shared_status = map(int, sys.argv[1:])
        os.set_inheritable(self._events, False)
        self.spec_version = -1
        self._sending = threading.RLock()  # A predictor's threads may give notices.
        self.shared_status = SharedStatus.mapped(shared_status)
        os.close(shared_status)
        # A service manager signals every process at once, and a drain needs the children: so the supervisor decides.
        stop_signals.catch(self._note_signal)
        threading.excepthook = self._note_dead_thread

    @property
    def was_signalled(self) -> bool:
        """A predictor may have put in handlers of its own, and then only the supervisor's drain tells of a signal."""
        if self.shared_status.signalled_at:
            return True
        handlers = map(signal.getsignal, stop_signals.heeded())
        return self.shared_status.order != Order.RUN and any(handler != self._note_signal for handler in handlers)

    def spec(self, kind: type[Spec]) -> Spec:
        """Afterwards the standard input is empty, also for a program that opens /dev/stdin anew."""
        self._spec_file = os.dup(0)
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        while (spec := self.newer_spec(kind)) is None:
            time.sleep(0.001)
        return spec

    def newer_spec(self, kind: type[Spec]) -> Spec | None:
        """The supervisor takes it to be in force once `shared_status.applied_version` says so."""
        if (version := self.shared_status.spec_version) == self.spec_version or version % 2:
            return None
        data = os.pread(self._spec_file, os.fstat(self._spec_file).st_size, 0)
        if self.shared_status.spec_version != version:
            return None
        self.spec_version = version
        return decode_spec(data, kind)

    def send(self, event: Event) -> None:
        with self._sending, open(self._events, "wb", closefd=False) as pipe:
            pipe.write(msgspec.json.encode(event) + b"\n")

    def quit_if_orphaned(self) -> None:
        (pipe := select.poll()).register(self._events, select.POLLHUP)  # It also reports that the reader is gone.
        if pipe.poll(0):
            os._exit(1)

    def report_failure(self, what: str, error: BaseException | None) -> None:
        """For a thread or a task that nobody waits for, and which would otherwise end in silence."""
        traceback.print_exception(error)
        self.send(Notice(f"{what} has failed with {error!r}; the log has the traceback"))

    def quit(self, reason: str, status: int = 1, *, error: str = "") -> NoReturn:
        """From any thread, and at once: Python would first wait for every thread that the predictor started."""
        with contextlib.suppress(OSError):
            self.send(Quitting(reason, error))
        os._exit(status)

    def _note_dead_thread(self, death: threading.ExceptHookArgs) -> None:
        if death.exc_type is not SystemExit:
            self.report_failure(f"the thread {death.thread and death.thread.name}", death.exc_value)

    def _note_signal(self, number: int, frame: object) -> None:
        self.shared_status.signalled_at = time.monotonic()
