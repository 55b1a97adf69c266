"""The workers' operations."""

import math
import os
from collections.abc import Collection, Sequence

import msgspec
from msgspec.structs import astuple

from pipeline.core.backlog import Chooser
from pipeline.core.file_references import File
from pipeline.core.records import Batch, Chunk, Example, Idle, Report, Worker
from pipeline.core.states import Cause, Loss
from pipeline.index.contract import DiskFull, Unavailable
from pipeline.index.sql import stage_lists, task_runner
from pipeline.index.sql.database import Database, Reading, Scope
from pipeline.index.sql.jobs import deletion, report_outbox
from pipeline.index.sql.jobs.stream_events import ChunkSenders
from pipeline.index.sql.records import transitions
from pipeline.index.sql.transaction import Transaction
from pipeline.index.sql.workers import claiming, fair_shares, registration, report_limits, runners
from pipeline.index.sql.workers.batch_commit import BatchCommit
from pipeline.index.sql.workers.claiming import PendingBatch
from pipeline.index.sql.workers.direct_dispatch import Offers
from pipeline.index.sql.workers.fair_shares import FairShares
from pipeline.index.sql.workers.rate_limits import Allowance

_PUBLISH = "INSERT INTO schemas VALUES (?, ?) ON CONFLICT (stage) DO UPDATE SET content = excluded.content"
_REGISTER = "INSERT INTO workers VALUES (?, ?, 0) ON CONFLICT (name) DO UPDATE SET description = excluded.description"
_MOST_AT_ONCE = 64
_COUNT_EVERY = 0.01
"""Commits that follow each other sooner leave their worker's up time to a later one, or to its heartbeat."""


