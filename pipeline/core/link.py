"""What passes between the supervisor and a process that it started.

The child reads its brief from standard input, sends events down a pipe, and shares a few numbers in memory. Those cost
no system call, and the supervisor can read them while native code holds the child's interpreter.
"""

import mmap
import os
import signal
import sys
import threading
import time
from enum import IntEnum
from typing import TypeAlias, TypeVar

import msgspec
from msgspec import Struct

from pipeline.core.config import Config

PULSE_BYTES = 128
OUT_OF_MEMORY_EXIT = 137


class WorkerBrief(Struct, frozen=True):
    config: Config
    code: str
    stage: int
    name: str
    hardware: str
    digest: str
    """Of the code."""
    profile: str | None
    """What the stage has learnt, in JSON."""
    tunes: bool
    example_must_pass: bool
    """It passed for an earlier worker, so a failure now means that this one could not serve."""
    too_many: int | None
    """The size of a call that an earlier worker did not survive."""


class HttpBrief(Struct, frozen=True):
    config: Config
    code: str
    listener: int
    owner_listener: int
    """A Unix socket that only the folder's owner can open."""
    gateway: str | None
    """The path of the socket to which workers' connections are passed on."""


class Ready(Struct, frozen=True, tag=True):
    summary: str = ""
    warmed_up: bool = False
    problem: str | None = None
    """What went wrong with the example."""
    sample: str | None = None
    """From the first stage, an example input in JSON."""
    sample_file: str | None = None
    """Or its path, if it is a file."""
    preview: str | None = None
    """The start of what the stage made of the example."""


class Learnt(Struct, frozen=True, tag=True):
    profile: str


class Notice(Struct, frozen=True, tag=True):
    text: str


class Quitting(Struct, frozen=True, tag=True):
    reason: str


class Drained(Struct, frozen=True, tag=True):
    """No caller is waiting any more."""


Event: TypeAlias = Ready | Learnt | Notice | Quitting | Drained


class Order(IntEnum):
    RUN = 0
    DRAIN = 1
    STOP = 2


class Pulse:
    """Times are on the machine's monotonic clock, and 0 means never or not now. Each number has one writer."""

    BEAT, CALL_BEGAN, CALL_SIZE, CALL_CPU, BATCHES, TERMINATED, ORDER, THREADS, LOADED, HOLD = range(10)

    def __init__(self, descriptor: int) -> None:
        self.cells = memoryview(mmap.mmap(descriptor, PULSE_BYTES)).cast("d")

    @property
    def order(self) -> float:
        return self.cells[self.ORDER]

    def beat(self) -> None:
        self.cells[self.BEAT] = time.monotonic()

    def begin_call(self, size: int) -> None:
        self.cells[self.CALL_SIZE] = size
        self.cells[self.CALL_BEGAN] = time.monotonic()

    def end_call(self, cpu_seconds: float) -> None:
        self.beat()
        self.cells[self.CALL_BEGAN] = 0.0
        self.cells[self.CALL_CPU] += cpu_seconds


_Brief = TypeVar("_Brief")


class Link:
    """The child's end."""

    def __init__(self) -> None:
        self._events, pulse = map(int, sys.argv[1:])
        os.set_inheritable(self._events, False)
        self._sending = threading.RLock()  # A predictor's threads may give notices.
        self.pulse = Pulse(pulse)
        os.close(pulse)
        # A service manager signals every process at once, and a drain needs the children: so the supervisor decides.
        signal.signal(signal.SIGTERM, self._note_signal)
        signal.signal(signal.SIGINT, self._note_signal)
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))

    def brief(self, kind: type[_Brief]) -> _Brief:
        return msgspec.json.decode(sys.stdin.buffer.read(), type=kind)

    def send(self, event: Event) -> None:
        with self._sending, open(self._events, "wb", closefd=False) as pipe:
            pipe.write(msgspec.json.encode(event) + b"\n")

    def _note_signal(self, number: int, frame: object) -> None:
        self.pulse.cells[Pulse.TERMINATED] = time.monotonic()
