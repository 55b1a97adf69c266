"""One connection to the file, with the write lock and the doorbells beside it."""

import contextlib
import errno
import fcntl
import os
import time
from array import array
from collections.abc import Callable, Generator, Iterable, Sequence
from pathlib import Path
from typing import Any

import apsw
import msgspec

from pipeline.core.config import Config
from pipeline.index.contract import Busy, DiskFull, LeaseLost
from pipeline.index.doorbell import RING, Doorbell
from pipeline.index.files import SpoolFiles
from pipeline.index.room import Room
from pipeline.index.spool import Spool
from pipeline.index.sql.database import Database, Transaction
from pipeline.index.sql.ledger import Ledger
from pipeline.index.sqlite import schema

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_EVENTS = """
SELECT j.open, j.chain, e.id, e.input, e.path, e.stage, e.data
FROM jobs j LEFT JOIN events e INDEXED BY events_job ON e.job = j.id AND e.id > ?3
WHERE j.id = ?1 AND j.token = ?2 ORDER BY e.id
"""


class SqliteDatabase(Database):
    hands_over = True

    def __init__(self, config: Config, *, blocking: bool, clock: Callable[[], float]) -> None:
        state = Path(config.state)
        super().__init__(config, clock)
        self.name = str(state)
        self.path = state / "index.db"
        self.blocking = blocking
        self.connection = apsw.Connection(str(self.path), flags=apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_NOMUTEX)
        self.room = Room(state)
        self.spool = Spool(state / "spool", sync=config.durability == "power")
        self.files = SpoolFiles(state, self.spool, self.room, clock)
        self._bells = [Doorbell(state / "bells" / str(stage)) for stage in range(len(config.stages))]
        self._endings = Doorbell(state / "bells" / "endings")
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

    def bound(self, numbers: Iterable[int]) -> object:
        return apsw.carray(array("q", numbers), flags=apsw.SQLITE_CARRAY_INT64)

    def events(self, job: int, token: str, after: int, enough: int) -> Generator[Any, None, None]:
        with contextlib.closing(self.connection.execute(_EVENTS, (job, token, after))) as rows:
            yield from rows

    def ledger(self, sql: str = "SELECT content FROM ledger") -> Ledger:
        rows = self.rows(sql)
        return self._decode_ledger(rows[0][0]) if rows else Ledger()

    def now(self, ledger: Ledger) -> float:
        return self.clock() + ledger.clock_offset

    def begin_reading(self) -> None:
        self._cursor.execute("BEGIN")

    def end_reading(self) -> None:
        if self.connection.in_transaction:
            self._cursor.execute("ROLLBACK")

    def begin(self) -> Ledger:
        self.lock()
        self.patient = self.blocking
        try:
            return self.ledger("BEGIN IMMEDIATE; SELECT content FROM ledger")
        finally:
            self.patient = True

    def commit(self, tx: Transaction, litter: Sequence[str]) -> None:
        if tx.ledger_changed:
            self.rows("REPLACE INTO ledger VALUES (0, ?); COMMIT", (msgspec.msgpack.encode(tx.ledger),))
        else:
            self.rows("COMMIT")
        self.unlock()
        for stage in tx.rings:
            self._bells[stage].ring(tx.messages.get(stage, RING))
        if tx.ended:
            self._endings.announce(tx.ended)
        if litter:
            with contextlib.suppress(OSError):  # The commit stands, and the search for litter tries again.
                self.spool.remove(litter)

    def abandon(self, tx: Transaction, error: BaseException) -> BaseException:
        explained = self.explain(error)
        try:
            if self.connection.in_transaction:
                self.rows("ROLLBACK")
            if isinstance(explained, DiskFull):  # The same call may be made again.
                self.spool.retract(tx.attached)
        finally:
            self.unlock()
        if tx.file is not None:
            self.spool.discard([tx.file])
            # After any other error the commit may have happened, and the search for litter decides. These cannot
            # wait for that search: each new try would leave one more copy on a disk that is full already.
            if isinstance(explained, DiskFull | LeaseLost):
                self.spool.remove([tx.file])
        return explained

    def bell(self, stage: int) -> Doorbell:
        return self._bells[stage]

    def endings_bell(self) -> Doorbell:
        return self._endings

    def wake(self) -> None:
        for bell in self._bells:
            bell.ring()

    def lock(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX if self.blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Busy from None

    def unlock(self) -> None:
        fcntl.flock(self._lock, fcntl.LOCK_UN)

    def explain(self, error: BaseException) -> BaseException:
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
        for bell in [*self._bells, self._endings]:
            bell.close()
