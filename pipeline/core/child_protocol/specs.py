"""What a child is told when it starts. It reads its spec from standard input, where a newer one may replace it."""

import json
from typing import Literal, TypeAlias, TypeVar

import msgspec
from msgspec import Struct

from pipeline.core.config import Config, StageConfig

Spec = TypeVar("Spec")
Task: TypeAlias = Literal["debug", "check", "tune", "probe", "resume"]
"""With `resume`, inputs wait for a stage that was unloaded, and it leaves the example out."""


class Ranks(Struct, frozen=True):
    rank: int
    size: int
    peers: tuple[int, ...] = ()
    """Sockets to the other ranks, or to rank 0, if one supervisor has started them all."""
    address: str | tuple[str, int] = ""
    """Or else where they meet: a Unix socket, or a host and a port."""
    secret: str = ""


class RelaySpec(Struct, frozen=True):
    """How a remote worker reaches the server: through the socket of its supervisor's relay."""

    socket: str
    ahead: int
    """The most batches that it holds to hide the network's delay."""


class WorkerSpec(Struct, frozen=True):
    config: Config
    code: str
    stage: int
    name: str
    hardware: str
    supervisor: str
    """The name of its supervisor's lock."""
    scratch: str
    """A folder that it may make, and that is removed after it."""
    sources: dict[str, str]
    """A digest of each file of the code."""
    profile: str | None
    """What the stage has learnt, in JSON."""
    task: Task
    """How far it goes with the example before it is ready."""
    example_must_pass: bool
    """It passed for an earlier worker, so a failure now means that this one could not serve."""
    too_many: int | None
    """The size of a call that an earlier worker did not survive."""
    ranks: Ranks | None = None
    relay: RelaySpec | None = None
    companion: int | None = None
    """Without a relay: its end of the socket between the worker and its companion."""
    version: str = ""
    files: dict[str, bytes] = {}
    """The code that it is to load, in place of what is on disk."""

    @property
    def stage_name(self) -> str:
        return list(self.config.stages)[self.stage]

    @property
    def stage_config(self) -> StageConfig:
        return self.config.stages[self.stage_name]


class ServedPipeline(Struct, frozen=True):
    """One of a server's pipelines. A lone one has the empty name."""

    config: Config
    code: str
    state: Literal["opening", "serving", "draining", "stopping", "failed"]
    """While it is draining, the callers who wait still get their answers. Then its workers stop."""
    run: str = ""
    """Differs each time that it is opened, and is empty while its index may not be used."""
    supervisor: str = ""
    """The name of its supervisor's lock."""
    problem: str = ""
    on_demand: tuple[str, ...] = ()
    """The stages that count as ready with no worker, since they are loaded when an input comes."""
    wanted: dict[str, int] = {}
    """The workers that each stage should have, unless that is its `workers`."""
    is_resting: bool = False
    """It has no worker and no unfinished job."""
    is_finishing: bool = False
    """It takes no new jobs, and the server stops when the accepted ones have ended."""
    versions: dict[str, str] = {}
    """Of the server's own code for each stage."""

    def workers_wanted(self, stage: str) -> int:
        return self.wanted.get(stage, self.config.stages[stage].workers)


class ServerSpec(Struct, frozen=True):
    config: Config
    """The server's own keys. For a lone pipeline they are the same as its `config`."""
    pipelines: dict[str, ServedPipeline]


class HttpSpec(ServerSpec, frozen=True):
    listener: int
    owner_listener: int
    """A Unix socket that only the folder's owner can open."""
    gateway: str | None
    """The path of the socket to which workers' connections are passed on."""
    metrics_command: list[str]
    """What starts the process for the folder's own metrics."""


class GatewaySpec(ServerSpec, frozen=True):
    name: str
    listener: int


def encode_spec(spec: Struct) -> bytes:
    """msgspec refuses the surrogates that stand for a path's bytes, where the locale cannot spell them."""
    return json.dumps(msgspec.to_builtins(spec), ensure_ascii=False).encode(errors="surrogateescape")


def decode_spec(data: bytes, kind: type[Spec]) -> Spec:
    return msgspec.convert(json.loads(data.decode(errors="surrogateescape")), kind)
