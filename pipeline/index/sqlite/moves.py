"""The transitions of `core.states` in SQL. Each keeps the records, their jobs and the ledger in step."""

import time
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import msgspec

from pipeline.core import trail
from pipeline.core.backlog import BATCH_BYTES
from pipeline.core.records import Record
from pipeline.core.states import Code, Failure, Loss, State, Suspicion, after_loss
from pipeline.core.tally import SECONDS
from pipeline.index.spool import Draft, SpooledValue
from pipeline.index.sqlite import handing
from pipeline.index.sqlite.database import Database, Transaction
from pipeline.index.sqlite.ids import bound, public_id

OPEN, BRIEF, KEPT = range(3)
"""A job's phases."""

RECORD = "r.id, r.job, r.stage, r.priority, r.deadline, r.since, r.size, r.trail, r.value, r.file"


def records_by_id(db: Database, ids: Collection[int]) -> list[Record]:
    if not ids:
        return []
    sql = f"SELECT {RECORD} FROM carray(?) c CROSS JOIN records r ON r.id = c.value"
    return as_records(db, db.rows(sql, (bound(ids),)))


def records_of_job(db: Database, job: int, total: int, states: tuple[State, State]) -> list[Record]:
    sql = f"SELECT {RECORD} FROM records r WHERE id >= ? AND id < ? AND state BETWEEN ? AND ?"
    return as_records(db, db.rows(sql, (job, job + total, *states)))


def as_records(db: Database, rows: Iterable[Sequence[Any]]) -> list[Record]:
    return [
        Record(id, job, stage, rank, due, since, size, past, SpooledValue(db.spool, file, value) if file else value)
        for id, job, stage, rank, due, since, size, past, value, file in rows
    ]


def succeed(tx: Transaction, records: Sequence[Record], trails: Sequence[bytes], outputs: Draft) -> None:
    """Moves records of one stage on to the next, or ends them after the last."""
    if not records:
        return
    ledger, now, stage = tx.ledger, tx.now, records[0].stage
    _leave(tx, records, State.SUCCEEDED)
    tx.released.update([record.value.file for record in records if not isinstance(record.value, bytes)])
    is_last = stage == len(ledger.loads) - 1
    change = "state = 1" if is_last else "stage = stage + 1, alone = 0, attempts = 0, deaths = 0"
    ids = [record.id for record in records]
    tx.db.each(
        f"UPDATE records SET {change}, since = ?, size = ?, trail = ?, file = ?, value = ? WHERE id = ?",
        zip([now] * len(ids), outputs.sizes, trails, outputs.files, outputs.cells, ids, strict=True),
    )
    if is_last:
        _settle_jobs(tx, records, State.SUCCEEDED)
    else:
        ledger.count(stage + 1, 0, len(ids), sum(outputs.sizes))
        tx.rings.add(stage + 1)
        if outputs.file is None and handing.is_wanted(tx, stage + 1, len(ids)):
            rows = [
                (record.id, record.job, stage + 1, record.priority, record.deadline, now, size, past, value)
                for record, size, past, value in zip(records, outputs.sizes, trails, outputs.cells, strict=True)
                if record.deadline > now
            ]
            if len(rows) == len(ids):
                handing.hand_over(tx, stage + 1, rows)


def fail(tx: Transaction, records: Sequence[Record], failure: Failure) -> None:
    """Ends records where they are. They keep their values, for a retry."""
    if not records:
        return
    state = failure.state
    stored = msgspec.msgpack.encode(Failure(failure.code, _storable(failure.message), _storable(failure.traceback)))
    for stage in {record.stage for record in records}:
        if stage and tx.ledger.loads[stage].bytes > BATCH_BYTES:
            tx.rings.add(stage - 1)  # It may have paused for these records.
        _leave(tx, [record for record in records if record.stage == stage], state)
    tx.db.each(
        "UPDATE records SET state = ?, failure = ?, trail = ? WHERE id = ?",
        [(state, stored, record.trail, record.id) for record in records],
    )
    _settle_jobs(tx, records, state)


