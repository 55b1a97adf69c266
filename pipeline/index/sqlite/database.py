"""One connection to the index, and the transactions on it."""

import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

import apsw
import msgspec

from pipeline.core.config import Config
from pipeline.core.files import File
from pipeline.core.values import Encoded, length
from pipeline.index.contract import Busy, DiskFull, LeaseLost
from pipeline.index.doorbell import RING, Doorbell
from pipeline.index.files import SpoolFiles
from pipeline.index.room import Room
from pipeline.index.spool import Draft, Spool
from pipeline.index.sqlite import schema
from pipeline.index.sqlite.ledger import Ledger

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Database:
    def __init__(self, config: Config, *, blocking: bool, clock: Callable[[], float]) -> None:
        state = Path(config.state)
        self.config = config
        self.path = state / "index.db"
        self.clock = clock
        self.blocking = blocking
        self.connection = apsw.Connection(str(self.path), flags=apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_NOMUTEX)
        self.room = Room(state)
        self.spool = Spool(state / "spool", sync=config.durability == "power")
        self.files = SpoolFiles(state, self.spool, self.room, clock)
        self.stages = list(config.stages.values())
        self.gathers = [position for position, stage in enumerate(self.stages) if stage.gather]
        self.bells = [Doorbell(state / "bells" / str(stage)) for stage in range(len(config.stages))]
        self.endings = Doorbell(state / "bells" / "endings")
        self.patient = True
        self._decode_ledger = msgspec.msgpack.Decoder(Ledger).decode
        # SQLite's own lock makes its waiters sleep and try again; this one wakes them when it is free.
        self._lock = os.open(state / "write.lock", os.O_RDWR | os.O_CREAT, 0o600)
        self.connection.set_busy_handler(self._on_busy)
        self._cursor = self.connection.cursor()

    def configure(self) -> None:
        self.connection.pragma("synchronous", "FULL" if self.config.durability == "power" else "NORMAL")
        self.connection.pragma("fullfsync", self.config.durability == "power")
        self.connection.pragma("temp_store", "MEMORY")
        self.connection.pragma("wal_autocheckpoint", 0)  # The supervisor checkpoints, so that no job waits for it.
        self.connection.pragma("journal_size_limit", self.room.reserve)

    def _on_busy(self, tries: int) -> bool:
        if self.patient:
            time.sleep(min(0.02, 0.0002 * (tries + 1)))
        return self.patient

    def rows(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        """Runs a statement to its end, because an unfinished one would pin the WAL."""
        return self._cursor.execute(sql, values).fetchall()

    def each(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        self._cursor.executemany(sql, rows)

    def ledger(self, sql: str = "SELECT content FROM ledger") -> Ledger:
        rows = self.rows(sql)
        return self._decode_ledger(rows[0][0]) if rows else Ledger()

    def now(self, ledger: Ledger) -> float:
        return self.clock() + ledger.clock_offset

    def refers_to(self, file: str) -> bool:
        sql = "SELECT 1 FROM records WHERE file = ?1 UNION ALL SELECT 1 FROM files WHERE key = ?1 LIMIT 1"
        return bool(self.rows(sql, (file,)))

    def draft(self, values: Sequence[Encoded], take_room: Callable[[int, float], None]) -> Draft:
        """Writes the large ones among the values, before the write lock is taken."""
        sizes = list(map(length, values))
        take_room(sum(sizes), self.clock())
        try:
            return self.spool.draft(values, sizes)
        except OSError as error:
            raise self.explain(error) from None

    def lock(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX if self.blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Busy from None

    def unlock(self) -> None:
        fcntl.flock(self._lock, fcntl.LOCK_UN)

    def explain(self, error: BaseException) -> BaseException:
        """The contract's error for one of SQLite's or the system's."""
        if isinstance(error, apsw.BusyError):
            return Busy()
        if isinstance(error, apsw.CorruptError | apsw.NotADBError | msgspec.DecodeError):
            return schema.damaged(self.path, error)
        if isinstance(error, apsw.IOError):
            code = self.connection.system_errno
        else:
            code = error.errno or 0 if isinstance(error, OSError) else 0
        if isinstance(error, apsw.FullError) or code in _NO_ROOM:
            return DiskFull("the state folder's disk is full")
        return error

    def close(self) -> None:
        self.connection.close()
        os.close(self._lock)
        for bell in [*self.bells, self.endings]:
            bell.close()


class Reading:
    """Several reads that see one state of the index. It never waits for a writer."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def __enter__(self) -> Database:
        self._db.rows("BEGIN")
        return self._db

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._db.connection.in_transaction:
            self._db.rows("ROLLBACK")
        if error is not None:
            raise self._db.explain(error)


class Transaction:
    """One write. It collects what must follow its commit: doorbells to ring, and files to remove."""

    ledger: Ledger
    now: float

    def __init__(self, db: Database, draft: Draft | None = None) -> None:
        self.db = db
        self._draft = draft
        self.ledger_changed = True
        self.rings: set[int] = set()
        self.messages: dict[int, bytes] = {}
        """What some of those rings say."""
        self.ended: list[str] = []
        """The ids of jobs that have ended, or have new events."""
        self.released: set[str] = set()
        """Files that some record no longer refers to."""
        self._attached: list[str] = []

    def __enter__(self) -> "Transaction":
        db = self.db
        try:
            db.lock()
            db.patient = db.blocking
            self.ledger = db.ledger("BEGIN IMMEDIATE; SELECT content FROM ledger")
            if self._draft is not None and self._draft.file is not None:
                db.spool.publish([self._draft.file])
                self.released.add(self._draft.file)
        except BaseException as error:
            raise self._abandon(error) from None
        finally:
            db.patient = True
        self.now = db.now(self.ledger)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        db = self.db
        if error is not None:
            raise self._abandon(error)
        try:
            litter = [file for file in self.released if not db.refers_to(file)] if self.released else None
            if self.ledger_changed:
                self.ledger.clock = self.now
                db.rows("REPLACE INTO ledger VALUES (0, ?); COMMIT", (msgspec.msgpack.encode(self.ledger),))
            else:
                db.rows("COMMIT")
        except BaseException as failure:
            raise self._abandon(failure) from None
        db.unlock()
        for stage in self.rings:
            db.bells[stage].ring(self.messages.get(stage, RING))
        if self.ended:
            db.endings.announce(self.ended)
        if litter:
            db.spool.remove(litter)

    def attach(self, job: int, files: Sequence[File]) -> None:
        """Makes drafts the job's files. Its caller may fetch them later, so it is no longer brief."""
        keys = [file.key for file in files]
        self._attached += keys
        self.db.spool.publish(keys)
        self.db.each("INSERT INTO files VALUES (?, ?, ?)", [(file.key, job, file.name) for file in files])
        self.db.rows("UPDATE jobs SET brief = 0 WHERE id = ?", (job,))

    def _abandon(self, error: BaseException) -> BaseException:
        db = self.db
        explained = db.explain(error)
        try:
            if db.connection.in_transaction:
                db.rows("ROLLBACK")
            if isinstance(explained, DiskFull):  # The same call may be made again.
                db.spool.retract(self._attached)
        finally:
            db.unlock()
        if self._draft is not None and self._draft.file is not None:
            db.spool.discard([self._draft.file])
            # After any other error the commit may have happened, and the search for litter decides. These cannot
            # wait for that search: each new try would leave one more copy on a disk that is full already.
            if isinstance(explained, DiskFull | LeaseLost):
                db.spool.remove([self._draft.file])
        return explained