class SqlQueue:
    def __init__(self, db: Database) -> None:
        self._db = db
        # A worker may come back through another handle, whose claims must not have the numbers of this one's.
        self._last_claim = int.from_bytes(os.urandom(7))
        self._offers = Offers()
        self._fair_shares = [FairShares() for _ in db.stages]
        self._senders: dict[tuple[str, int], ChunkSenders] = {}
        """By worker and claim."""
        self._runners: dict[str, int] = {}
        self._counted_until: dict[str, float] = {}
        self._counted_as: dict[str, object] = {}
        """Each worker's state and functions, as the summary has them."""
        self._undelivered: dict[str, set[int]] = {}
        """Claims of calls that raised. If they were committed, nobody is running their records."""
        self._in_doubt: tuple[int, Collection[int]] = 0, ()
        """The number of a batch whose finish was never answered, and what that would have committed."""

    def register(self, worker: Worker, schemas: bytes | None = None) -> None:
        with Transaction(self._db, scope=Scope.SETTINGS) as tx:
            stage_lists.require_own(tx)
            registration.end_lease(tx, worker.name, Loss(Cause.STOPPED))
            self._db.rows(_REGISTER, (worker.name, msgspec.msgpack.encode(worker)))
            self._db.rows("INSERT INTO supervisors VALUES (?, ?) ON CONFLICT DO NOTHING", (worker.supervisor, tx.now))
            if schemas is not None:
                self._db.rows(_PUBLISH, (worker.stage, schemas))
            runner = runners.number_for(self._db, worker)
            self._db.claims.start_lease(worker.name)
            registration.recount(tx)
        self._counted_as[worker.name] = worker.state, worker.functions
        self._runners[worker.name] = runner
        self._offers.forget(worker)
        self._senders = {key: senders for key, senders in self._senders.items() if key[0] != worker.name}
        self._undelivered.pop(worker.name, None)
        self._counted_until.pop(worker.name, None)

    def heartbeat(self, worker: Worker) -> bool:
        has_changed = self._counted_as.pop(worker.name, None) != (worker.state, worker.functions)
        with Transaction(self._db, scope=Scope.SETTINGS if has_changed else Scope.OWN, loads=False) as tx:
            self._db.claims.require_lease(worker.name)
            sql = "UPDATE workers SET description = ? WHERE name = ? RETURNING is_dismissed"
            [(is_dismissed,)] = self._db.rows(sql, (msgspec.msgpack.encode(worker), worker.name))
            tx.load()
            if has_changed:
                registration.recount(tx)
            self._count_up_time(tx, worker)
        self._counted_as[worker.name] = worker.state, worker.functions
        return bool(is_dismissed)

    def claim(self, worker: Worker, chooser: Chooser) -> Batch | Idle:
        return self.exchange(worker, (), chooser, 1)[0]

    def finish(self, worker: Worker, batch: Batch, report: Report, then: Chooser | None = None) -> Batch | Idle:
        return self.exchange(worker, [(batch, report)], then, 1)[0]

    def exchange(
        self, worker: Worker, finished: Sequence[tuple[Batch, Report]], then: Chooser | None, most: int
    ) -> list[Batch | Idle]:
        db, before, held, taken = self._db, self._last_claim, None, None
        if len(finished) > 1 and len({r.id for batch, _ in finished for r in batch.records}) < _size(finished):
            # A record that one of the claims lost has come back in another.
            self.exchange(worker, finished[:1], None, 0)
            return self.exchange(worker, finished[1:], then, most)
        commit = BatchCommit(db, self._runners.get(worker.name, 0), finished) if finished else None
        streams = [self._senders.get((worker.name, batch.number)) for batch, _ in finished] if self._senders else []
        if commit is None and db.jobs_with_tasks:
            task_runner.catch_up(db, steps=1)
        if commit is not None and then is not None:
            db.wakeup(worker.stage).answer()  # The claim below sees whatever it was sent for.
        try:
            with Transaction(db, commit.draft if commit else None, loads=False) as tx:
                tx.summary_changed = commit is not None
                db.claims.require_lease(worker.name)
                if then is not None:
                    db.claims.read_ahead(worker.stage, then)
                if commit is None:
                    tx.load()
                else:
                    held = self._commit(tx, worker, finished, commit)
                if then is not None and not tx.jobs_with_tasks:  # Tasks may cancel what it would claim.
                    taken = self._take(tx, worker, then, min(most, _MOST_AT_ONCE))
            for senders in filter(None, streams):
                self._senders.pop((worker.name, senders.batch.number), None)
            if taken is not None:
                return self._deliver(worker, taken)
            task_runner.catch_up(db)
            if then is not None:
                return self.exchange(worker, (), then, most)
            return [Idle(committed=(*(held or ()), *(id for senders in streams if senders for id in senders.ended)))]
        except (Unavailable, DiskFull):
            self._note_undelivered(worker, before)
            if held is not None:
                self._in_doubt = finished[0][0].number, held
            raise

    def emit(self, worker: Worker, batch: Batch, chunks: Sequence[Chunk], report: Report) -> Collection[int]:
        db = self._db
        senders = self._senders.get((worker.name, batch.number)) or ChunkSenders(batch, {})
        # It is put back only on success, because what it learns in a call that fails is not true.
        self._senders[worker.name, batch.number], ending = ChunkSenders(batch, senders.ended), {}
        if db.most_streamed is not None:
            chunks, report = report_limits.limit_chunks(chunks, report, senders.sent, db.most_streamed)
        db.disk_space.for_outputs(sum(len(chunk.data or b"") for chunk in chunks), db.clock())
        has_endings = any(outcome is not None for outcome in report.outcomes)
        commit = (
            BatchCommit(db, self._runners.get(worker.name, 0), [(batch, report)])
            if has_endings or report.files
            else None
        )
        with Transaction(db, commit.draft if commit else None, loads=False) as tx:
            db.claims.require_lease(worker.name)
            if commit is not None:
                commit.prepare(tx)
            held = db.claims.holding(worker.name, batch.number)
            tx.load()
            senders.add(tx, chunks, held)
            tx.summary_changed = commit is not None
            if commit is not None:
                ending = {id: error for id, error in commit.ending.items() if id in held}
                commit.attach_files(tx, held - ending.keys())
                db.claims.withdraw(set(ending))
                commit.apply(tx, ending)
        senders.ended |= ending
        self._senders[worker.name, batch.number] = senders
        task_runner.catch_up(db, steps=1)
        return held

    def reserve_call(self, worker: Worker, inputs: int, longest_wait: float | None = None) -> float | None:
        if self._db.stages[worker.stage].rate_limit is None:
            return 0.0
        with Transaction(self._db) as tx:
            allowance = Allowance(tx, worker.stage)
            wait = allowance.wait_for(inputs)
            if longest_wait is not None and wait > longest_wait:
                return None
            allowance.pay(inputs)
        return wait

    def wait(self, worker: Worker, seconds: float) -> Batch | None:
        return self._offers.batch_in(self._db.wakeup(worker.stage).wait(seconds), worker)

    def wakeup(self, stage: int) -> int:
        return self._db.wakeup(stage).descriptor

    def example(self, stage: int) -> Example | None:
        with Reading(self._db) as db:
            if (example := read_example(db, stage)) is not None:
                return example
            # One that has left its example may be on standby in a reload, waiting for the very worker that asks.
            has_left = {reader - 1 for (reader,) in db.rows("SELECT stage FROM examples")}
            loading = {worker.stage for worker in registration.read(db) if worker.state == "loading"}
        return Example() if (loading - has_left).isdisjoint(range(stage)) else None

    def leave_example(self, stage: int, example: Example, files: Sequence[File] = ()) -> None:
        self._db.spool.sync(file.key for file in files)
        with Transaction(self._db, scope=Scope.SETTINGS) as tx:
            before = read_example(tx.db, stage)
            if before is None or before.code != example.code or not before.values:
                tx.db.rows("DELETE FROM examples WHERE stage = ?", (stage,))
                deletion.delete_jobs(tx, [(-stage - 1, -stage)])
                tx.db.rows("INSERT INTO examples VALUES (?, ?)", (stage, msgspec.msgpack.encode(astuple(example))))
                tx.attach(-stage - 1, files)

    def _count_up_time(self, tx: Transaction, worker: Worker) -> None:
        if worker.state == "ready":
            seconds = max(0.0, tx.now - self._counted_until.get(worker.name, tx.now))
            places = tx.db.stages[worker.stage].concurrency  # So that utilisation is the share of them in use.
            sharing = 1 if tx.db.is_concurrent else tx.summary.loads[worker.stage].workers
            tx.summary.counters.stages[worker.stage].add_up_time(places * seconds, places * sharing)
            self._counted_until[worker.name] = tx.now

    def _commit(
        self, tx: Transaction, worker: Worker, finished: Sequence[tuple[Batch, Report]], commit: BatchCommit
    ) -> Collection[int]:
        """Returns the records that the claims still held."""
        commit.prepare(tx)
        closed = [
            tx.db.claims.close(worker.name, batch.number, all_move_on=commit.all_move_on) for batch, _ in finished
        ]
        tx.load()
        if not 0 <= tx.now - self._counted_until.get(worker.name, -math.inf) < _COUNT_EVERY:
            self._count_up_time(tx, worker)
        held: list[int] = []
        for (batch, report), own, waits in zip(finished, closed, commit.waits, strict=True):
            held += own or ()
            if own is not None and (report.seconds or any(outcome is not None for outcome in report.outcomes)):
                tx.summary.counters.stages[worker.stage].add_batch(waits, report.seconds)
                if batch.traces:
                    senders = self._senders.get((worker.name, batch.number))
                    errors = commit.ending | (senders.ended if senders else {})
                    report_outbox.add_runs(tx.db, tx.now, worker, batch, report.seconds, errors)
                fair_shares.count_time(tx.summary.counters, batch.records, report.seconds)
        if closed[0] is None and self._in_doubt[0] == finished[0][0].number and not held:
            return self._in_doubt[1]
        commit.apply(tx, held)
        return held

    def _take(self, tx: Transaction, worker: Worker, chooser: Chooser, most: int) -> list[PendingBatch | Idle]:
        db = tx.db
        for number in self._undelivered.get(worker.name, ()):
            if db.claims.close(worker.name, number) is not None:
                tx.summary_changed = True
                tx.wakeups.add(worker.stage)
        if not db.is_concurrent:
            self._offers.withdraw(tx, worker)
        if (load := tx.summary.loads[worker.stage]).held_by is not None or worker.version in load.barred:
            return [Idle()]
        numbers = range(self._last_claim + 1, self._last_claim + 1 + most)
        self._last_claim += most
        if load.delayed:
            transitions.end_delays(tx, worker.stage, max(db.rows_a_step, chooser.window))
        shares = self._fair_shares[worker.stage]
        taken: list[PendingBatch | Idle] = (
            claiming.take(tx, worker, chooser, shares, numbers) if load.records else [Idle()]
        )
        takes_offers = not (load.records or db.is_concurrent or db.stages[worker.stage].rate_limit)
        if takes_offers and load.workers == 1 and (offer := chooser.offer) is not None:
            self._offers.leave(tx, worker, offer, numbers[0])
        if load.delayed and isinstance(idle := taken[-1], Idle):
            due = max(transitions.until_next_retry(db, worker.stage, tx.now), task_runner.BETWEEN_STEPS)
            taken[-1] = Idle(due) if due < (math.inf if idle.wait is None else idle.wait) else idle
        return taken

    def _deliver(self, worker: Worker, taken: Sequence[PendingBatch | Idle]) -> list[Batch | Idle]:
        db = self._db
        self._undelivered.pop(worker.name, None)
        turns = [own if isinstance(own, Idle) else claiming.batch_of(db, worker, own) for own in taken]
        if db.jobs_with_tasks:
            task_runner.catch_up(db, steps=1)
            if db.jobs_with_tasks and isinstance(turns[-1], Idle):
                turns[-1] = Idle(task_runner.BETWEEN_STEPS)  # An idle worker goes on with its tasks.
        if len(turns) > 1 and (idle := [turn for turn in turns[:-1] if isinstance(turn, Idle)]):
            return [*[turn for turn in turns if isinstance(turn, Batch)], idle[0]]  # A claim came out empty.
        return turns

    def _note_undelivered(self, worker: Worker, last_delivered: int) -> None:
        self._undelivered.setdefault(worker.name, set()).update(range(last_delivered + 1, self._last_claim + 1))


def _size(finished: Sequence[tuple[Batch, Report]]) -> int:
    return sum(len(batch.records) for batch, _ in finished)


def read_example(db: Database, stage: int) -> Example | None:
    rows = db.rows("SELECT content FROM examples WHERE stage = ?", (stage,))
    return Example(*msgspec.msgpack.decode(rows[0][0])) if rows else None
