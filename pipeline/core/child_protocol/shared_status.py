"""A few numbers in memory that a child and its supervisor share.

They cost no system call, and the supervisor can read them while native code holds the child's interpreter.
"""

import ctypes
import inspect
import mmap
import time
from enum import IntEnum
from typing import Any, Self


class Order(IntEnum):
    RUN = 0
    DRAIN = 1
    STOP = 2


class SharedStatus(ctypes.Structure):
    """Times are on the machine's monotonic clock, and 0 means never or not now. Each number has one writer."""

    # The child writes these.
    beat_at: float
    loaded_at: float
    signalled_at: float
    call_began_at: float
    call_size: int
    cpu_seconds: float
    """The total of all its calls."""
    batches: int
    is_serving: bool
    is_hung: bool
    """One of several calls is past its timeout, and the others have had their chance to end."""
    applied_version: int
    """That of the spec which is in force."""

    # The supervisor writes these.
    order: int
    threads: int
    awaits_example: bool
    """An earlier stage is not ready yet, so the example in the index may be an old one."""
    is_on_standby: bool
    """In a reload, it may not serve until the new code has loaded in every stage."""
    spec_version: int
    """It rises before the spec is replaced, and again afterwards, so it is odd meanwhile."""

    @classmethod
    def mapped(cls, descriptor: int) -> Self:
        return cls.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(cls)))

    def beat(self) -> None:
        self.beat_at = time.monotonic()

    def begin_call(self, size: int) -> None:
        self.call_size = size
        self.call_began_at = time.monotonic()

    def end_call(self, cpu_seconds: float) -> None:
        self.beat()
        self.call_began_at = 0.0
        self.cpu_seconds += cpu_seconds


_C_TYPES: dict[type, Any] = {float: ctypes.c_double, int: ctypes.c_int64, bool: ctypes.c_bool}
SharedStatus._fields_ = [(name, _C_TYPES[kind]) for name, kind in inspect.get_annotations(SharedStatus).items()]
