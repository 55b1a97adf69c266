"""Defines what passes between the index and a worker."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal, TypeAlias

from msgspec import Struct, field

from pipeline.core.code_versions import UNKNOWN_VERSION
from pipeline.core.encoded_values import Encoded, Stored
from pipeline.core.file_references import File
from pipeline.core.states import Delay, Failure, Flag, Loss

FIRST_PART = 1 << 48
"""The ids of parts and branches begin here, and those of inputs lie below."""


class Record(Struct, frozen=True, gc=False):
    """One input on its way. Times are on the index's clock."""

    id: int
    job: int
    stage: int
    priority: int
    deadline: float
    since: float
    size: int
    timings: bytes
    value: Stored | tuple[Stored, ...]
    """In a batch, a gathered or joined record has several: see `encoded_values.flattened`."""
    flags: int = 0
    parent: int = 0
    """For a part or a branch, the record that was split or forked."""

    @property
    def is_part(self) -> bool:
        """Whether it is a part, or a branch of one. Otherwise its `Done` is the input's output."""
        return self.parent >= FIRST_PART if self.flags & Flag.BRANCH else bool(self.parent)


class Batch(Struct, frozen=True, gc=False):
    number: int
    """Tells this claim from any other that the worker makes, of the same records too."""
    claimed_at: float
    records: Sequence[Record]
    function: str = ""
    """What follows `predictor_` in the name of the function to call."""
    params: Sequence[bytes] = ()
    """Each record's, encoded, or empty for one that has none; and no list at all if none has any."""
    is_suspect: bool = False
    """Its one record was running when a worker was lost. It can be blamed only if no other call runs beside it."""
    kind: tuple[str, ...] = ()
    """Equal for batches that could have been one, because they agree on their function and on `batch_by`."""
    traces: Mapping[int, bytes] | None = None
    """Those of its jobs that are traced."""


class Idle(Struct, frozen=True, gc=False):
    """Nothing was claimed. Ask again at the next wake-up, or after `wait` seconds if that is given."""

    wait: float | None = None
    committed: Collection[int] = ()
    """From a finish that claims nothing more: the ids of the records that its claim held to their ends."""


class DoneOutput(Struct, frozen=True, gc=False):
    """An output that skips the stages after it."""

    value: Encoded


class ManyOutput(Struct, frozen=True, gc=False):
    outputs: Sequence["Output"]
    readers: tuple[int, ...] = ()
    """The only stages to which its parts go, if it stood in a `To`."""


class ToOutput(Struct, frozen=True, gc=False):
    """An output for only some of the stage's readers."""

    value: Encoded
    readers: tuple[int, ...]


Output: TypeAlias = Encoded | DoneOutput | ManyOutput | ToOutput
Outcome: TypeAlias = Output | Failure | Delay | Loss | None
"""An output, a failure, a delay, None for a record that did not run, or the worker's loss, which it may have caused.

The only record of a batch with a loss counts as having run alone.
"""


class Report(Struct, frozen=True, gc=False):
    outcomes: Sequence[Outcome]
    seconds: float
    load_seconds: float | None = None
    """Given with a worker's first batch."""
    files: Mapping[int, Sequence[File]] = {}
    """By position in the batch, the drafts to which its outcome or its chunks refer."""
    too_many: int | None = None
    """The size of a call that ran out of memory."""


class Chunk(Struct, frozen=True, gc=False):
    position: int
    data: bytes | None
    """Encoded for the caller. None voids the record's chunks so far."""


class Example(Struct, frozen=True):
    values: Sequence[Encoded] = []
    params: bytes = b""
    code: str = ""
    """The digest of the code that made it."""
    sample: bytes = b""
    """For the first stage: a `jobs.Sample` in JSON."""
    origins: bytes = b""
    """Where each value comes from and goes to, in msgpack: see `stage/example_flow.py`."""


NO_OUTPUT = Failure, Delay, Loss


def is_output(outcome: Outcome) -> bool:
    return isinstance(outcome, bytes | list | DoneOutput | ManyOutput | ToOutput)


def leaves(outcomes: Sequence[Outcome]) -> list[Encoded]:
    """Every value among the outcomes, in order."""
    if {bytes}.issuperset(map(type, outcomes)):
        return list(outcomes)  # type: ignore[arg-type]
    values: list[Encoded] = []
    for outcome in outcomes:
        if isinstance(outcome, (bytes, list)):
            values.append(outcome)
        elif isinstance(outcome, DoneOutput | ToOutput):
            values.append(outcome.value)
        elif isinstance(outcome, ManyOutput):
            values += leaves(outcome.outputs)
    return values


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
    functions: tuple[str, ...] = ()
    supervisor: str = field(default="", name="seat")
    """The name of the lock of the supervisor that vouches for it."""
    is_remote: bool = False
    load: float | None = None
    """From a remote worker's last ping: its machine's load average, and the bytes that it has in memory."""
    memory: int | None = None
    version: str = UNKNOWN_VERSION
