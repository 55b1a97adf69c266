"""Defines what the index keeps for a file of requests that runs in the background: a *batch* in OpenAI's sense.

Its times are Unix times, because callers are told them. Ids rise with the time of their making.
"""

import os
import time
from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from pipeline.core.jobs import NewJob

RunStatus: TypeAlias = Literal["validating", "in_progress", "cancelling", "completed", "failed", "expired", "cancelled"]
OPEN_STATUSES = ("validating", "in_progress", "cancelling")


class StoredFile(Struct, frozen=True):
    """One that was uploaded, or one that is made of a run's results."""

    id: str
    team: int
    name: str
    size: int
    created_at: float
    expires_at: float
    key: str = ""
    """In the spool, if it was uploaded."""
    run: str = ""
    has_errors: bool = False
    """Whether it has the run's lines that failed, or the others."""


class BadLine(Struct, frozen=True):
    code: str
    message: str
    line: int | None = None


class FileRun(Struct, frozen=True):
    id: str
    team: int
    input_file: str
    key: str
    """That of the input file."""
    endpoint: str
    metadata: dict[str, str] | None
    keep_seconds: float
    """For how long its results are kept."""
    status: RunStatus
    times: dict[RunStatus, float]
    """When it came to each status."""
    expires_at: float
    total: int = 0
    fed: int = 0
    """Its requests that have become jobs, or have a result without one."""
    counts: tuple[int, int] = (0, 0)
    """Of the results that succeeded, and of those that failed. `sizes` has their bytes."""
    sizes: tuple[int, int] = (0, 0)
    files: tuple[str | None, str | None] = (None, None)
    bad_lines: tuple[BadLine, ...] = ()

    def moved_to(self, status: RunStatus) -> "FileRun":
        return replace(self, status=status, times={status: time.time()} | self.times)


class LineResult(Struct, frozen=True):
    position: int
    """Among the file's requests."""
    is_error: bool
    content: bytes


class LineJob(Struct, frozen=True):
    position: int
    context: bytes
    """What is needed to make its result from its job."""
    job: NewJob


class OpenLine(Struct, frozen=True):
    position: int
    context: bytes
    job: str


def new_id(prefix: str) -> str:
    return f"{prefix}{time.time_ns() // 1000:014x}{os.urandom(12).hex()}"