def time_out(tx: Transaction, records: Sequence[Record]) -> None:
    fail(tx, records, Failure(Code.QUEUE_TIMEOUT, "the input was still waiting at the end of its queue_timeout"))


def blame(tx: Transaction, records: Sequence[Record], loss: Loss, *, ran_alone: bool) -> None:
    """Settles records whose worker was lost."""
    for record in records:
        attempts = tx.db.config.stages[tx.ledger.tally.stages[record.stage].name].attempts
        [before] = tx.db.rows("SELECT alone, attempts, deaths FROM records WHERE id = ?", (record.id,))
        after = after_loss(Suspicion(*before), loss, ran_alone=ran_alone, attempts=attempts)
        if isinstance(after, Failure):
            fail(tx, [record], after)
        else:
            sql = "UPDATE records SET alone = ?, attempts = ?, deaths = ? WHERE id = ?"
            tx.db.rows(sql, (after.alone, after.attempts, after.deaths, record.id))
            tx.rings.add(record.stage)


def reopen(tx: Transaction, job: int, records: Sequence[Record], queue_timeout: float) -> None:
    deadline = tx.now + queue_timeout
    tx.db.each(
        "UPDATE records SET state = 0, failure = NULL, alone = 0, attempts = 0, deaths = 0,"
        " since = ?, deadline = ?, trail = ? WHERE id = ?",
        [(tx.now, deadline, trail.before(record.trail, record.stage), record.id) for record in records],
    )
    tx.db.rows(
        "UPDATE jobs SET open = ?, state = 0, brief = 0, phase = 0, due = ?, opened = ?, finished_at = NULL"
        " WHERE id = ?",
        (len(records), deadline, tx.now, job),
    )
    for record in records:
        tx.ledger.count(record.stage, record.priority, 1, record.size)
        tx.rings.add(record.stage)


def forget(tx: Transaction, spans: Sequence[tuple[int, int]]) -> None:
    """Deletes jobs that have ended, and their records, by ranges of ids."""
    for span in spans:
        files = tx.db.rows("SELECT file FROM records WHERE id >= ? AND id < ? AND file IS NOT NULL", span)
        tx.released.update(file for (file,) in files)
    tx.db.each("DELETE FROM records WHERE id >= ? AND id < ?", spans)
    tx.db.each("DELETE FROM jobs WHERE id >= ? AND id < ?", spans)


def _storable(text: str) -> str:
    """An exception's text can hold lone surrogates, from a file name for instance."""
    return text.encode(errors="backslashreplace").decode()


def _leave(tx: Transaction, records: Sequence[Record], state: State) -> None:
    stage = records[0].stage
    tx.ledger.tally.stages[stage].records[state] += len(records)
    if stage:
        tx.ledger.count(stage, 0, -len(records), -sum([record.size for record in records]))
        return
    for priority in {record.priority for record in records}:
        sizes = [record.size for record in records if record.priority == priority]
        tx.ledger.count(stage, priority, -len(sizes), -sum(sizes))


def _settle_jobs(tx: Transaction, records: Sequence[Record], state: int) -> None:
    counts: dict[int, int] = {}
    for record in records:
        counts[record.job] = counts.get(record.job, 0) + 1
    now, finished_at, tally = tx.now, time.time(), tx.ledger.tally
    going, ended, seconds = [], [], []
    for job, token, open, worst, brief, opened in tx.db.rows(
        "SELECT j.id, token, open, state, brief, opened FROM carray(?) c CROSS JOIN jobs j ON j.id = c.value",
        (bound(counts),),
    ):
        worst = worst if worst > state else int(state)
        if open > counts[job]:
            going.append((open - counts[job], worst, job))
            continue
        ended.append((worst, BRIEF if brief and worst == 1 else KEPT, now, finished_at, job))
        seconds.append(now - opened)
        tally.jobs[worst] += 1
        tx.ended.append(public_id(token, job))
    if going:
        tx.db.each("UPDATE jobs SET open = ?, state = ? WHERE id = ?", going)
    if ended:
        tx.db.each("UPDATE jobs SET open = 0, state = ?, phase = ?, due = ?, finished_at = ? WHERE id = ?", ended)
        tally.job_seconds.add(SECONDS, seconds)
