"""The transitions of `core.states` in SQL. Each keeps the records, their jobs and the ledger in step."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

import msgspec

from pipeline.core import trail
from pipeline.core.backlog import BATCH_BYTES
from pipeline.core.records import Record
from pipeline.core.states import Code, Failure, Loss, Mark, State, Suspicion, after_loss
from pipeline.core.tally import SECONDS
from pipeline.core.text import encodable
from pipeline.core.values import Stored
from pipeline.index.spool import Draft, SpooledValue
from pipeline.index.sql import claims, handing, splits, webhooks
from pipeline.index.sql.database import Database, Transaction
from pipeline.index.sql.ids import public_id

OPEN, BRIEF, KEPT, OWING = range(4)
"""A job's phases."""

_RECORD = "r.id, r.job, r.stage, r.priority, r.deadline, r.since, r.size, r.trail, r.file, r.value, r.marks, r.parent"
_BY_ID = "carray(?) c CROSS JOIN records r ON r.id = c.value"
_JOBS = "SELECT id, token, open, state, brief, opened, has_options FROM carray(?) c CROSS JOIN jobs ON id = c.value"
_WITH_OUTPUT = "since = ?, size = ?, trail = ?, file = ?, value = ? WHERE id = ?"
_END = f"UPDATE records SET state = 1, {_WITH_OUTPUT}"
_GO_ON = (
    f"UPDATE records SET stage = stage + 1, marks = marks & {Mark.LASTING:d}, alone = 0, attempts = 0, deaths = 0,"
    f" {_WITH_OUTPUT}"
)
_SIBLING_FAILED = Failure(Code.CANCELLED, "another part of the input failed")
_OF_A_JOB = {"jobs": "id", "splits": "root", "options": "job", "events": "job", "files": "job", "webhooks": "job"}
_UNSUCCESSFUL = State.TIMED_OUT, State.CANCELLED


def records_by_id(db: Database, ids: Collection[int]) -> list[Record]:
    return _records(db, f"SELECT {_RECORD} FROM {_BY_ID}", (db.bound(ids),)) if ids else []


def open_records(db: Database, inputs: tuple[int, int]) -> list[Record]:
    """Those of a range of inputs, and of their parts."""
    return _records_in(db, [inputs, *splits.spans(db, inputs)], (State.OPEN, State.OPEN))


def unsuccessful(db: Database, inputs: tuple[int, int]) -> list[Record]:
    return _records_in(db, [inputs], _UNSUCCESSFUL)


def stored(db: Database, file: str | None, value: bytes) -> Stored:
    return SpooledValue(db.spool, file, value) if file else value


def _records_in(db: Database, spans: Iterable[tuple[int, int]], states: tuple[State, State]) -> list[Record]:
    sql = f"SELECT {_RECORD} FROM records r WHERE id >= ? AND id < ? AND state BETWEEN ? AND ? ORDER BY id"
    return [record for span in spans for record in _records(db, sql, (*span, *states))]


def _records(db: Database, sql: str, values: Sequence[object]) -> list[Record]:
    return [
        Record(id, job, stage, rank, due, since, size, past, stored(db, file, cell) if file else cell, marks, parent)
        for id, job, stage, rank, due, since, size, past, file, cell, marks, parent in db.rows(sql, values)
    ]


def move_out(tx: Transaction, records: Sequence[Record]) -> None:
    """Notes that records have left their stage with an output, and no longer need their values."""
    _leave(tx, records, State.SUCCEEDED)
    tx.released.update([record.value.file for record in records if type(record.value) is SpooledValue])


