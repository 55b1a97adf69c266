"""Opening the index."""

import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psycopg

from pipeline.core.config import Config
from pipeline.core.errors import SetupError
from pipeline.index.contract import Unavailable
from pipeline.index.postgres import cleanup, schema, summary_shares
from pipeline.index.postgres.address import CONFIGURE, Address
from pipeline.index.postgres.database import PostgresDatabase
from pipeline.index.postgres.dead_rows import DueJobs
from pipeline.index.sql.index import SqlIndex
from pipeline.index.sql.job_progress import BRIEF, KEPT, OPEN

_SEARCH_EVERY = 10.0
_SETTLING = 5.0
_POLLING = (
    "{} is behind a connection pooler, where LISTEN cannot be relied on. Workers and waiting callers poll instead, "
    "which can add 0.1 s at each stage that was idle. For less delay, set `index` to the database's own address."
)


class PostgresIndex(SqlIndex):
    """A handle on an index that `prepare` has made ready."""

    _db: PostgresDatabase

    def __init__(self, config: Config, *, clock: Callable[[], float] | None = None) -> None:
        super().__init__(PostgresDatabase(config, clock=clock))
        self._vacuum = cleanup.Vacuum(self._db)
        self._due_jobs = {phase: DueJobs(self._db.statements, phase, self._db.clock) for phase in (OPEN, BRIEF, KEPT)}
        self._has_told_of_polling = False

    def start(self, supervisor: str = "", *, cancel_unfinished: bool = False) -> int:
        self._db.pass_on_wakeups()
        return super().start(supervisor, cancel_unfinished=cancel_unfinished)

    def check_storage(self) -> None:
        super().check_storage()
        self._db.rows("DELETE FROM notices WHERE false")  # A database that has become read-only refuses even this.

    def repair(self, *, is_server: bool) -> list[str]:
        self._db.pass_on_wakeups()
        news = super().repair(is_server=is_server)
        if self._db.address.has_met_pooler and not self._has_told_of_polling:
            self._has_told_of_polling = True
            news.append(_POLLING.format(self._db.name))
        return news

    def sweep(self) -> bool:
        """After an outage, callers who waited through it first get to read the results that are kept briefly."""
        self._db.rows("SELECT 1")
        return time.monotonic() - self._db.pool.reconnected_at > _SETTLING and super().sweep()

    def disconnect(self) -> None:
        self._db.pool.close_idle()

    def tidy(self) -> None:
        db = self._db
        if db.clock() >= self._search_at:
            self._search_at = db.clock() + _SEARCH_EVERY
            db.files.remove_abandoned()
            db.files.trim()
            cleanup.discard_abandoned(db)
            summary_shares.fold_silent(db.statements)
        cleanup.remove_discarded(db)
        self._vacuum.consider()

    def _first_due(self, phase: int, until: float) -> Sequence[Any]:
        return self._due_jobs[phase].first(until)


def prepare(config: Config) -> None:
    """Creates the index, or checks and migrates it."""
    address, state = Address(config.index), Path(config.state)
    try:
        for folder in (state, state / "spool"):
            folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot use {state} ({error.strerror}); set `state` to another folder.") from None
    try:
        with contextlib.closing(address.connect()) as connection:
            connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
            with connection.transaction():
                psycopg.RawCursor(connection).execute(CONFIGURE, connection.settings)
                schema.migrate(connection, address.name)
    except psycopg.errors.DuplicateTable as error:
        raise SetupError(
            f"{address.name} holds another program's tables ({error.diag.message_primary}). Give the index a schema "
            "of its own, with ?options=-csearch_path%3DNAME at the end of `index`. Nothing was changed."
        ) from None
    except Unavailable as error:
        raise SetupError(f"{error}. Check `index`, and that the database is running.") from None
    except psycopg.Error as error:
        if error.sqlstate is None or error.sqlstate.startswith(("08", "57")):
            raise SetupError(f"{address.unavailable(error)}. Check that the database is running.") from None
        raise SetupError(
            f"cannot set up the index in {address.name}: {error.diag.message_primary}. "
            "Its user must be able to create tables there, and to write to them."
        ) from None
