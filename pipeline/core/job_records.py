"""What operators can learn of a job, beyond its reply: its line in the job log, and its details."""

from collections.abc import Sequence

from msgspec import Struct

from pipeline.core.encoded_values import Stored


class LoggedJob(Struct, frozen=True, array_like=True, gc=False):
    """It is complete, since its job may be deleted before it is logged."""

    id: str
    status: str
    team: int
    seconds: float
    metadata: bytes | None
    timings: list[bytes]
    """Those of its inputs that differ."""


class LoggedJobs(Struct, frozen=True, array_like=True, tag=2):
    """Those that one transaction has ended."""

    stages: tuple[str, ...]
    jobs: list[LoggedJob]


class FailedInput(Struct, frozen=True):
    index: int
    size: int
    value: Stored | None
    """What the stage at which it failed was given, if that is still stored."""


class JobDetails(Struct, frozen=True):
    stages: tuple[str, ...]
    metadata: bytes | None
    params: bytes
    function: str
    webhook: str
    webhook_outcome: str
    """How its last try ended, in words."""
    timings: Sequence[bytes]
    failed: Sequence[FailedInput]
