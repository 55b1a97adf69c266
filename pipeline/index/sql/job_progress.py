"""What a transaction does to the rows of open jobs: inputs that ended, new events, and the end of a job.

It is all written as the transaction ends. So on PostgreSQL these rows are locked last and briefly, and the workers of
one large job do not take turns.
"""

import os
import time
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import urlsplit

from pipeline.core.counters import SECONDS
from pipeline.core.jobs import ENDINGS
from pipeline.core.states import State
from pipeline.core.traces import JobEnd, decode_trace
from pipeline.index.sql.database import Database, Effects
from pipeline.index.sql.jobs import report_outbox
from pipeline.index.sql.jobs.ids import public_id
from pipeline.index.sql.summary import add_count
from pipeline.index.sql.task_kinds import Kind

OPEN, BRIEF, KEPT, OWING, DELETING = range(5)
"""A job's phases, which say when it may be deleted: see `jobs.phase` in docs/storage.md."""

_FAULTS = State.FAILED.value, State.TIMED_OUT.value
_READ = """
SELECT id, token, open, state, opened_at, team,
    CASE has_options WHEN 1 THEN (SELECT webhook FROM options WHERE job = id) END,
    CASE has_options WHEN 1 THEN (SELECT trace FROM options WHERE job = id) END,
    CASE has_options WHEN 1 THEN (SELECT is_of_file FROM options WHERE job = id) END
FROM carray(?) c CROSS JOIN jobs ON id = c.value
"""
_LOCK = "SELECT (SELECT 1 FROM jobs WHERE id = c.value /* FOR UPDATE */) FROM carray(?) c"
_GO_ON = "UPDATE jobs SET open = open - ?1, state = CASE WHEN state > ?2 THEN state ELSE ?2 END WHERE id = ?3"
_END = f"""
UPDATE jobs SET open = 0, state = ?1, phase = CASE WHEN ?2 = {BRIEF} AND keep_briefly = 0 THEN {KEPT} ELSE ?2 END,
    due = ?3, finished_at = ?4
WHERE id = ?5
"""
_END_LATER = f"""
INSERT INTO tasks (job, kind) SELECT c.value, {Kind.END_JOB:d} FROM carray(?) c
WHERE (SELECT open FROM jobs WHERE id = c.value) = 0 RETURNING job
"""


class JobProgress:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._ended_inputs: dict[int, tuple[int, int]] = {}
        """For each job, how many, and the greatest state among them."""
        self._ended_count = 0
        self._events: list[tuple[Any, ...]] = []
        self._kept: set[int] = set()
        self._read_ahead: Sequence[Any] = ()

    def read_ahead(self, jobs: Iterable[int]) -> None:
        self._read_ahead = self._db.rows(_READ, (self._db.bound(sorted(jobs)),))

    def settle(self, jobs: Sequence[int], state: int) -> None:
        """Notes that inputs have ended in that state. `jobs` has the job of each."""
        self._ended_count += len(jobs)
        ended, first = self._ended_inputs, (1, int(state))
        for job in jobs:
            ended[job] = first if (before := ended.get(job)) is None else (before[0] + 1, max(before[1], first[1]))

    def end(self, job: int) -> None:
        """For one that has no open input."""
        self._ended_inputs.setdefault(job, (0, State.SUCCEEDED.value))

    def add_event(self, job: int, input: int, path: bytes, stage: int, data: bytes | None) -> None:
        self._events.append((job, input, path, stage, data))

    def keep(self, job: int) -> None:
        """Makes a brief job an ordinary one."""
        self._kept.add(job)

    def write(self, effects: Effects, now: float) -> Sequence[Any]:
        """Returns rows, to be looked at after the commit, of the jobs whose end is left as a task."""
        if not (self._ended_inputs or self._events or self._kept):
            return ()
        db = self._db
        going_on, ending = self._decide(effects, now)
        if db.is_concurrent and (going_on or self._events or self._kept):
            jobs = {*self._ended_inputs, *self._kept, *(event[0] for event in self._events)}
            db.rows(_LOCK, (db.bound(sorted(jobs)),))
        if self._kept:
            db.each("UPDATE jobs SET keep_briefly = 0 WHERE id = ?", [(job,) for job in self._kept])
        if self._events:  # Their ids are drawn under the job's lock, so within a job they become visible in order.
            db.each("INSERT INTO events (job, input, path, stage, data) VALUES (?, ?, ?, ?, ?)", self._events)
        if ending:
            db.each(_END, ending)
        if going_on:
            db.each(_GO_ON, going_on)
            if db.is_concurrent:  # Another writer may have ended the other inputs since the jobs were read.
                return db.rows(_END_LATER, (db.bound(row[2] for row in going_on),))
        return ()

    def _decide(self, effects: Effects, now: float) -> tuple[list[tuple[Any, ...]], list[tuple[Any, ...]]]:
        """A job whose open inputs were all this transaction's can end, whatever others do and however old the read."""
        db, inputs = self._db, self._ended_inputs
        rows: Sequence[Any] = self._read_ahead and [row for row in self._read_ahead if row[0] in inputs]
        if len(rows) < len(inputs):
            rows = db.rows(_READ, (db.bound(sorted(inputs)),))
        summary, finished_at = db.summary(), time.time()
        # Not before their teams' counts, or a claim in this transaction would take them from the plain keys' inputs.
        summary.inputs -= self._ended_count
        counters = summary.counters
        going_on: list[tuple[Any, ...]] = []
        ending: list[tuple[Any, ...]] = []
        seconds, logged, log_from = [], {}, db.config.job_log
        for job, token, open, worst, opened, team, webhook, trace, is_of_file in rows:
            count, state = inputs[job]
            if team:
                add_count(summary.by_team, team, -count)
            if open > count:
                going_on.append((count, state, job))
                continue
            worst = worst if worst > state else state
            phase = OWING if is_of_file and token else BRIEF if worst == 1 else KEPT
            if token:  # A job that is being deleted has none.
                effects.updated.append(public_id(token, job))
                if webhook:
                    owe_webhook(db, now, webhook, job)
                    phase = OWING
                if log_from is not None and (now - opened >= log_from or worst in _FAULTS):
                    logged[job] = effects.updated[-1], ENDINGS[worst], team, now - opened
                    phase = KEPT if phase == BRIEF and log_from else phase  # Somebody may want to look at it.
            if trace:
                id = token and public_id(token, job)
                report_outbox.add(db, JobEnd(decode_trace(trace), id, ENDINGS[worst], team, finished_at))
            ending.append((worst, phase, now, finished_at, job))
            seconds.append(now - opened)
            counters.jobs[worst] += 1
            if team:
                counters.of_team(team).jobs[worst] += 1
        if logged:
            report_outbox.add_to_log(db, logged)
        counters.job_seconds.add(SECONDS, seconds)
        return going_on, ending


def owe_webhook(db: Database, now: float, url: str, job: int | None, body: bytes | None = None) -> None:
    row = f"msg_{os.urandom(16).hex()}", url, urlsplit(url).netloc.rpartition("@")[2], now, job, body
    db.rows("INSERT INTO webhooks (id, url, receiver, due, job, body) VALUES (?, ?, ?, ?, ?, ?)", row)
