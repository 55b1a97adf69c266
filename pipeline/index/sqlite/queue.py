"""The workers' operations."""

import os
from collections.abc import Collection, Sequence

import msgspec

from pipeline.core import trail
from pipeline.core.backlog import BATCH_BYTES, Backlog, Chooser
from pipeline.core.records import Batch, Idle, Record, Report, Worker
from pipeline.core.states import Failure, Loss
from pipeline.core.values import Encoded
from pipeline.index.spool import Draft
from pipeline.index.sqlite import claims, handing, moves
from pipeline.index.sqlite.database import Database, Transaction
from pipeline.index.sqlite.ledger import Standing

_CANDIDATES = """
SELECT id, size, priority, alone FROM records INDEXED BY records_queue
WHERE state = 0 AND stage = ? ORDER BY priority DESC, id LIMIT ?
"""


class SqliteQueue:
    def __init__(self, db: Database) -> None:
        self._db = db
        # A worker may come back through another handle, whose claims must not have the numbers of this one's.
        self._last_claim = int.from_bytes(os.urandom(7))
        self._offered: dict[str, int] = {}
        self._heard: dict[str, int] = {}
        self._counted_until: dict[str, float] = {}

    def register(self, worker: Worker) -> None:
        with Transaction(self._db) as tx:
            self._db.rows("INSERT INTO workers VALUES (?, ?)", (worker.name, msgspec.msgpack.encode(worker)))
            tx.ledger.leases[worker.name] = {}
            recount_workers(tx)

    def heartbeat(self, worker: Worker) -> None:
        with Transaction(self._db) as tx:
            claims.of(tx.ledger, worker.name)
            self._db.rows(
                "UPDATE workers SET account = ? WHERE name = ?", (msgspec.msgpack.encode(worker), worker.name)
            )
            recount_workers(tx)
            self._count_up_time(tx, worker)

    def claim(self, worker: Worker, chooser: Chooser) -> Batch | Idle:
        with Transaction(self._db) as tx:
            tx.ledger_changed = False
            claims.of(tx.ledger, worker.name)
            return self._claim(tx, worker, chooser)

    def finish(self, worker: Worker, batch: Batch, report: Report, then: Chooser | None = None) -> Batch | Idle:
        db = self._db
        outputs = [outcome for outcome in report.outcomes if isinstance(outcome, bytes | list)]
        draft = db.draft(outputs, db.room.for_outputs)
        if then is not None:
            db.bells[worker.stage].answer()  # The claim below sees whatever it rang for.
        with Transaction(db, draft) as tx:
            held = claims.close(tx.ledger, worker.name, batch.number)
            self._count_up_time(tx, worker)
            if held is not None:
                _apply(tx, batch, report, draft, held)
            return self._claim(tx, worker, then) if then is not None else Idle()

    def wait(self, worker: Worker, seconds: float) -> Batch | None:
        batch = handing.batch_in(self._db.bells[worker.stage].wait(seconds), self._offered.get(worker.name, 0))
        if batch is not None:
            self._heard[worker.name] = self._offered.pop(worker.name)
        return batch

    def example(self, stage: int) -> Sequence[Encoded] | None:
        rows = self._db.rows("SELECT content FROM examples WHERE stage = ?", (stage,))
        return msgspec.msgpack.decode(rows[0][0], type=list[bytes | list[bytes]]) if rows else None  # type: ignore[return-value]

    def leave_example(self, stage: int, values: Sequence[Encoded]) -> None:
        with Transaction(self._db):
            self._db.rows("INSERT OR IGNORE INTO examples VALUES (?, ?)", (stage, msgspec.msgpack.encode(values)))

    def _count_up_time(self, tx: Transaction, worker: Worker) -> None:
        if worker.state == "ready":
            seconds = tx.now - self._counted_until.get(worker.name, tx.now)
            tx.ledger.tally.stages[worker.stage].add_up_time(max(0.0, seconds), tx.ledger.loads[worker.stage].workers)
            self._counted_until[worker.name] = tx.now

    def _claim(self, tx: Transaction, worker: Worker, chooser: Chooser) -> Batch | Idle:
        stage = worker.stage
        load = tx.ledger.loads[stage]
        self._withdraw_offer(tx, worker)
        if not load.records:
            self._leave_offer(tx, worker, chooser)
            return Idle()
        if _is_swamped(tx, stage + 1):
            return Idle()
        held = claims.held(tx.ledger, stage)
        records = _pick(tx, stage, held, chooser)
        if isinstance(records, Idle):
            return records
        tx.ledger_changed, now = True, tx.now
        if overdue := [record for record in records if record.deadline <= now]:
            moves.time_out(tx, overdue)
            records = [record for record in records if record.deadline > tx.now]
            if not records:
                return Idle(0.0)
        self._last_claim += 1
        claims.add(tx.ledger, worker.name, self._last_claim, stage, [record.id for record in records])
        if load.workers > 1 and load.records > len(held) + len(records):
            tx.rings.add(stage)
        if stage and load.bytes > BATCH_BYTES:
            tx.rings.add(stage - 1)
        return Batch(self._last_claim, tx.now, records)

    def _leave_offer(self, tx: Transaction, worker: Worker, chooser: Chooser) -> None:
        load = tx.ledger.loads[worker.stage]
        if load.workers == 1 and (offer := chooser.offer) is not None:
            self._offered[worker.name] = self._last_claim = self._last_claim + 1
            load.standing, tx.ledger_changed = Standing(worker.name, self._last_claim, offer), True

    def _withdraw_offer(self, tx: Transaction, worker: Worker) -> None:
        """A batch that it brought, and that the worker has not heard of, goes back to be claimed in the usual way."""
        load = tx.ledger.loads[worker.stage]
        if load.standing is not None and load.standing.worker == worker.name:
            load.standing, tx.ledger_changed = None, True
        for number, claim in list(claims.of(tx.ledger, worker.name).items()):
            if claim.is_handed and number != self._heard.get(worker.name):
                claims.close(tx.ledger, worker.name, number)
                tx.ledger_changed = True
        self._offered.pop(worker.name, None)


