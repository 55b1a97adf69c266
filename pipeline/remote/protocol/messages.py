"""Every message. Its frame type is its place in `KINDS`, and its body is its fields as a msgpack array."""

from typing import Annotated, TypeAlias

from msgspec import Meta, Struct

from pipeline.core.config import StageConfig
from pipeline.core.records import Worker
from pipeline.core.states import Failure, Loss

Key: TypeAlias = Annotated[str, Meta(pattern=r"^[0-9a-f]{24}\Z")]
Seconds: TypeAlias = Annotated[float, Meta(ge=0, le=1e9)]
Position: TypeAlias = Annotated[int, Meta(ge=0, le=2**31)]
Inline: TypeAlias = Annotated[bytes, Meta(min_length=1)]


class Message(Struct, frozen=True, array_like=True):
    pass


class Attached(Message, frozen=True, tag=0):
    """A value whose pieces are the message's next `count` attachments."""

    count: Annotated[int, Meta(ge=1)]


class Missing(Message, frozen=True, tag=1):
    reason: str


class Gathered(Message, frozen=True, tag=2):
    parts: list[Inline | Attached | Missing]


class Skipping(Message, frozen=True, tag=3):
    value: Inline | Attached


class Split(Message, frozen=True, tag=4):
    parts: "list[Inline | Attached | Skipping | Split]"


class Fault(Message, frozen=True, tag=5):
    failure: Failure


class Lost(Message, frozen=True, tag=6):
    loss: Loss


Value: TypeAlias = Inline | Attached | Missing | Gathered
Output: TypeAlias = Inline | Attached | Skipping | Split
Outcome: TypeAlias = Inline | Attached | Skipping | Split | Fault | Lost | None


class Account(Message, frozen=True):
    """A `Report`."""

    outcomes: list[Outcome]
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


class Welcome(Message, frozen=True):
    stages: tuple[str, ...]
    settings: StageConfig
    most_parts: int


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


class Notice(Message, frozen=True):
    text: str


class Register(Message, frozen=True):
    worker: Worker


class Heartbeat(Message, frozen=True):
    worker: Worker


class Ask(Message, frozen=True):
    profile: str | None


class Listen(Message, frozen=True):
    """From a worker that gets no batch unasked: it wants one Ring."""


class Finish(Message, frozen=True):
    number: int
    account: Account
    asks: bool


class Emit(Message, frozen=True):
    number: int
    account: Account
    chunks: list[tuple[Position, Inline | None]]


class GetExample(Message, frozen=True):
    stage: Position


class Example(Message, frozen=True):
    stage: Position
    values: list[Inline | Attached]
    params: bytes
    code: str
    sample: bytes
    files: list[tuple[Key, str]]


class Fetch(Message, frozen=True):
    key: Key


class Piece(Message, frozen=True):
    """Of a file. One with no data ends it."""

    key: Key
    data: bytes


class Work(Message, frozen=True):
    number: int
    claimed_at: float
    function: str
    params: list[bytes]
    records: list[tuple[int, int, int, int, Value]]
    """Each one's id, size, marks, parent and value."""


class Ring(Message, frozen=True):
    pass


class Done(Message, frozen=True):
    """Ends the answer to each request, in their order."""

    number: int = 0
    records: list[int] = []
    wait: Seconds | None = None
    is_dismissed: bool = False


URGENT = Ping, Pong, Retire, Notice
"""These fit one frame, and may come between the frames of another message."""
REQUESTS = Register, Heartbeat, Ask, Listen, Finish, Emit, GetExample, Example, Fetch
KINDS: tuple[type[Message], ...] = (Hello, Welcome, Refusal, *URGENT, *REQUESTS, Piece, Work, Ring, Done)
