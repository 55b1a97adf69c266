"""The operations that change jobs on a caller's word."""

import tempfile
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

from pipeline.core.job_records import LoggedJobs
from pipeline.core.jobs import Admission, NewJob, QueueFull
from pipeline.core.states import Code, Failure, State
from pipeline.core.teams import Team
from pipeline.core.traces import Traced
from pipeline.index.contract import Conflict, QueueLimit
from pipeline.index.disk_errors import reporting_disk_errors
from pipeline.index.sql import task_runner, tasks
from pipeline.index.sql.database import Database
from pipeline.index.sql.job_progress import BRIEF, KEPT, OPEN
from pipeline.index.sql.jobs import deletion, report_outbox
from pipeline.index.sql.jobs.admission import SubmissionGroup
from pipeline.index.sql.jobs.ids import number_and_token
from pipeline.index.sql.jobs.quotas import Quotas
from pipeline.index.sql.task_kinds import Kind
from pipeline.index.sql.transaction import Transaction

_CHECK_EVERY = 0.25
_FIND = "SELECT id, total, phase, stage_list, queue_timeout, team FROM jobs WHERE id = ? AND token = ? /* FOR UPDATE */"
_UNSUCCESSFUL = f"""
SELECT count(*) FROM records WHERE id >= ? AND id < ? AND state BETWEEN {State.TIMED_OUT:d} AND {State.CANCELLED:d}
"""
_REOPEN = f"""
UPDATE jobs SET open = ?, state = 0, keep_briefly = 0, phase = {OPEN}, due = ?, opened_at = ?, finished_at = NULL
WHERE id = ?
"""
_KEEP = f"""
UPDATE jobs SET keep_briefly = 0, phase = CASE phase WHEN {BRIEF} THEN {KEPT} ELSE phase END
WHERE id = ? AND token = ?
"""
_STOPS = Kind.STOP_INPUTS, Kind.STOP_PARTS
_Found: TypeAlias = tuple[int, int, int, int, float, int]


class SqlJobControl:
    _named: Callable[[bytes], bytes]

    def __init__(self, db: Database) -> None:
        self._db = db
        self._check_at = float("-inf")

    def check_storage(self) -> None:
        db = self._db
        db.require_files()
        db.files.require_room(0, for_new_job=True)
        db.disk_space.for_jobs(0, db.clock())
        # Only a write shows a quota that is used up, a disk without inodes, or one that is failing.
        with reporting_disk_errors("the state folder"), tempfile.TemporaryFile(dir=db.config.state) as probe:
            probe.write(b"?")

    def submit(self, jobs: Sequence[NewJob]) -> list[Admission]:
        db = self._db
        if (now := db.clock()) >= self._check_at:
            db.require_files()
            self._check_at = now + _CHECK_EVERY
        draft = db.draft([value for job in jobs for value in job.inputs], db.disk_space.for_jobs)
        db.spool.sync(file.key for job in jobs if job.options for file in job.options.files)
        with Transaction(db, draft, loads=False) as tx:
            group = SubmissionGroup(tx, draft, jobs)
            admissions = list(map(group.admit, jobs))
            group.write()
        if tx.jobs_with_tasks:
            task_runner.finish(db, tx.jobs_with_tasks)
        return admissions

    def cancel(self, id: str) -> bool:
        with Transaction(self._db) as tx:
            if found := _find(tx, id):
                _stop(tx, found, "the job was cancelled")
        self._catch_up()
        return bool(found)

    def retry(self, id: str, teams: Collection[Team] = ()) -> bool:
        db, refusal = self._db, None
        with Transaction(db) as tx:
            if not (found := _find(tx, id)):
                return False
            number, total, phase, stage_list, queue_timeout, team = found
            if phase == OPEN:
                raise Conflict("the job has not ended; wait for it, or cancel it first")
            [(count,)] = db.rows(_UNSUCCESSFUL, (number, number + total))
            if count and not (refusal := _take_room(tx, count, stage_list, _team_among(teams, team))):
                db.rows(_REOPEN, (count, tx.now + queue_timeout, tx.now, number))
                # Old tasks must not stop the job again, and its webhook must not report the old ending.
                db.each("DELETE FROM tasks WHERE job = ? AND kind = ?", [(number, kind) for kind in _STOPS])
                db.rows("DELETE FROM webhooks WHERE job = ?", (number,))
                db.rows("UPDATE options SET webhook_outcome = '' WHERE job = ?", (number,))
                report_outbox.renew_trace(db, number)
                tasks.add(tx, number, Kind.REOPEN_INPUTS)
        if refusal:
            raise QueueLimit(db.config.limits.queued, refusal)
        self._catch_up()
        return True

    def delete(self, id: str) -> bool:
        with Transaction(self._db) as tx:
            if found := _find(tx, id):
                _stop(tx, found, "the job was deleted")
                deletion.delete_later(tx, found[0])
                tx.updated.append(id)
        self._catch_up()
        return bool(found)

    def dismiss(self, name: str) -> bool:
        with Transaction(self._db) as tx:
            return bool(tx.db.rows("UPDATE workers SET is_dismissed = 1 WHERE name = ? RETURNING 1", (name,)))

    def keep(self, ids: Collection[str]) -> None:
        with Transaction(self._db) as tx:
            tx.db.each(_KEEP, sorted(map(number_and_token, ids)))

    def take_reports(self, most: int) -> list[Traced | LoggedJobs]:
        if not report_outbox.has_any(self._db):
            return []
        with Transaction(self._db) as tx:
            tx.summary_changed = False
            reports = report_outbox.take(tx.db, most)
            for job in [job for own in reports if isinstance(own, LoggedJobs) for job in own.jobs]:
                job.timings[:] = map(self._named, job.timings)
        return reports

    def _catch_up(self) -> None:
        task_runner.catch_up(self._db)
        self._db.jobs_with_tasks.clear()  # The next caller must not pay for this job.


def _find(tx: Transaction, id: str) -> _Found | None:
    number, token = number_and_token(id)
    tx.db.lock_jobs([number])
    return next(iter(tx.db.rows(_FIND, (number, token))), None)


def _stop(tx: Transaction, job: _Found, reason: str) -> None:
    if job[2] == OPEN:
        tasks.add(tx, job[0], Kind.STOP_INPUTS, content=tasks.Ending(Failure(Code.CANCELLED, reason)))


def _team_among(teams: Collection[Team], number: int) -> Team | None:
    """A team that is gone from the settings has no quotas, but its jobs stay its own."""
    return next((team for team in teams if team.number == number), Team("", number) if number or teams else None)


def _take_room(tx: Transaction, inputs: int, stage_list: int, team: Team | None) -> QueueFull | None:
    db, limit = tx.db, tx.db.config.limits.queued
    if stage_list != tx.summary.stage_list:
        raise Conflict("the stages have changed since the job was submitted; submit it again")
    if inputs > limit:
        raise Conflict(f"{inputs} inputs are more than limits.queued, which is {limit}; split the job")
    if team and team.queued and inputs > team.queued:
        raise Conflict(f"{inputs} inputs are more than teams.{team.name}.queued, which is {team.queued}; split the job")
    db.require_files()
    db.disk_space.for_jobs(0, db.clock())
    return Quotas(tx, [team] if team else []).take(inputs, team)
