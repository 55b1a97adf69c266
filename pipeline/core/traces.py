"""What the index keeps of a job that is traced. It holds times and counts, and nothing of any input."""

import hashlib
import os
import time
from typing import TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import replace


class JobTrace(Struct, frozen=True, array_like=True):
    trace_id: bytes
    span_id: bytes
    parent_id: bytes
    """The caller's span, or empty."""
    state: str
    """The caller's `tracestate`."""
    started_at: float

    def run_span_id(self, claim: int) -> bytes:
        """The worker and the server each work it out, so that the span of a call can hang under one made later."""
        return hashlib.blake2b(b"%b %d" % (self.span_id, claim), digest_size=8).digest()

    def retried(self) -> "JobTrace":
        """A span ends only once, so a retry gets its own, under the last."""
        return replace(self, span_id=os.urandom(8), parent_id=self.span_id, started_at=time.time())


class StageRun(Struct, frozen=True, array_like=True, tag=0):
    """A job's records in one batch. Its times are Unix times."""

    trace: JobTrace
    stage: str
    claim: int
    worker: str
    came_at: float
    began_at: float
    ended_at: float
    records: int
    batch_size: int
    error: str
    """The code of the first that failed."""


class JobEnd(Struct, frozen=True, array_like=True, tag=1):
    trace: JobTrace
    id: str
    status: str
    team: int
    ended_at: float


Traced: TypeAlias = StageRun | JobEnd


def decode_trace(stored: bytes) -> JobTrace:
    return msgspec.msgpack.decode(stored, type=JobTrace)
