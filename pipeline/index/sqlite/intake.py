"""The operations that change jobs on a caller's word."""

import os
import time
from collections.abc import Collection, Sequence

from pipeline.core.jobs import Admission, KeyReused, NewJob, QueueFull
from pipeline.core.states import Code, Failure, State
from pipeline.core.tally import SECONDS
from pipeline.index.contract import Conflict
from pipeline.index.sqlite import claims, handing, moves
from pipeline.index.sqlite.database import Database, Transaction
from pipeline.index.sqlite.ids import TOKEN_LENGTH, parts, public_id
from pipeline.index.sqlite.ledger import Ledger

_INSERT_JOB = """
INSERT INTO jobs
    (id, token, chain, total, open, state, brief, phase, due, opened, queue_timeout, created_at, key, fingerprint)
VALUES (?1, ?2, ?3, ?4, ?4, 0, ?5, 0, ?6 + ?7, ?6, ?7, ?8, ?9, ?10)
"""
_INSERT_RECORD = """
INSERT INTO records (id, job, stage, priority, deadline, since, size, file, value) VALUES (?, ?, 0, ?, ?, ?, ?, ?, ?)
"""
_END_EMPTY = "UPDATE jobs SET state = 1, phase = iif(brief, 1, 2), due = opened, finished_at = created_at WHERE id = ?"


class SqliteIntake:
    def __init__(self, db: Database) -> None:
        self._db = db

    def submit(self, jobs: Sequence[NewJob]) -> list[Admission]:
        db = self._db
        draft = db.draft([value for job in jobs for value in job.inputs], db.room.for_jobs)
        tokens = os.urandom(len(jobs) * TOKEN_LENGTH // 2).hex()
        admissions: list[Admission] = []
        job_rows, record_rows, empty = [], [], []
        keys: dict[str, tuple[str, bytes | None]] = {}
        with Transaction(db, draft) as tx:
            ledger, now, created_at = tx.ledger, tx.now, time.time()
            room = db.config.limits.queued - ledger.unfinished
            sizes, files, cells = draft.sizes, draft.files, draft.cells
            end = 0
            for position, job in enumerate(jobs):
                total, key, priority = len(job.inputs), job.key, job.priority
                start, end = end, end + total
                if key is not None and (known := keys.get(key) or _job_with_key(db, key)):
                    admissions.append(known[0] if known[1] == job.fingerprint else KeyReused())
                    continue
                if total and total > room:
                    admissions.append(QueueFull(_seconds_for(ledger, total - room)))
                    continue
                room -= total
                number, token = ledger.next_id, tokens[position * TOKEN_LENGTH : (position + 1) * TOKEN_LENGTH]
                ledger.next_id += total or 1
                id = public_id(token, number)
                admissions.append(id)
                job_rows.append(
                    (
                        number,
                        token,
                        ledger.chain,
                        total,
                        job.brief,
                        now,
                        job.queue_timeout,
                        created_at,
                        key,
                        job.fingerprint,
                    )
                )
                deadline = now + job.queue_timeout
                for at in range(start, end):
                    record_rows.append(
                        (number + at - start, number, priority, deadline, now, sizes[at], files[at], cells[at])
                    )
                ledger.count(0, priority, total, sum(sizes[start:end]))
                if key is not None:
                    keys[key] = (id, job.fingerprint)
                if not total:
                    empty.append((number,))
                    tx.ended.append(id)
            tx.ledger_changed = bool(job_rows)
            db.each(_INSERT_JOB, job_rows)
            if record_rows:
                db.each(_INSERT_RECORD, record_rows)
                tx.rings.add(0)
                if draft.file is None and handing.is_wanted(tx, 0, len(record_rows)):
                    handing.hand_over(tx, 0, [(*row[:2], 0, *row[2:6], b"", row[7]) for row in record_rows])
            if empty:
                db.each(_END_EMPTY, empty)
                ledger.tally.jobs[State.SUCCEEDED] += len(empty)
                ledger.tally.job_seconds.add(SECONDS, [0.0] * len(empty))
        return admissions

    def cancel(self, id: str) -> bool:
        with Transaction(self._db) as tx:
            if found := _find(tx, id):
                cancel_job(tx, found[0], found[1], "the job was cancelled")
        return bool(found)

    def retry(self, id: str) -> bool:
        with Transaction(self._db) as tx:
            if not (found := _find(tx, id)):
                return False
            number, total, open, chain, queue_timeout = found
            if open:
                raise Conflict("the job has not ended; wait for it, or cancel it first")
            if records := moves.records_of_job(tx.db, number, total, (State.TIMED_OUT, State.CANCELLED)):
                if chain != tx.ledger.chain:
                    raise Conflict("the list of stages has changed since the job was submitted; submit it again")
                moves.reopen(tx, number, records, queue_timeout)
        return True

    def delete(self, id: str) -> bool:
        with Transaction(self._db) as tx:
            if found := _find(tx, id):
                number, total = found[:2]
                cancel_job(tx, number, total, "the job was deleted")
                moves.forget(tx, [(number, number + max(total, 1))])
        return bool(found)

    def keep(self, ids: Collection[str]) -> None:
        with Transaction(self._db):
            self._db.each(
                "UPDATE jobs SET brief = 0, phase = iif(phase = 0, 0, 2) WHERE id = ? AND token = ?",
                map(parts, ids),
            )


def cancel_job(tx: Transaction, number: int, total: int, reason: str) -> None:
    records = moves.records_of_job(tx.db, number, total, (State.OPEN, State.OPEN))
    claims.withdraw(tx.ledger, {record.id for record in records})
    moves.fail(tx, records, Failure(Code.CANCELLED, reason))


def _find(tx: Transaction, id: str) -> tuple[int, int, int, int, float] | None:
    sql = "SELECT id, total, open, chain, queue_timeout FROM jobs WHERE id = ? AND token = ?"
    return next(iter(tx.db.rows(sql, parts(id))), None)


def _job_with_key(db: Database, key: str) -> tuple[str, bytes | None] | None:
    rows = db.rows("SELECT token, id, fingerprint FROM jobs WHERE key = ?", (key,))
    return (public_id(*rows[0][:2]), rows[0][2]) if rows else None


def _seconds_for(ledger: Ledger, records: int) -> float:
    """How long the slowest stage takes for that many records."""
    stages = zip(ledger.tally.stages, ledger.loads, strict=True)
    return records * max(tally.pace / max(1, load.workers) for tally, load in stages)
