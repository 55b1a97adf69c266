"""Opening the index."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import apsw

from pipeline.core.config import Config
from pipeline.index.sqlite import schema
from pipeline.index.sqlite.database import Database
from pipeline.index.sqlite.intake import SqliteIntake
from pipeline.index.sqlite.queue import SqliteQueue
from pipeline.index.sqlite.upkeep import SqliteUpkeep
from pipeline.index.sqlite.views import SqliteViews


class SqliteIndex(SqliteQueue, SqliteIntake, SqliteViews, SqliteUpkeep):
    """A handle on an index that `prepare` has made ready. Unless `blocking`, a write raises Busy rather than wait."""

    def __init__(self, config: Config, *, blocking: bool = True, clock: Callable[[], float] = time.monotonic) -> None:
        db = Database(config, blocking=blocking, clock=clock)
        db.configure()
        for part in (SqliteQueue, SqliteIntake, SqliteViews, SqliteUpkeep):
            part.__init__(self, db)

    def close(self) -> None:
        self._db.close()


def prepare(config: Config) -> None:
    """Creates the index, or checks and migrates it. Call it before this process has any handle open."""
    schema.require_safe_sqlite()
    state = Path(config.state)
    path, wal = state / "index.db", state / "index.db-wal"
    for folder in (state, state / "spool", state / "bells"):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    if not _has_content(path):
        if _has_content(wal) or any((state / "spool").iterdir()):
            raise schema.damaged(path, "it is missing or empty, but files that belong to it are there")
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
    db = Database(config, blocking=True, clock=time.monotonic)
    try:
        db.connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)  # A file that is refused stays as it is.
        db.lock()
        schema.migrate(db.connection, path)
        schema.check(db.connection, path)
    except apsw.Error as error:
        raise db.explain(error) from None
    finally:
        db.close()


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0
