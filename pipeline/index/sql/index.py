"""A handle, with every side of the contract."""

from abc import ABC, abstractmethod

from pipeline.index.sql.changes import SqlChanges
from pipeline.index.sql.database import Database
from pipeline.index.sql.queue import SqlQueue
from pipeline.index.sql.upkeep import SqlUpkeep
from pipeline.index.sql.views import SqlViews
from pipeline.index.sql.webhooks import SqlWebhooks


class SqlIndex(SqlQueue, SqlChanges, SqlViews, SqlWebhooks, SqlUpkeep, ABC):
    def __init__(self, db: Database) -> None:
        self.files = db.files
        for part in (SqlQueue, SqlChanges, SqlViews, SqlWebhooks, SqlUpkeep):
            part.__init__(self, db)

    @abstractmethod
    def tidy(self) -> None: ...

    def close(self) -> None:
        self._db.close()
