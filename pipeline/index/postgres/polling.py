"""What stands in for LISTEN behind a pooler."""

import math
from collections import deque
from typing import Any

from pipeline.index.postgres.claims import OPEN_CLAIMS
from pipeline.index.postgres.connections import Pool
from pipeline.index.sql.job_progress import BRIEF, KEPT, OWING
from pipeline.index.sql.jobs.ids import public_id

_POLLS_OF_OVERLAP = 8
_ENDED = "SELECT token, id, due FROM jobs WHERE phase = ? AND due >= ? ORDER BY due DESC LIMIT 1000"
_STREAMING = f"""
SELECT (SELECT token FROM jobs WHERE id = job), job, last FROM (
    SELECT job, (SELECT max(id) FROM events e WHERE e.job = running.job) AS last FROM (
        SELECT DISTINCT job FROM {OPEN_CLAIMS},
            LATERAL (SELECT job FROM records WHERE id = ANY (c.records) OFFSET 0) r
    ) running OFFSET 0
) latest WHERE last IS NOT NULL
"""


def claim_interval(idle_seconds: float) -> float:
    """A worker that has just had work is likely to get more."""
    return min(max(idle_seconds / 10, 0.01), 0.1)


class UpdatePoller:
    """Finds the jobs that have just ended, and the running ones that have new events, however many callers wait.

    Commits do not become visible in the order of their times, so each poll looks some way back. A job that it misses
    all the same is found by the look that callers take once a second.
    """

    INTERVAL = 0.025

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._latest = deque([-math.inf], _POLLS_OF_OVERLAP)
        self._seen: set[Any] = set()

    def updated_jobs(self) -> list[str]:
        statements = [(_ENDED, (phase, self._latest[0])) for phase in (BRIEF, KEPT, OWING)]
        *phases, streaming = self._pool.ask_each([*statements, (_STREAMING, ())])
        ended = [row for rows in phases for row in rows]
        self._latest.append(max([self._latest[-1], *[due for _, _, due in ended]]))
        before, self._seen = self._seen, {*ended, *streaming}
        return [public_id(token, number) for token, number, _ in self._seen - before]