def recount_workers(tx: Transaction) -> None:
    workers = read_workers(tx.db)
    for stage, load in enumerate(tx.ledger.loads):
        load.workers = sum(worker.stage == stage and worker.state == "ready" for worker in workers)


def read_workers(db: Database) -> list[Worker]:
    return [msgspec.msgpack.decode(account, type=Worker) for (account,) in db.rows("SELECT account FROM workers")]


def _pick(tx: Transaction, stage: int, held: set[int], chooser: Chooser) -> list[Record] | Idle:
    db, ledger = tx.db, tx.ledger
    rows = db.rows(_CANDIDATES, (stage, chooser.window + len(held)))
    if held:
        rows = [row for row in rows if row[0] not in held][: chooser.window]
    if not rows:
        return Idle()
    if rows[0][3]:
        return moves.records_by_id(db, [rows[0][0]])
    ids, sizes, priorities, _ = zip(*[row for row in rows if not row[3]], strict=True)
    [(since,)] = db.rows("SELECT since FROM records WHERE id = ?", (ids[0],))
    paces = [tally.pace for tally in ledger.tally.stages]
    workers = [load.workers for load in ledger.loads]
    backlog = Backlog(sizes, priorities.count(priorities[0]), tx.now - since, ledger.unfinished, paces, workers)
    choice = chooser.choose(backlog, db.clock())
    return moves.records_by_id(db, [ids[position] for position in choice.take]) or Idle(choice.wait)


def _is_swamped(tx: Transaction, stage: int) -> bool:
    """Whether a stage could claim a full batch and too many bytes, so that the one before it should pause."""
    loads = tx.ledger.loads
    if stage == len(loads) or loads[stage].bytes <= BATCH_BYTES:
        return False
    held = moves.records_by_id(tx.db, claims.held(tx.ledger, stage))
    full = tx.db.config.stages[tx.ledger.tally.stages[stage].name].batch_size or 1
    claimable_bytes = loads[stage].bytes - sum(record.size for record in held)
    return claimable_bytes > BATCH_BYTES and loads[stage].records - len(held) >= full


def _apply(tx: Transaction, batch: Batch, report: Report, draft: Draft, held: Collection[int]) -> None:
    records, seconds, load_seconds = batch.records, report.seconds, report.load_seconds
    stage, count, claimed_at = records[0].stage, len(records), batch.claimed_at
    waits = [claimed_at - record.since for record in records]
    tx.ledger.tally.stages[stage].add_batch(waits, seconds)
    trails = trail.extend([record.trail for record in records], waits, seconds, load_seconds)
    if len(held) == len(draft.cells) == count:
        moves.succeed(tx, records, trails, draft)
        return
    answered, held = [], set(held)
    ran_alone = sum(isinstance(outcome, Loss) for outcome in report.outcomes) == 1
    for position, (record, outcome) in enumerate(zip(records, report.outcomes, strict=True)):
        if isinstance(outcome, bytes | list):
            answered.append(position)
        elif record.id not in held:
            continue
        elif isinstance(outcome, Failure):
            moves.fail(tx, [msgspec.structs.replace(record, trail=trails[position])], outcome)
        elif isinstance(outcome, Loss):
            moves.blame(tx, [record], outcome, ran_alone=ran_alone)
        else:
            tx.rings.add(stage)
    kept = {output: position for output, position in enumerate(answered) if records[position].id in held}
    moves.succeed(tx, [records[at] for at in kept.values()], [trails[at] for at in kept.values()], draft.only(kept))
