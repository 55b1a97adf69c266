"""What keeps the database small and quick. Any number of supervisors may do it at once."""

import contextlib
import threading
import time

import psycopg

from pipeline.index.contract import Unavailable
from pipeline.index.postgres.database import PostgresDatabase

UNUSED_SECONDS = 600
_LONGEST_TURN = 0.3
_DEAD_ROWS = 20_000
_REST_FOR_EACH_SECOND = 10

_DISCARD_OLD = """
UPDATE unused_files SET is_discarded = true WHERE NOT is_discarded AND touched < now() - make_interval(secs => ?)
"""
_DISCARD_RELEASED = """
WITH released AS (
    DELETE FROM released_files
    WHERE id = ANY (ARRAY(SELECT id FROM released_files ORDER BY id LIMIT 1000 FOR UPDATE SKIP LOCKED)) RETURNING key
)
INSERT INTO unused_files SELECT DISTINCT key, now(), true FROM released r
WHERE NOT EXISTS (SELECT FROM records WHERE file = r.key OFFSET 0)
    AND NOT EXISTS (SELECT FROM files WHERE key = r.key OFFSET 0)
    AND NOT EXISTS (SELECT FROM tasks WHERE file = r.key OFFSET 0)
ORDER BY key ON CONFLICT DO NOTHING
"""
_DISCARDED = """
SELECT key, EXISTS (SELECT FROM files f WHERE f.key = l.key OFFSET 0)
FROM unused_files l WHERE is_discarded LIMIT 16 FOR UPDATE SKIP LOCKED
"""
_REMOVE = (
    "DELETE FROM file_pieces WHERE key = ?1 AND number > (SELECT max(number) - 32 FROM file_pieces WHERE key = ?1)"
)
_FORGET = "DELETE FROM unused_files WHERE key = ?1 AND (?2 OR NOT EXISTS (SELECT FROM file_pieces WHERE key = ?1))"
_BLOATED = """
SELECT (pg_identify_object('pg_class'::regclass, name::regclass, 0)).identity FROM unnest(
    ARRAY['records', 'jobs', 'events', 'claims', 'shares', 'tasks', 'splits', 'released_files', 'unused_files',
        'run_lines', 'reports']
) name
WHERE pg_stat_get_dead_tuples(name::regclass) > ?
"""


def discard_abandoned(db: PostgresDatabase) -> None:
    db.rows(_DISCARD_OLD, (UNUSED_SECONDS,))


def remove_discarded(db: PostgresDatabase) -> None:
    """A file that was sent again after its commit is listed and in use at once, and keeps its pieces."""
    until = time.monotonic() + _LONGEST_TURN
    while True:
        db.statements.begin()
        try:
            db.rows(_DISCARD_RELEASED)
            for key, is_in_use in (discarded := db.rows(_DISCARDED)):
                if not is_in_use:
                    db.rows(_REMOVE, (key,))
                db.rows(_FORGET, (key, is_in_use))
            db.statements.commit()
        finally:
            db.statements.roll_back()
        if not discarded or time.monotonic() > until:
            return


class Vacuum:
    """Every claim steps over the dead rows at the head of its queue, and autovacuum comes once a minute at best."""

    def __init__(self, db: PostgresDatabase) -> None:
        self._db = db
        self._due = 0.0

    def consider(self) -> None:
        if time.monotonic() >= self._due and (tables := self._db.rows(_BLOATED, (_DEAD_ROWS,))):
            self._due = float("inf")
            names = ", ".join(name for (name,) in tables)
            threading.Thread(target=self._run, args=(names,), name="vacuum", daemon=True).start()

    def _run(self, names: str) -> None:
        """The names include the schema, because behind a pooler only a transaction has our search path."""
        began = time.monotonic()
        with contextlib.suppress(Unavailable, psycopg.Error), contextlib.closing(self._db.address.connect()) as own:
            own.execute(f"VACUUM (SKIP_LOCKED, INDEX_CLEANUP ON, TRUNCATE false) {names}")
        self._due = time.monotonic() + 1 + _REST_FOR_EACH_SECOND * (time.monotonic() - began)
