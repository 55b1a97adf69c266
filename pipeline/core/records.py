"""What passes between the index and a worker."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from msgspec import Struct

from pipeline.core.states import Failure, Loss
from pipeline.core.values import Encoded, Stored


class Record(Struct, frozen=True, gc=False):
    """One input on its way. Times are on the index's clock."""

    id: int
    job: int
    stage: int
    priority: int
    deadline: float
    since: float
    size: int
    trail: bytes
    value: Stored


class Batch(Struct, frozen=True, gc=False):
    number: int
    """Tells this claim from any other that the worker makes, of the same records too."""
    claimed_at: float
    records: Sequence[Record]


class Idle(Struct, frozen=True, gc=False):
    """Nothing was claimed. Ask again when the doorbell rings, or after `wait` seconds if that is given."""

    wait: float | None = None


Outcome: TypeAlias = Encoded | Failure | Loss | None
"""An output, a failure, None for a record that did not run, or the loss of the worker, which it may have caused.

The only record of a batch with a loss counts as having run alone.
"""


class Report(Struct, frozen=True, gc=False):
    outcomes: Sequence[Outcome]
    seconds: float
    load_seconds: float | None = None
    """Given with a worker's first batch."""


class Worker(Struct, frozen=True):
    """A worker's own account of itself. Its `name` is its lease: once retired, it can claim and finish nothing."""

    name: str
    stage: int
    pid: int
    host: str
    hardware: str
    state: Literal["loading", "ready"] = "loading"
    load_seconds: float | None = None
    batch_size: int | None = None
    max_wait: float | None = None
