"""The workers' operations."""

import os
from collections.abc import Collection, Sequence

import msgspec

from pipeline.core.backlog import BATCH_BYTES, Chooser
from pipeline.core.files import File
from pipeline.core.records import Batch, Chunk, Example, Idle, Report, Worker, leaves
from pipeline.index.spool import Draft
from pipeline.index.sqlite import claims, finishing, handing, moves, picking
from pipeline.index.sqlite.database import Database, Transaction
from pipeline.index.sqlite.ledger import Standing
from pipeline.index.sqlite.streams import Senders


class SqliteQueue:
    def __init__(self, db: Database) -> None:
        self._db = db
        # A worker may come back through another handle, whose claims must not have the numbers of this one's.
        self._last_claim = int.from_bytes(os.urandom(7))
        self._offered: dict[str, int] = {}
        self._heard: dict[str, int] = {}
        self._senders: Senders | None = None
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
        draft = self._draft(report)
        if then is not None:
            db.bells[worker.stage].answer()  # The claim below sees whatever it rang for.
        self._senders = None
        with Transaction(db, draft) as tx:
            held = claims.close(tx.ledger, worker.name, batch.number)
            self._count_up_time(tx, worker)
            if held is not None:
                waits = finishing.apply(tx, batch, report, draft, held)
                tx.ledger.tally.stages[worker.stage].add_batch(waits, report.seconds)
            return self._claim(tx, worker, then) if then is not None else Idle(committed=tuple(held or ()))

    def emit(self, worker: Worker, batch: Batch, chunks: Sequence[Chunk], report: Report) -> Collection[int]:
        db, senders = self._db, self._senders
        if senders is None or senders.batch is not batch:
            senders = Senders(batch)
        db.room.for_outputs(sum(len(chunk.data or b"") for chunk in chunks), db.clock())
        self._senders = None  # What it learns in a transaction that fails is not true.
        with Transaction(db, draft := self._draft(report)) as tx:
            held = claims.holding(tx.ledger, worker.name, batch.number)
            senders.add(tx, chunks, held)
            ending = {r.id for r, outcome in zip(batch.records, report.outcomes, strict=True) if outcome is not None}
            ending &= held
            finishing.attach(tx, batch, report, held - ending)
            tx.ledger_changed = bool(ending)
            if ending:
                claims.withdraw(tx.ledger, ending)
                finishing.apply(tx, batch, report, draft, ending)
                held = claims.holding(tx.ledger, worker.name, batch.number) | ending
        self._senders = senders
        return held

    def wait(self, worker: Worker, seconds: float) -> Batch | None:
        batch = handing.batch_in(self._db.bells[worker.stage].wait(seconds), self._offered.get(worker.name, 0))
        if batch is not None:
            self._heard[worker.name] = self._offered.pop(worker.name)
        return batch

    def example(self, stage: int) -> Example | None:
        rows = self._db.rows("SELECT content FROM examples WHERE stage = ?", (stage,))
        return Example(*msgspec.msgpack.decode(rows[0][0])) if rows else None

    def leave_example(self, stage: int, example: Example, files: Sequence[File] = ()) -> None:
        with Transaction(self._db) as tx:
            if self.example(stage) is None:
                content = msgspec.msgpack.encode((example.values, example.params))
                tx.db.rows("INSERT INTO examples VALUES (?, ?)", (stage, content))
                tx.attach(0, files)

    def _draft(self, report: Report) -> Draft:
        db = self._db
        if report.files:
            db.spool.sync(file.key for files in report.files.values() for file in files)
        return db.draft(leaves(report.outcomes), db.room.for_outputs)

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
        if picking.is_swamped(tx, stage + 1):
            return Idle()
        held = claims.held(tx.ledger, stage)
        picked = picking.pick(tx, worker, held, chooser)
        if isinstance(picked, Idle):
            return picked
        records, function = picked
        tx.ledger_changed, now = True, tx.now
        if overdue := [record for record in records if record.deadline <= now]:
            moves.time_out(tx, overdue)
            records = [record for record in records if record.deadline > now]
            if not records:
                return Idle(0.0)
        self._last_claim += 1
        claims.add(tx.ledger, worker.name, self._last_claim, stage, [record.id for record in records])
        if load.workers > 1 and load.records > len(held) + len(records):
            tx.rings.add(stage)
        if stage and load.bytes > BATCH_BYTES:
            tx.rings.add(stage - 1)
        return picking.batch_of(tx, self._last_claim, records, function)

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
        ready = [worker for worker in workers if worker.stage == stage and worker.state == "ready"]
        load.workers = len(ready)
        if ready and load.functions is None:
            tx.rings.update(range(len(tx.ledger.loads)))  # Records may be waiting to learn if their function exists.
        if ready:
            load.functions = tuple(sorted({function for worker in ready for function in worker.functions}))


def read_workers(db: Database) -> list[Worker]:
    return [msgspec.msgpack.decode(account, type=Worker) for (account,) in db.rows("SELECT account FROM workers")]
