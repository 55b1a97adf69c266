"""The signals that a supervisor gets. Their handlers only count, and wake the loop."""

import contextlib
import os
import selectors
import signal
import socket
from collections.abc import Collection, Iterator


class Signals:
    def __init__(self) -> None:
        self.stops = 0

    @contextlib.contextmanager
    def waking(self, selector: selectors.BaseSelector) -> Iterator[None]:
        numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGCHLD]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it stays ignored.
            numbers.append(signal.SIGHUP)
        reader, writer = socket.socketpair()
        with reader, writer:
            writer.setblocking(False)
            selector.register(reader, selectors.EVENT_READ, lambda: bool(reader.recv(4096)))
            signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
            before = {number: signal.signal(number, self._count) for number in numbers}
            try:
                yield
            finally:
                signal.set_wakeup_fd(-1)
                for number, handler in before.items():
                    signal.signal(number, handler)

    def _count(self, number: int, frame: object) -> None:
        self.stops += number != signal.SIGCHLD


def reap_orphans(own: Collection[int]) -> None:
    """A container's first process inherits whatever the workers' children leave."""
    with contextlib.suppress(ChildProcessError):
        while (dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and dead.si_pid not in own:
            os.waitpid(dead.si_pid, 0)
