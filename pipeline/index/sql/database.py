"""What the operations need of a database.

Statements are in SQLite's spelling, so that its hot path runs them as they are. `postgres/dialect.py` lists the few
words that PostgreSQL spells otherwise; everything else must mean the same to both.

SQLite has one writer at a time. On PostgreSQL many write at once, and they cannot deadlock because all take their
locks in this order:

1. the settings, only to change the list of stages or of workers;
2. the writer's own counters, and then a worker's row, or that of a file's run;
3. idempotency keys, or jobs whose parts or tasks will change (`lock_keys`, `lock_jobs`), all at once, and then
   the rows of `team_rates`, in order;
4. a claim's row, and then records. A worker waits for its own; whoever stops records skips any that is locked;
5. a stage's row of `rate_limits`, only to claim for that stage or to count a call of its;
6. the rows of open jobs, all at once as the transaction ends (`job_progress.py`).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from enum import Enum, auto
from types import TracebackType
from typing import Any

from pipeline.core.config import Config
from pipeline.core.counters import Counters
from pipeline.core.encoded_values import Encoded, lengths
from pipeline.core.graph import Graph
from pipeline.index.disk_errors import reporting_disk_errors
from pipeline.index.disk_space import DiskSpace
from pipeline.index.folders import require_writable
from pipeline.index.job_files import SpoolFiles
from pipeline.index.spool import Draft, Spool
from pipeline.index.sql.claims import Claims
from pipeline.index.sql.summary import Summary
from pipeline.index.wakeup import WakeupPipe

_ROWS_OF_A_FORK = 6
_REFERENCES = """
SELECT 1 FROM records WHERE file = ?1 UNION ALL SELECT 1 FROM files WHERE key = ?1
UNION ALL SELECT 1 FROM tasks WHERE file = ?1 LIMIT 1
"""


class Scope(Enum):
    """How much of the summary a transaction keeps others from changing."""

    OWN = auto()
    """Only this writer's share of the counts."""
    SETTINGS = auto()
    """Also the clock's offset, and which workers and functions each stage has."""
    ALL = auto()
    """Also every other writer's share, so that the list of stages can change."""


class Effects:
    """What a transaction does besides running its statements."""

    summary_changed = True
    is_bulk = False
    """Whether it worked on parts or tasks, of which a large job brings many in a row."""
    attached: Sequence[str] = ()

    def __init__(self, written: Sequence[str]) -> None:
        self.written = written
        """The files of the large values which it writes."""
        self.wakeups: set[int] = set()
        """The stages whose workers may have something to claim."""
        self.messages: dict[int, bytes] = {}
        """What some of those wake-ups carry: see workers/direct_dispatch.py."""
        self.updated: list[str] = []
        """The ids of jobs that have ended, or have new events."""
        self.released: set[str] = set()
        """Files that some row no longer refers to."""


