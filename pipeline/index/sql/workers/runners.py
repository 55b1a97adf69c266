"""Gives each worker a number, by which records' timings name it and its version without growing."""

from functools import lru_cache, partial

from pipeline.core import stage_timings
from pipeline.core.code_versions import UNKNOWN_VERSION
from pipeline.core.records import Worker
from pipeline.index.sql.database import Database

_KEPT = 100_000
_ADD = """
INSERT INTO runners (worker, version) VALUES (?, ?) ON CONFLICT (worker) DO UPDATE SET version = excluded.version
RETURNING id
"""
_FORGET = "DELETE FROM runners WHERE id < ? AND worker NOT IN (SELECT name FROM workers)"


def number_for(db: Database, worker: Worker) -> int:
    """For a transaction that registers it."""
    [(number,)] = db.rows(_ADD, (worker.name, stage_timings.as_word(worker.version)))
    db.rows(_FORGET, (number - _KEPT,))
    return int(number)


class RunnerNames:
    """One handle's way to read them."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._names_of = lru_cache(maxsize=1024)(self._read)
        lines = lru_cache(maxsize=256)(partial(stage_timings.named_lines, self._names_of))
        self.named = partial(stage_timings.named, lines)
        """Turns stored timings into those that say their versions and workers."""

    def _read(self, number: int) -> tuple[str, str]:
        for version, worker in self._db.rows("SELECT version, worker FROM runners WHERE id = ?", (number,)):
            return version, stage_timings.as_word(worker)
        return UNKNOWN_VERSION, "?"