def succeed(
    tx: Transaction, records: Sequence[Record], trails: Sequence[bytes], outputs: Draft, *, is_done: bool = False
) -> None:
    """Moves records of one stage on to the next, or ends inputs that are done or have passed the last."""
    ledger, now, stage = tx.ledger, tx.now, records[0].stage
    move_out(tx, records)
    ends = is_done or stage == len(ledger.loads) - 1
    ids = [record.id for record in records]
    rows = zip([now] * len(ids), outputs.sizes, trails, outputs.files, outputs.cells, ids, strict=True)
    tx.db.each(_END if ends else _GO_ON, rows)
    if ends:
        settle_jobs(tx, Counter([record.job for record in records]), State.SUCCEEDED)
        return
    ledger.count(stage + 1, 0, len(ids), sum(outputs.sizes))
    tx.rings.add(stage + 1)
    if outputs.file is None and handing.is_wanted(tx, stage + 1, len(ids)):
        plain = [
            (record.id, record.job, stage + 1, record.priority, record.deadline, now, size, past, value)
            for record, size, past, value in zip(records, outputs.sizes, trails, outputs.cells, strict=True)
            if record.deadline > now and not (record.marks or record.parent)
        ]
        if len(plain) == len(ids):
            handing.hand_over(tx, stage + 1, plain)


def fail(tx: Transaction, records: Sequence[Record], failure: Failure) -> None:
    """Ends records where they are, and with a part its input. They keep their values, for a retry."""
    db = tx.db
    ended = [record for record in records if not record.parent]
    parts = [record for record in records if record.parent]
    if parts:  # One may have been cancelled for a sibling, earlier in this transaction.
        open = db.rows(f"SELECT id FROM {_BY_ID} WHERE state = 0", (db.bound(part.id for part in parts),))
        ids = {id for (id,) in open}
        parts = [part for part in parts if part.id in ids]
    _stop(tx, ended + parts, failure)
    one_of_each_split = {part.parent: part for part in parts}
    for root, part in {splits.read(db, parent).root: part for parent, part in one_of_each_split.items()}.items():
        if siblings := open_records(db, (root, root + 1)):
            claims.withdraw(tx.ledger, {sibling.id for sibling in siblings})
            _stop(tx, siblings, _SIBLING_FAILED)
        sql = "UPDATE records SET state = ?, failure = ?, stage = ?, trail = ? WHERE id = ?"
        db.rows(sql, (failure.state, _storable(failure), part.stage, part.trail, root))
        ended.append(part)
    if ended:
        settle_jobs(tx, Counter(record.job for record in ended), failure.state)


def time_out(tx: Transaction, records: Sequence[Record]) -> None:
    fail(tx, records, Failure(Code.QUEUE_TIMEOUT, "the input was still waiting at the end of its queue_timeout"))


def blame(tx: Transaction, records: Sequence[Record], loss: Loss, *, ran_alone: bool) -> None:
    """Settles records whose worker was lost."""
    for record in records:
        attempts = tx.db.stages[record.stage].attempts
        [(state, *before)] = tx.db.rows("SELECT state, alone, attempts, deaths FROM records WHERE id = ?", (record.id,))
        if state != State.OPEN:
            continue  # A sibling has just failed.
        after = after_loss(Suspicion(*before), loss, ran_alone=ran_alone, attempts=attempts)
        if isinstance(after, Failure):
            fail(tx, [record], after)
        else:
            sql = "UPDATE records SET alone = ?, attempts = ?, deaths = ? WHERE id = ?"
            tx.db.rows(sql, (after.alone, after.attempts, after.deaths, record.id))
            tx.rings.add(record.stage)


def reopen(tx: Transaction, job: int, inputs: Sequence[Record], queue_timeout: float) -> None:
    db, deadline = tx.db, tx.now + queue_timeout
    records = [record for record in inputs if not record.marks & Mark.SPLIT]
    for id in (record.id for record in inputs if record.marks & Mark.SPLIT):
        spans = splits.spans(db, (id, id + 1))
        records += _records_in(db, spans, _UNSUCCESSFUL)
        db.rows("UPDATE records SET state = ?, failure = NULL, deadline = ? WHERE id = ?", (State.SPLIT, deadline, id))
        db.each("UPDATE records SET deadline = ? WHERE id >= ? AND id < ?", [(deadline, *span) for span in spans])
    db.each(
        "UPDATE records SET state = 0, failure = NULL, alone = 0, attempts = 0, deaths = 0,"
        " since = ?, deadline = ?, trail = ? WHERE id = ?",
        [(tx.now, deadline, trail.before(record.trail, record.stage), record.id) for record in records],
    )
    db.rows(
        "UPDATE jobs SET open = ?, state = 0, brief = 0, phase = 0, due = ?, opened = ?, finished_at = NULL"
        " WHERE id = ?",
        (len(inputs), deadline, tx.now, job),
    )
    db.rows("DELETE FROM webhooks WHERE job = ?", (job,))  # The ending that it would tell of is no more.
    tx.ledger.inputs += len(inputs)
    for record in records:
        tx.ledger.count(record.stage, record.priority, 1, record.size)
        tx.rings.add(record.stage)


