"""Holds the settings once they are read and checked. Durations are seconds and sizes are bytes."""

from typing import Literal, TypeAlias

from msgspec import Struct, field

from pipeline.core.teams import Team

MOST_CONCURRENCY = 1024
MOST_WORKERS = 1024
SEARCH_PATH = r"(?i)(?:^|\s)(?:-c\s*|--)search[_-]path=((?:\\.|\S)*)"
"""Finds the schema in the `options` of an `index` URL."""


ModelTask: TypeAlias = Literal["embeddings", "chat", "rerank", "transcription"]


class Limits(Struct, frozen=True):
    body: int = 100_000_000
    inputs: int = 10_000
    queued: int = 100_000
    nesting: int = 100
    parts: int = 200_000
    values: int = 40_000_000


class Rate(Struct, frozen=True):
    seconds_each: float
    """From one input, or one call, to the next."""
    counts_calls: bool = False


class StageConfig(Struct, frozen=True):
    """`None` stands for `auto`."""

    workers: int = 1
    batch_size: int | None = None
    max_batch_size: int = 256
    max_wait: float | None = None
    concurrency: int = 1
    rate_limit: Rate | None = None
    timeout: float = 300.0
    attempts: int = 3
    gather: bool = False
    validate: bool = False
    after: tuple[str, ...] = ()
    """Its sources. With none, it follows the stage before."""
    batch_by: tuple[str, ...] = ()
    devices: tuple[int, ...] | None = None
    """Positions among the GPUs that are visible."""
    ranks: int = 1
    python: str | None = None
    env: tuple[tuple[str, str], ...] = ()
    health_url: str | None = None
    health_token: str | None = None
    max_workers: int | None = None
    unload_after: float | None = None

    @property
    def most_workers(self) -> int:
        """On all machines together. A stage that is left to `pipeline worker` has no limit unless it sets one."""
        return max(self.workers, self.max_workers or self.workers or MOST_WORKERS)


class Config(Struct, frozen=True):
    host: str = "127.0.0.1"
    port: int = 8080
    open: bool = False
    root_path: str = ""
    api_keys: tuple[str, ...] = ()
    worker_keys: tuple[str, ...] = ()
    worker_socket: str | None = None
    cors_origins: tuple[str, ...] = ()
    webhook_hosts: tuple[str, ...] = ()
    webhook_secret: str | None = None
    notice_webhook: str | None = None
    state: str = ".pipeline"
    index: str = "sqlite"
    """Or the URL of a PostgreSQL database."""
    durability: Literal["process", "power"] = "process"
    queue_timeout: float = 3600.0
    keep_results: float = 3600.0
    drain: float = 25.0
    log_format: Literal["text", "json"] = "text"
    limits: Limits = Limits()
    stages: dict[str, StageConfig] = field(default_factory=dict)
    """Every stage by name, in the order in which they run, with `default` already applied."""
    task: ModelTask | None = None
    name: str | None = None
    version: str | None = None
    job_log: float | None = None
    teams: dict[str, Team] = field(default_factory=dict)
    pipelines: dict[str, str] = field(default_factory=dict)
    """Of a server of several: each one's folder, by name."""
    listed_as: str = ""
    """Of one of those: its name."""

    @property
    def has_keys(self) -> bool:
        return bool(self.api_keys or self.teams)
