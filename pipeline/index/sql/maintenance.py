"""The supervisor's operations. Each is a short transaction, and says if it has more to do."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.core.jobs import BRIEF_SECONDS
from pipeline.core.states import LEASE_SECONDS, Cause, Code, Failure, Loss
from pipeline.index.sql import stage_lists, task_runner, tasks
from pipeline.index.sql.database import Database, Reading, Scope
from pipeline.index.sql.job_progress import BRIEF, KEPT, OPEN
from pipeline.index.sql.jobs import deletion
from pipeline.index.sql.records import stopping, transitions
from pipeline.index.sql.task_kinds import Kind
from pipeline.index.sql.transaction import Transaction
from pipeline.index.sql.workers import rate_limits, registration, version_barrier

_EXPIRED_AT_ONCE = 64
_OUT_OF_TOUCH = 5.0
_LEFT_TO_WORKERS = 0.5
"""A claim ends the delays that are over, unless the workers are busy or there are very many."""
_BELOW_EXAMPLES = -(2**31)
_CANCELLED = Failure(Code.CANCELLED, "the operator cancelled all unfinished jobs")
_RENEW_LEASE = "INSERT INTO supervisors VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET seen = excluded.seen"
_SILENT = "SELECT name FROM supervisors WHERE seen <= ?"
FIRST_DUE = "SELECT due FROM jobs WHERE phase = ? AND due >= ? AND due <= ? ORDER BY due LIMIT 1"
_TO_DELETE = "SELECT id, total FROM jobs WHERE phase = ? AND due >= ? AND due <= ? LIMIT ? /* FOR UPDATE SKIP LOCKED */"
_OVERDUE = f"""
SELECT id, total, open FROM jobs
WHERE phase = {OPEN} AND due >= ? AND due <= ? AND (SELECT min(job) FROM tasks WHERE job = jobs.id) IS NULL
ORDER BY due LIMIT ?
"""
_STILL_OVERDUE = f"SELECT id, total FROM carray(?) c CROSS JOIN jobs ON id = c.value WHERE phase = {OPEN} AND due <= ?"


class SqlMaintenance:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._search_at = 0.0
        """When `tidy` should next look for what dead processes have left."""
        self._supervisor = ""
        self._renewed_at = self._in_touch_since = float("-inf")
        self._last_advanced = 0

    def start(self, supervisor: str = "", *, cancel_unfinished: bool = False) -> int:
        db, self._supervisor = self._db, supervisor
        if cancel_unfinished:
            self._cancel_all()
        with Transaction(db, scope=Scope.ALL) as tx:
            others, is_alone = self._resume_clock(tx)
            stage_lists.adopt(tx, is_alone=is_alone)
            _retire_supervisors(tx, [*others, supervisor] if is_alone else [supervisor], Loss(Cause.SERVER_DIED))
            db.rows(_RENEW_LEASE, (supervisor, tx.now))
            rate_limits.start(tx, is_alone=is_alone)
            if is_alone:
                for load in tx.summary.loads:
                    load.functions, load.barred = None, ()  # The code may have changed.
                db.rows("DELETE FROM examples")
                db.rows("DELETE FROM schemas")
                deletion.delete_jobs(tx, [(_BELOW_EXAMPLES, 0)])
                tx.wakeups.clear()
        task_runner.catch_up(db)
        db.files.remove_abandoned()
        return tx.summary.inputs

    def attend(self) -> None:
        db = self._db
        with Transaction(db) as tx:
            stage_lists.require_own(tx)
            db.rows(_RENEW_LEASE, (self._supervisor, tx.now))
            # Whatever kept this supervisor from the index may have kept the others too.
            if tx.now - self._renewed_at > _OUT_OF_TOUCH:
                self._in_touch_since = tx.now
            self._renewed_at = tx.now
            if tx.now - self._in_touch_since < LEASE_SECONDS or not db.rows(_SILENT, (tx.now - LEASE_SECONDS,)):
                return
        with Transaction(db, scope=Scope.SETTINGS) as tx:
            _retire_supervisors(
                tx, [name for (name,) in db.rows(_SILENT, (tx.now - LEASE_SECONDS,))], Loss(Cause.SERVER_DIED)
            )
        task_runner.catch_up(db)

    def leave(self) -> None:
        with Transaction(self._db, scope=Scope.SETTINGS) as tx:
            _retire_supervisors(tx, [self._supervisor], Loss(Cause.STOPPED))

    def retire(self, name: str, stage: int, loss: Loss, *, replaced: bool) -> None:
        with Transaction(self._db, scope=Scope.SETTINGS) as tx:
            behind = [worker.name for worker in registration.read(tx.db) if worker.name.startswith(f"{name}.")]
            registration.retire(tx, [name, *behind], loss)
            if replaced:
                restarts = tx.summary.counters.stages[stage].restarts
                cause = Cause.CRASHED if loss.cause is Cause.SERVER_DIED else loss.cause  # Its companion died.
                restarts[cause.value] = restarts.get(cause.value, 0) + 1
        self._search_at = 0.0
        task_runner.catch_up(self._db)

    def advance(self) -> bool:
        db, jobs = self._db, list[int]()
        with Reading(db):
            job = self._last_advanced
            while len(jobs) < task_runner.JOBS_A_STEP and (job := _job_with_tasks(db, job)) not in (0, *jobs):
                jobs.append(job)
        if jobs:
            self._last_advanced = jobs[0]  # Each job in turn has the whole of a step.
            task_runner.step(db, jobs)
        db.jobs_with_tasks.clear()
        return bool(jobs)

    def expire(self) -> bool:
        db = self._db
        with Reading(db):
            now, due, held = db.now(), list[Any](), list[int]()
            delaying = [stage for stage, load in enumerate(db.summary().loads) if load.delayed]
            late = [stage for stage in delaying if transitions.until_next_retry(db, stage, now) <= -_LEFT_TO_WORKERS]
            for (first,) in self._first_due(OPEN, now):
                held = sorted(db.claims.held())
                due += db.rows(_OVERDUE, (first, now, _EXPIRED_AT_ONCE + len(held)))
        return any([*map(self._end_delays, late), self._time_out(due, held, now)])

    def _first_due(self, phase: int, until: float) -> Sequence[Any]:
        """The row of FIRST_DUE, if any job of that phase is due by then."""
        return self._db.rows(FIRST_DUE, (phase, -math.inf, until))

    def _end_delays(self, stage: int) -> bool:
        with Transaction(self._db) as tx:
            return transitions.end_delays(tx, stage, tx.db.rows_a_step)

    def _time_out(self, due: Sequence[Any], held: Sequence[int], now: float) -> bool:
        db = self._db
        waiting = [id for id, total, open in due if open > bisect_left(held, id + total) - bisect_left(held, id)]
        if not (jobs := waiting[:_EXPIRED_AT_ONCE]):
            return False
        with Transaction(db) as tx:
            db.lock_jobs(jobs)
            spans, left = [], db.rows_a_step
            for number, total in db.rows(_STILL_OVERDUE, (db.bound(jobs), now)):
                if total <= left:
                    spans.append((number, number + total))
                    left -= total
                else:
                    tasks.add(tx, number, Kind.STOP_INPUTS, content=tasks.Ending(transitions.TIMED_OUT))
            stopping.stop_spans(tx, spans, transitions.TIMED_OUT)
        task_runner.catch_up(db, steps=1)
        return len(waiting) >= _EXPIRED_AT_ONCE or bool(db.jobs_with_tasks)

    def sweep(self) -> bool:
        keep = self._db.config.keep_results
        # Neither may stop the other from ever having its turn.
        return any([self._sweep(BRIEF, min(keep, BRIEF_SECONDS)), self._sweep(KEPT, keep)])

    def hold_inputs(self) -> int:
        return version_barrier.hold(self._db, self._supervisor)

    def release_inputs(self, changed: Mapping[str, tuple[str, str]]) -> list[str]:
        return version_barrier.release(self._db, self._supervisor, changed)

    def allow_versions(self, versions: Mapping[str, str]) -> None:
        version_barrier.allow(self._db, versions)

    def wake(self) -> None:
        self._db.wake()

    def _resume_clock(self, tx: Transaction) -> tuple[list[str], bool]:
        """Returns the supervisors that the index knows, and whether none but this one is running."""
        seen = dict(tx.db.rows("SELECT name, seen FROM supervisors"))
        is_alone = not any(name != self._supervisor and 0 <= tx.now - at < LEASE_SECONDS for name, at in seen.items())
        if is_alone or not 0 <= tx.now - tx.summary.clock < _OUT_OF_TOUCH:
            tx.summary.clock_offset += tx.summary.clock - tx.now
            tx.now = tx.summary.clock
        return list(seen), is_alone

    def _cancel_all(self) -> None:
        with Transaction(self._db, scope=Scope.ALL) as tx:
            if not self._resume_clock(tx)[1]:
                stage_lists.require_own(tx)
            for (number,) in tx.db.rows(f"SELECT id FROM jobs WHERE phase = {OPEN}"):
                tasks.add(tx, number, Kind.STOP_INPUTS, content=tasks.Ending(_CANCELLED))
            served = stage_lists.served_graph(tx)
        own, self._db.graph = self._db.graph, served  # Their tasks may still add parts and branches.
        try:
            while self.advance():
                pass
        finally:
            self._db.graph = own

    def _sweep(self, phase: int, age: float) -> bool:
        db = self._db
        with Reading(db):
            if not (first := self._first_due(phase, until := db.now() - age)):
                return False
        with Transaction(db) as tx:
            jobs, count = [], 0
            for number, total in sorted(db.rows(_TO_DELETE, (phase, first[0][0], until, db.rows_a_step))):
                jobs.append((number, total))
                if (count := count + max(total, 1)) >= db.rows_a_step:
                    break
            deletion.delete_ended(tx, jobs)
        task_runner.catch_up(db, steps=1)
        return count >= db.rows_a_step or bool(db.jobs_with_tasks)


def _job_with_tasks(db: Database, after: int) -> int:
    """The next, or after the last the first; 0 if there is none."""
    sql = "SELECT coalesce((SELECT min(job) FROM tasks WHERE job > ?), (SELECT min(job) FROM tasks), 0)"
    return int(db.rows(sql, (after,))[0][0])


def _retire_supervisors(tx: Transaction, supervisors: Sequence[str], loss: Loss) -> None:
    registration.retire(
        tx, [worker.name for worker in registration.read(tx.db) if worker.supervisor in supervisors], loss
    )
    for stage, load in enumerate(tx.summary.loads):
        if load.held_by in supervisors:
            load.held_by = None
            tx.wakeups.add(stage)
    tx.db.each("DELETE FROM supervisors WHERE name = ?", [(supervisor,) for supervisor in supervisors])