class Database(ABC):
    name: str
    """For messages. It holds no password."""
    is_concurrent: bool
    """Whether several transactions can write at the same time."""
    rows_a_step = 256
    """About how many rows a transaction changes beyond its own batch or submission. The rest is left as tasks."""
    claims: Claims
    raw_time: Callable[[], float]
    """The index's clock without its offset. Ask for the summary first."""
    most_streamed: int | None = None
    """The most bytes of chunks that one record may send, where the index is a file of limited size."""
    spool: Spool
    files: SpoolFiles
    disk_space: DiskSpace

    def __init__(self, config: Config, clock: Callable[[], float]) -> None:
        self.config = config
        self.clock = clock
        """This process's own. The index's is `now`."""
        self.own_paths = [f"{config.state}/{folder}" for folder in ("", "spool/", "owners/", "scratch/", "cache/")]
        """Those that must be writable if they exist. With the slash, a file in a folder's place is an error."""
        self.stages = list(config.stages.values())
        self.graph = Graph(config.stages)
        self.jobs_with_tasks: set[int] = set()
        """Those for which this handle has left tasks that may not be done yet."""

    @abstractmethod
    def rows(self, sql: str, values: Sequence[Any] = ()) -> Sequence[Any]:
        """In a transaction, statements may be held back until somebody looks at the rows of one, and fail there.

        So ask for all that is needed before using any of it: that makes one round trip. Rows outlast the commit.
        """

    @abstractmethod
    def each(self, sql: str, rows: Iterable[Sequence[Any]]) -> None: ...

    @abstractmethod
    def bound(self, numbers: Iterable[int]) -> object:
        """Row numbers as the argument of `carray`. There must be at least one."""

    @abstractmethod
    def events(self, job: int, token: str, after: int, enough: int) -> Generator[Any, None, None]:
        """In one statement: whether the job is open and its `stage_list`, beside each next event or beside NULLs.

        It may stop some time after the data come to `enough` bytes.
        """

    @abstractmethod
    def summary(self) -> Summary:
        """The same object until the transaction or the read ends. Its counters may be this writer's share only."""

    def counters(self) -> Counters:
        """Those of all writers together. Call it in a read."""
        return self.summary().counters

    def now(self) -> float:
        """The index's clock."""
        return self.summary().clock_offset + self.raw_time()

    @abstractmethod
    def reserve_ids(self, count: int, *, for_parts: bool) -> Sequence[Any]:
        """One row, which begins with the first of that many consecutive ids. They are above all earlier ones."""

    @abstractmethod
    def lock_jobs(self, numbers: Iterable[int]) -> None: ...

    @abstractmethod
    def lock_keys(self, keys: Iterable[str]) -> None: ...

    @abstractmethod
    def release(self, effects: Effects, select: str, values: Sequence[Any]) -> None:
        """Adds the files that a statement selects to those that are released."""

    @abstractmethod
    def begin_reading(self) -> None: ...

    @abstractmethod
    def end_reading(self) -> None: ...

    @abstractmethod
    def begin(self, scope: Scope) -> None: ...

    @abstractmethod
    def commit(self, effects: Effects) -> None:
        """Stores the summary if it has changed, commits, wakes others, and has unused files removed."""

    @abstractmethod
    def abandon(self, effects: Effects, error: BaseException) -> BaseException:
        """Rolls back, if there is anything to, and returns the error to raise."""

    @abstractmethod
    def explain(self, error: BaseException) -> BaseException:
        """The contract's error for one of the database's or the system's."""

    @abstractmethod
    def wakeup(self, stage: int) -> WakeupPipe: ...

    @abstractmethod
    def updates(self) -> WakeupPipe: ...

    @abstractmethod
    def wake(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def require_files(self) -> None:
        """Raises Unwritable unless our own files and folders can be used. It takes a dozen system calls."""
        with reporting_disk_errors():
            for path in self.own_paths:
                require_writable(path)

    def records_a_step(self, stage: int) -> int:
        """How many new records a transaction takes on from that stage. Where they may be forked, each has many rows."""
        readers = self.graph.readers[stage]
        may_fork = len(readers) > 1 or readers[0] in self.graph.joins
        return max(1, self.rows_a_step // (_ROWS_OF_A_FORK + len(readers))) if may_fork else self.rows_a_step

    def refers_to(self, file: str) -> bool:
        return bool(self.rows(_REFERENCES, (file,)))

    def draft(
        self, values: Sequence[Encoded], take_room: Callable[[int, float], None], *, has_parts: bool = False
    ) -> Draft:
        """Writes the large ones among the values, before the transaction begins."""
        sizes = lengths(values)
        take_room(sum(sizes), self.clock())
        return self.spool.draft(values, sizes, keeps_rows_small=has_parts and not self.is_concurrent)


class Reading:
    """Several reads that see one state of the index. It never waits for a writer."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def __enter__(self) -> Database:
        self._db.begin_reading()
        return self._db

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._db.end_reading()
        if error is not None:
            raise self._db.explain(error)
