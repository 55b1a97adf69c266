"""The processes of one child, in a process group that cannot outlive the supervisor."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import msgspec

from pipeline.core.child_protocol.events import Event
from pipeline.core.child_protocol.shared_status import Order, SharedStatus
from pipeline.core.child_protocol.specs import encode_spec

BOOTSTRAP = str(Path(__file__).parents[2] / "processes" / "bootstrap.py")
"""The script that makes any interpreter into a child."""

# This shell leads the group, and kills it when its input ends: that is, when the supervisor is gone. A thread in the
# child could not do this while native code holds the interpreter, and the kernel's own signal would miss grandchildren.
_GUARD = "trap '' HUP INT TERM; read line; kill -s KILL 0"
_LONGEST_LINE = 65_536
_LAST_COMMITS = 3.0
"""The seconds that a companion has to commit what its worker sent before it died."""


def bootstrap_command(role: str, python: str = sys.executable) -> list[str]:
    # Under an ASCII locale a child could not open an upload, or read a variable, that has an accent in it.
    utf8 = ["-X", "utf8"] if sys.flags.utf8_mode or sys.getfilesystemencoding() == "ascii" else []
    return [python, "-u", "-X", "faulthandler", *utf8, BOOTSTRAP, role]


class Command(msgspec.Struct, frozen=True):
    arguments: Sequence[str]
    spec: msgspec.Struct
    environment: Mapping[str, str]
    descriptors: Sequence[int] = ()
    spec_changes: bool = False


class ProcessGroup:
    """A worker of several ranks has a command for each. They share one output, and rank 0's status counts."""

    def __init__(self, commands: Sequence[Command], companion: Command | None = None) -> None:
        """It starts `companion` only when asked to, and closes that command's descriptors."""
        self.events, events_end = os.pipe()
        self.output, output_end = os.pipe()
        self._unread = {self.events: b"", self.output: b""}
        self._processes: list[subprocess.Popen[bytes]] = []
        self._companion: tuple[subprocess.Popen[bytes], SharedStatus] | None = None
        self._wait_until = math.inf
        self.has_lost_companion = False
        self._spec_file: int | None = None
        self._unstarted = (companion, events_end, output_end) if companion else None
        self._for_children = always = contextlib.ExitStack()
        with contextlib.ExitStack() as on_failure:
            on_failure.push(always)
            for descriptor in companion.descriptors if companion else ():
                always.callback(os.close, descriptor)
            for own, theirs in ((self.events, events_end), (self.output, output_end)):
                os.set_blocking(own, False)
                on_failure.callback(os.close, own)
                always.callback(os.close, theirs)
            self._guard = subprocess.Popen(["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, process_group=0)
            on_failure.callback(self._end)
            self.shared_status, *_ = [self._start(command, events_end, output_end) for command in commands]
            on_failure.pop_all()
        if companion is None:
            always.close()
        self.pid = self._processes[0].pid

    def start_companion(self) -> None:
        if self._unstarted is not None:
            with self._for_children:
                arguments, self._unstarted = self._unstarted, None
                status = self._start(*arguments)
                self._companion = self._processes[-1], status

    def replace_spec(self, spec: msgspec.Struct) -> None:
        """It needs no answer, so a child that is frozen cannot hold up the supervisor."""
        assert self._spec_file is not None
        data = encode_spec(spec)
        self.shared_status.spec_version += 1
        os.pwrite(self._spec_file, data, 0)
        os.ftruncate(self._spec_file, len(data))
        self.shared_status.spec_version += 1

    @property
    def companion_beat_at(self) -> float:
        return (self._companion[1].beat_at or math.inf) if self._companion else math.inf

    @property
    def index_users(self) -> list[int]:
        """The ids of the processes that may hold the index's lock."""
        return [self.pid, self._companion[0].pid] if self._companion else [self.pid]

    def _start(self, command: Command, events: int, output: int) -> SharedStatus:
        with _memory_file(bytes(SharedStatus())) as shared_status, _memory_file(encode_spec(command.spec)) as given:
            process = subprocess.Popen(
                [*command.arguments, str(events), str(shared_status.fileno())],
                stdin=given,
                stdout=output,
                stderr=output,
                env=command.environment,
                pass_fds=(events, shared_status.fileno(), *command.descriptors),
                process_group=self._guard.pid,
            )
            self._processes.append(process)
            if command.spec_changes:
                self._spec_file = os.dup(given.fileno())
            return SharedStatus.mapped(shared_status.fileno())

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in (*self._processes, self._guard)]

    def poll(self) -> int | None:
        """Once it has ended, the status that best says why.

        When one rank dies the others leave with 1. One that exits with 0 has been let go, or the first will miss it.
        """
        statuses = [process.poll() for process in self._processes]
        status = min(filter(None, statuses), key=lambda status: status == 1, default=statuses[0])
        self.has_lost_companion |= bool(self._companion and statuses[-1] and set(statuses[:-1]) == {None})
        if status is not None and self._companion and statuses[-1] is None:
            self._companion[1].order = Order.STOP
            self._wait_until = min(self._wait_until, time.monotonic() + _LAST_COMMITS)
            return status if time.monotonic() > self._wait_until else None
        return status

    def reap(self) -> int:
        """Ends what is left, and returns the status."""
        status = self.poll()
        self.kill()
        first = self._processes[0].wait()
        return first if status is None else status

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
        for process in self._processes:
            process.kill()  # It may have left the group.

    def _end(self) -> None:
        self.kill()
        for process in self._processes:
            process.wait()
        self._guard.communicate()

    def close(self) -> None:
        self._end()
        self._for_children.close()
        os.close(self.events)
        os.close(self.output)
        if self._spec_file is not None:
            os.close(self._spec_file)


def _memory_file(content: bytes) -> IO[bytes]:
    """An unnamed file that needs no disk where the system allows, so that a full one stops no restart."""
    file = open(os.memfd_create("pipeline"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file
