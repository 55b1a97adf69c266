"""Defines every message. Its frame type is its place in `KINDS`, and its body is its fields as a msgpack array."""

from typing import Annotated, TypeAlias

import msgspec
from msgspec import Meta, Struct

from pipeline.core.config import StageConfig
from pipeline.core.records import Worker
from pipeline.core.schemas import StageSchemas
from pipeline.core.states import Failure, Loss

Key: TypeAlias = Annotated[str, Meta(pattern=r"^[0-9a-f]{24}\Z")]
Seconds: TypeAlias = Annotated[float, Meta(ge=0, le=1e9)]
Position: TypeAlias = Annotated[int, Meta(ge=0, le=2**31)]
Clock: TypeAlias = Annotated[float, Meta(ge=-1e12, le=1e12)]
"""A time on the worker's monotonic clock."""
Inline: TypeAlias = Annotated[bytes, Meta(min_length=1)]

REVISION = 1
"""Grows when a worker learns something that an older one would ignore."""


class Message(Struct, frozen=True, array_like=True):
    pass


class AttachedValue(Message, frozen=True, tag=0):
    """A value whose pieces are the message's next `count` attachments."""

    count: Annotated[int, Meta(ge=1)]


class MissingValue(Message, frozen=True, tag=1):
    reason: str


class GatheredValue(Message, frozen=True, tag=2):
    parts: list[Inline | AttachedValue | MissingValue]


class EarlyOutput(Message, frozen=True, tag=3):
    value: Inline | AttachedValue


class RoutedOutput(Message, frozen=True, tag=8):
    value: Inline | AttachedValue
    readers: tuple[Position, ...]


class SplitOutput(Message, frozen=True, tag=4):
    parts: "list[Inline | AttachedValue | EarlyOutput | RoutedOutput | SplitOutput]"
    readers: tuple[Position, ...] = ()


class FailureOutcome(Message, frozen=True, tag=5):
    failure: Failure


class LossOutcome(Message, frozen=True, tag=6):
    loss: Loss


class DelayOutcome(Message, frozen=True, tag=7):
    after: Seconds | None
    cause: str


PackedValue: TypeAlias = Inline | AttachedValue | MissingValue | GatheredValue
PackedOutput: TypeAlias = Inline | AttachedValue | EarlyOutput | RoutedOutput | SplitOutput
PackedOutcome: TypeAlias = PackedOutput | FailureOutcome | DelayOutcome | LossOutcome | None


class PackedReport(Message, frozen=True):
    """A `Report` as it is sent."""

    outcomes: list[PackedOutcome]
    seconds: Seconds
    load_seconds: Annotated[float, Meta(ge=0, le=2e6)] | None
    files: dict[Position, list[tuple[Key, str]]]
    too_many: Position | None


class Hello(Message, frozen=True):
    name: Annotated[str, Meta(pattern=r"^[0-9a-z-]{1,64}\Z")]
    stage: str
    sources: dict[str, str]
    hardware: str
    ahead: Annotated[int, Meta(ge=0, le=256)]
    """The most batches that it may be sent beyond the one that it runs. With 0 it gets none unless it asks."""
    revision: int = 0
    """The worker's REVISION. The first release sends none."""


class Welcome(Message, frozen=True):
    stages: tuple[str, ...]
    settings: StageConfig
    most_parts: int
    after: dict[str, tuple[str, ...]] = {}
    """For each stage that sets it."""


class Refusal(Message, frozen=True):
    reason: str


class Ping(Message, frozen=True):
    pass


class Pong(Message, frozen=True):
    load: Seconds
    memory: Annotated[int, Meta(ge=0, le=2**62)]


class Retire(Message, frozen=True):
    loss: Loss
    replaced: bool


class SendNotice(Message, frozen=True):
    text: str


class Register(Message, frozen=True):
    worker: Worker
    schemas: bytes | None = None

    def __post_init__(self) -> None:
        if self.schemas is not None:  # What is stored must be readable.
            msgspec.json.decode(self.schemas, type=StageSchemas)


class Heartbeat(Message, frozen=True):
    worker: Worker


class AskForWork(Message, frozen=True):
    profile: str | None
    clock: Clock | None = None


class AskForWakeup(Message, frozen=True):
    """From a worker that gets no batch unasked: it wants one Wakeup."""


class Finish(Message, frozen=True):
    number: int
    account: PackedReport
    asks: bool
    clock: Clock | None = None
    confirms: bool = False
    """The Reply must list what was committed, also if it `asks`."""


class Emit(Message, frozen=True):
    number: int
    account: PackedReport
    """Its `outcomes` may be empty, if no input has ended."""
    chunks: list[tuple[Position, Inline | None]]


class GetExample(Message, frozen=True):
    stage: Position


class PackedExample(Message, frozen=True):
    stage: Position
    values: list[Inline | AttachedValue]
    params: bytes
    code: str
    sample: bytes
    files: list[tuple[Key, str]]
    origins: bytes = b""


class FetchFile(Message, frozen=True):
    key: Key


class FilePiece(Message, frozen=True):
    """Of a file. One with no data ends it."""

    key: Key
    data: bytes


class PackedBatch(Message, frozen=True):
    number: int
    claimed_at: float
    function: str
    params: list[bytes]
    records: list[tuple[int, int, int, int, PackedValue]]
    """Each one's id, size, marks, parent and value."""
    is_suspect: bool = False
    joins: int = 0
    """The number of the batch whose call it is to join."""
    start_by: float | None = None
    """On the worker's clock. After that it must be given back."""
    traces: dict[int, bytes] | None = None


class Wakeup(Message, frozen=True):
    pass


class Reply(Message, frozen=True):
    """Ends the answer to each request, in their order."""

    number: int = 0
    records: list[int] = []
    wait: Seconds | None = None
    is_dismissed: bool = False


class ReserveCall(Message, frozen=True):
    inputs: Annotated[int, Meta(ge=1, le=2**31)]
    longest_wait: Seconds | None


class GiveBack(Message, frozen=True):
    """Of batches that it has not started."""

    numbers: list[int]
    asks: bool


class Admit(Message, frozen=True):
    """The call of that batch wants newcomers, for as long as it holds fewer inputs than `places`."""

    number: int
    places: Position


URGENT = Ping, Pong, Retire, SendNotice
"""These fit one frame, and may come between the frames of another message."""
_REQUESTS = Register, Heartbeat, AskForWork, AskForWakeup, Finish, Emit, GetExample, PackedExample, FetchFile
REQUESTS = *_REQUESTS, ReserveCall, GiveBack, Admit
KINDS: tuple[type[Message], ...] = (
    *(Hello, Welcome, Refusal, *URGENT, *_REQUESTS, FilePiece, PackedBatch, Wakeup, Reply),
    *(ReserveCall, GiveBack, Admit),
)
