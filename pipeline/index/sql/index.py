"""A handle, with every side of the contract."""

from abc import ABC, abstractmethod
from pathlib import Path

from pipeline.index.folders import RemovedPaths, make_folder
from pipeline.index.sql.database import Database
from pipeline.index.sql.jobs.control import SqlJobControl
from pipeline.index.sql.jobs.file_runs import SqlFileRuns
from pipeline.index.sql.jobs.queries import SqlQueries
from pipeline.index.sql.jobs.webhook_outbox import SqlWebhooks
from pipeline.index.sql.maintenance import SqlMaintenance
from pipeline.index.sql.workers.queue import SqlQueue
from pipeline.index.sql.workers.runners import RunnerNames


class SqlIndex(SqlQueue, SqlJobControl, SqlQueries, SqlWebhooks, SqlFileRuns, SqlMaintenance, ABC):
    def __init__(self, db: Database) -> None:
        self.files = db.files
        self._named = RunnerNames(db).named
        for part in (SqlQueue, SqlJobControl, SqlQueries, SqlWebhooks, SqlFileRuns, SqlMaintenance):
            part.__init__(self, db)
        self._spool_folder = Path(db.config.state, "spool")
        self._losses = RemovedPaths(
            self._spool_folder, *map(self._spool_folder.with_name, ("pipes", "owners", "write.lock"))
        )

    def repair(self, *, is_server: bool) -> list[str]:
        make_folder(self._spool_folder)
        return [
            f"{path} was removed or replaced, and is made again"
            + ("; inputs and results whose files lay in it are lost" if path == self._spool_folder else "")
            for path in self._losses.since_last_call()
        ]

    @abstractmethod
    def tidy(self) -> None: ...

    def disconnect(self) -> None:
        """Gives up connections to a database server, until the next call needs one."""

    def close(self) -> None:
        self._losses.close()
        self._db.close()
