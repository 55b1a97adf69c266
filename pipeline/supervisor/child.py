"""One child process, in a process group of its own that cannot outlive the supervisor."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import IO

import msgspec

from pipeline.core.link import PULSE_BYTES, Event, Pulse

# It leads the group, and its input ends only when the supervisor is gone, however that came about. A thread in the
# child could not do this while native code holds the interpreter, and the kernel's own signal would miss grandchildren.
_GUARD = "trap '' HUP INT TERM; read line; kill -s KILL 0"
_LONGEST_LINE = 65_536


class Child:
    def __init__(
        self, module: str, brief: msgspec.Struct, environment: Mapping[str, str], descriptors: Sequence[int] = ()
    ) -> None:
        self.started_at = time.monotonic()
        self.events, events_end = os.pipe()
        self.output, output_end = os.pipe()
        self._unread = {self.events: b"", self.output: b""}
        try:
            self._guard = subprocess.Popen(["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, process_group=0)
            with _memory_file(bytes(PULSE_BYTES)) as pulse, _memory_file(msgspec.json.encode(brief)) as given:
                self.pulse = Pulse(pulse.fileno())
                self.process = subprocess.Popen(
                    [
                        sys.executable,
                        "-P",
                        "-u",
                        "-X",
                        "faulthandler",
                        "-m",
                        module,
                        str(events_end),
                        str(pulse.fileno()),
                    ],
                    stdin=given,
                    stdout=output_end,
                    stderr=output_end,
                    env=environment,
                    pass_fds=(events_end, pulse.fileno(), *descriptors),
                    process_group=self._guard.pid,
                )
        finally:
            os.close(events_end)
            os.close(output_end)
        for descriptor in self._unread:
            os.set_blocking(descriptor, False)

    @property
    def pids(self) -> tuple[int, int]:
        return self.process.pid, self._guard.pid

    def read_output(self, *, to_the_end: bool = False) -> str | None:
        """The whole lines that have come, or None when no more can."""
        data = self._read(self.output, b"\n\r", to_the_end)
        return None if data is None else data.decode(errors="backslashreplace")

    def read_events(self, *, to_the_end: bool = False) -> list[Event] | None:
        data = self._read(self.events, b"\n", to_the_end)
        if data is None:
            return None
        return [msgspec.json.decode(line, type=Event) for line in data.split(b"\n")[:-1]]

    def _read(self, descriptor: int, line_ends: bytes, to_the_end: bool) -> bytes | None:
        try:
            if not (fresh := os.read(descriptor, 1 << 20)) and not to_the_end:
                return None
        except BlockingIOError:
            fresh = b""
        data = self._unread[descriptor] + fresh
        whole = max(data.rfind(end) for end in line_ends) + 1
        if to_the_end or (descriptor == self.output and len(data) - whole > _LONGEST_LINE):
            whole = len(data)
        self._unread[descriptor] = data[whole:]
        return data[:whole]

    def kill(self) -> None:
        """The guard is not reaped before `close`, so the group's number cannot be somebody else's."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        self.process.kill()  # It may have left the group.

    def close(self) -> None:
        self.kill()
        self.process.wait()
        self._guard.communicate()
        os.close(self.events)
        os.close(self.output)


def _memory_file(content: bytes) -> IO[bytes]:
    """An unnamed file that needs no disk where the system allows, so that a full one stops no restart."""
    file = open(os.memfd_create("pipeline"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file
