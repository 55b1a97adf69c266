"""What passes between the index and those who submit and read jobs."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from msgspec import Struct

from pipeline.core.states import Failure, State
from pipeline.core.values import Encoded, Stored

Status: TypeAlias = Literal["queued", "running", "succeeded", "timed_out", "failed", "cancelled"]

ENDINGS: dict[int, Status] = {
    State.SUCCEEDED: "succeeded",
    State.TIMED_OUT: "timed_out",
    State.FAILED: "failed",
    State.CANCELLED: "cancelled",
}

BRIEF_SECONDS = 10.0
"""How long the success of a brief job is kept, unless `keep_results` is shorter."""

EXACT_POSITIONS = 64
"""A queue position below this is exact. One further back is an estimate, so that polling a long queue stays cheap."""


class NewJob(Struct, frozen=True, gc=False):
    inputs: Sequence[Encoded]
    priority: int
    queue_timeout: float
    brief: bool = False
    """Its caller takes the result from the reply, so a success need not be kept for long."""
    key: str | None = None
    fingerprint: bytes | None = None


class QueueFull(Struct, frozen=True):
    retry_after: float


class KeyReused(Struct, frozen=True):
    """The key belongs to a job with other content."""


Admission: TypeAlias = str | QueueFull | KeyReused
"""The job's id, or why there is none."""


class Result(Struct, frozen=True, gc=False):
    stage: int
    size: int
    trail: bytes
    outcome: Stored | Failure


class Job(Struct, frozen=True, gc=False):
    id: str
    status: Status
    total: int
    done: int
    created_at: float
    finished_at: float | None
    stages: tuple[str, ...]
    """The stages' names when it was submitted."""
    results: Sequence[Result] = ()
    """One for each input once the job has ended. A listing leaves them out."""
    queue_position: int | None = None


class Page(Struct, frozen=True):
    jobs: Sequence[Job]
    next: int | None
    """Where the following page starts."""