def forget(tx: Transaction, spans: Sequence[tuple[int, int]]) -> None:
    """Deletes jobs that have ended, and all that is theirs, by ranges of ids."""
    db = tx.db
    for span in spans:
        delete_records(tx, [span, *splits.spans(db, span)])
        tx.released.update(key for (key,) in db.rows("SELECT key FROM files WHERE job >= ? AND job < ?", span))
    for table, column in _OF_A_JOB.items():
        db.each(f"DELETE FROM {table} WHERE {column} >= ? AND {column} < ?", spans)


def delete_records(tx: Transaction, spans: Sequence[tuple[int, int]]) -> None:
    for span in spans:
        # With IS NOT NULL, PostgreSQL might go through the whole of records_file.
        files = tx.db.rows("SELECT file FROM records WHERE id >= ? AND id < ? AND coalesce(file, '') <> ''", span)
        tx.released.update(file for (file,) in files)
    tx.db.each("DELETE FROM records WHERE id >= ? AND id < ?", spans)


def _stop(tx: Transaction, records: Sequence[Record], failure: Failure) -> None:
    for stage in {record.stage for record in records}:
        if stage and tx.ledger.loads[stage].bytes > BATCH_BYTES:
            tx.rings.add(stage - 1)  # It may have paused for these records.
        _leave(tx, [record for record in records if record.stage == stage], failure.state)
    state, cause = failure.state, _storable(failure)
    tx.db.each(
        "UPDATE records SET state = ?, failure = ?, trail = ? WHERE id = ?",
        [(state, cause, record.trail, record.id) for record in records],
    )


def _storable(failure: Failure) -> bytes:
    return msgspec.msgpack.encode(Failure(failure.code, encodable(failure.message), encodable(failure.traceback)))


def _leave(tx: Transaction, records: Sequence[Record], state: State) -> None:
    stage = records[0].stage
    tx.ledger.tally.stages[stage].records[state] += len(records)
    if stage:
        tx.ledger.count(stage, 0, -len(records), -sum([record.size for record in records]))
        return
    for priority in {record.priority for record in records}:
        sizes = [record.size for record in records if record.priority == priority]
        tx.ledger.count(stage, priority, -len(sizes), -sum(sizes))


def settle_jobs(tx: Transaction, counts: Mapping[int, int], state: int) -> None:
    """Notes how many inputs of each job have just ended in that state."""
    tx.ledger.inputs -= sum(counts.values())
    now, finished_at, tally = tx.now, time.time(), tx.ledger.tally
    going, ended, seconds = [], [], []
    for job, token, open, worst, brief, opened, has_options in tx.db.rows(_JOBS, (tx.db.bound(counts),)):
        worst = worst if worst > state else int(state)
        if open > counts[job]:
            going.append((open - counts[job], worst, job))
            continue
        phase = BRIEF if brief and worst == 1 else KEPT
        if has_options and (url := tx.db.rows("SELECT webhook FROM options WHERE job = ?", (job,))[0][0]):
            webhooks.owe(tx, url, job)
            phase = OWING
        ended.append((worst, phase, now, finished_at, job))
        seconds.append(now - opened)
        tally.jobs[worst] += 1
        tx.ended.append(public_id(token, job))
    if going:
        tx.db.each("UPDATE jobs SET open = ?, state = ? WHERE id = ?", going)
    if ended:
        tx.db.each("UPDATE jobs SET open = 0, state = ?, phase = ?, due = ?, finished_at = ? WHERE id = ?", ended)
        tally.job_seconds.add(SECONDS, seconds)
