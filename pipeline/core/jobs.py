"""Defines what passes between the index and those who submit and read jobs."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from pipeline.core.encoded_values import Encoded, Stored
from pipeline.core.file_references import File
from pipeline.core.states import Failure, State
from pipeline.core.teams import Team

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

RESULTS_A_READ = 256
"""A server reads a job's results so many at a time, which is 4 MB at most."""

CANCEL_SECONDS = 300.0
"""How long a cancel waits for a large job to end. Without a limit, a retry just then would keep it waiting."""


class Options(Struct, frozen=True, gc=False):
    """What most jobs do without."""

    params: bytes = b""
    function: str = ""
    webhook: str = ""
    names: Sequence[str | None] | None = None
    """In a job of files, each input's name as it was sent."""
    files: Sequence[File] = ()
    """The drafts to which its inputs refer."""
    webhook_format: str = ""
    """The dialect whose payload the webhook carries, or empty for our own."""
    trace: bytes = b""
    """A `JobTrace` in msgpack, if the job is traced."""
    is_of_file: bool = False
    """As a line of a file of requests, it leaves half of each quota to others, and is kept until it is collected."""


class NewJob(Struct, frozen=True, gc=False):
    inputs: Sequence[Encoded]
    priority: int
    queue_timeout: float
    brief: bool = False
    """Its caller takes the result from the reply, so a success need not be kept for long."""
    key: str | None = None
    fingerprint: bytes | None = None
    options: Options | None = None
    team: Team | None = None
    """None on a server that has no teams."""
    metadata: bytes | None = None
    """In JSON."""


class QueueFull(Struct, frozen=True):
    retry_after: float
    quota: str = ""
    """Which of its team's quotas the job is past, in words. With none, it is `limits.queued`."""


class KeyReused(Struct, frozen=True):
    """The key belongs to a job with other content."""


class UnknownFunction(Struct, frozen=True):
    name: str
    known: Sequence[str]

    def __str__(self) -> str:
        others = f"the named functions are {', '.join(self.known)}" if self.known else "there are no named functions"
        return f"no stage defines a function {f'predictor_{self.name}'!r}; {others}"


Refusal: TypeAlias = QueueFull | KeyReused | UnknownFunction
Admission: TypeAlias = str | Refusal
"""The job's id, or why there is none."""


class Result(Struct, frozen=True, gc=False):
    stage: int
    size: int
    timings: bytes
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
    """One for each input once the job has ended. A listing leaves them out, and so may the read of a large job."""
    queue_position: int | None = None
    names: Sequence[str | None] | None = None
    metadata: bytes | None = None


class ResultRange(Struct, frozen=True, gc=False):
    """Consecutive results of a job. There are none while it is open."""

    total: int
    finished_at: float | None
    """A retry changes it, so ranges that agree on it belong together."""
    results: Sequence[Result]


class Event(Struct, frozen=True, gc=False):
    """A chunk, or with no `data` a reset, which says that an input's chunks from a stage are void."""

    id: int
    """Rises within a job."""
    index: int
    part: Sequence[int]
    stage: str
    data: bytes | None


class Events(Struct, frozen=True, gc=False):
    events: Sequence[Event]
    has_more: bool
    has_ended: bool


class Sample(Struct, frozen=True):
    """The example, as far as a caller could send it."""

    name: str = ""
    inputs: list[Any] = []
    params: dict[str, Any] = {}
    has_files: bool = False
    """Its inputs are files, and are left out."""


class DatedNotice(Struct, frozen=True):
    """A notice, as it is kept."""

    time: float
    source: str
    text: str


class Page(Struct, frozen=True):
    jobs: Sequence[Job]
    next: int | None
    """Where the following page starts."""
