"""Turning a worker's report into transitions."""

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

from msgspec.structs import replace

from pipeline.core import stage_timings
from pipeline.core.file_references import File
from pipeline.core.graph import Extent, Graph
from pipeline.core.records import NO_OUTPUT, Batch, Outcome, Record, Report
from pipeline.core.states import Delay, Failure, Flag, Loss
from pipeline.index.sql import tasks
from pipeline.index.sql.database import Database
from pipeline.index.sql.records import fan_out, routing, transitions
from pipeline.index.sql.records.part_pages import Cell, PagedParts, Placed, place
from pipeline.index.sql.task_kinds import Kind
from pipeline.index.sql.transaction import Transaction
from pipeline.index.sql.workers import report_limits

_Outcome: TypeAlias = Placed | Failure | Delay | Loss | None
_GATHERED, _BRANCH = Flag.GATHERED.value, Flag.BRANCH.value
_ORDERS = "SELECT id, queue_order FROM carray(?) c CROSS JOIN records ON id = c.value"


class BatchCommit:
    """Make it before the transaction. In that, call `prepare`, find out what the claim still holds, and `apply`."""

    _orders: Sequence[Any] = ()

    def __init__(self, db: Database, runner: int, finished: Sequence[tuple[Batch, Report]]) -> None:
        """Writes the large values of batches of one stage."""
        self._report, self.draft = report_limits.draft(db, _joined([report for _, report in finished]))
        self._records: list[Record] = []
        self._timings: list[bytes] = []
        self.waits: list[list[float]] = []
        """For each batch, how long each record had waited."""
        for batch, report in finished:
            waits = [batch.claimed_at - record.since for record in batch.records]
            if min(waits) < 0:  # A concurrent transaction may have read the clock later, and committed sooner.
                waits = [max(0.0, wait) for wait in waits]
            earlier = [record.timings for record in batch.records]
            if not db.graph.is_chain:
                earlier = [stage_timings.filled(timings, batch.records[0].stage) for timings in earlier]
            self._timings += stage_timings.extend(earlier, waits, report.seconds, report.load_seconds, runner)
            self._records += batch.records
            self.waits.append(waits)
        self._stage = self._records[0].stage
        self._next_stage = _next_stage_of_all(db.graph, self._records, self._report)
        self.all_move_on = self._next_stage is not None
        self._placed = None if self.all_move_on else self._place(db.records_a_step(self._stage))

    @property
    def ending(self) -> dict[int, str]:
        """The records that have an outcome, each with its error's code if it failed."""
        pairs = zip(self._records, self._report.outcomes, strict=True)
        return {r.id: own.code if isinstance(own, Failure) else "" for r, own in pairs if own is not None}

    def prepare(self, tx: Transaction) -> None:
        """Takes the locks and asks for the rows that `apply` will need, so that one round trip brings them all."""
        db, records = tx.db, self._records
        if self._placed is not None:
            pairs = [pair for pair in zip(records, self._placed, strict=True) if pair[1] is not None]
            splitting = {record.id: parts.descendants for record, parts in pairs if isinstance(parts, PagedParts)}
            may_fork = db.graph.next_stage(self._stage, (), Extent()) is None
            forking = [r for r, _ in pairs if not r.flags & _BRANCH] if may_fork else []
            related = [r for r, _ in pairs if r.parent or r.flags & _GATHERED or r.id in splitting or may_fork]
            if related:
                db.lock_jobs({record.job for record in related})
            if ids := {r.parent for r in related if r.parent} | {r.id for r in related if r.flags & _GATHERED}:
                tx.splits.read_ahead(ids)
            if ordered := [*splitting, *[record.id for record in forking if record.parent]]:
                self._orders = db.rows(_ORDERS, (db.bound(ordered),))
            if splitting or forking:
                tx.reserve_parts(sum(splitting.values()) + len(forking) * (db.graph.end - self._stage) + 1)
        if db.is_concurrent and (self._placed is not None or records[0].stage == len(db.stages) - 1):
            tx.jobs.read_ahead({record.job for record in records})

    def attach_files(self, tx: Transaction, held: Collection[int]) -> None:
        for position, files in self._report.files.items():
            if (record := self._records[position]).id in held:
                tx.attach(record.job, files)

    def apply(self, tx: Transaction, held: Collection[int]) -> None:
        if self._report.files:
            self.attach_files(tx, held)
        if self._next_stage is not None and len(held) == len(self._records):
            transitions.succeed(tx, self._records, self._timings, self.draft, self._next_stage)
            return
        self._one_by_one(tx, self._placed or self._place(tx.db.rows_a_step), set(held))
        for job in list(tx.jobs_with_tasks):
            for file in self.draft.written:
                tasks.add(tx, job, Kind.RELEASE_FILE, file=file)

    def _place(self, rows: int) -> list[_Outcome]:
        cells = zip(self.draft.sizes, self.draft.files, self.draft.cells, strict=True)
        return [
            outcome if outcome is None or isinstance(outcome, NO_OUTPUT) else place(outcome, cells, rows)
            for outcome in self._report.outcomes
        ]

    def _one_by_one(self, tx: Transaction, outcomes: Sequence[_Outcome], held: set[int]) -> None:
        values: list[tuple[Record, Cell]] = []
        lost, delayed, splitting, orders = [], [], [], dict(self._orders)
        for before, timings, outcome in zip(self._records, self._timings, outcomes, strict=True):
            if before.id not in held:
                continue
            record = replace(before, timings=timings)
            if isinstance(outcome, Cell):
                values.append((record, outcome))
            elif isinstance(outcome, PagedParts):
                splitting.append((record, outcome))
            elif isinstance(outcome, Loss):
                lost.append((before, outcome))
            elif isinstance(outcome, Delay):
                delayed.append((before, outcome))
            elif isinstance(outcome, Failure):
                transitions.fail(tx, [record], outcome)
            else:
                tx.wakeups.add(record.stage)
        if values:
            routing.pass_on(tx, values, orders)
        for record, parts in splitting:
            fan_out.split(tx, record, orders[record.id], parts)
        if delayed:
            transitions.delay(tx, *zip(*delayed, strict=True))
        ran_alone = sum(isinstance(outcome, Loss) for outcome in outcomes) == 1
        for loss in {loss for _, loss in lost}:
            transitions.blame(tx, [record for record, own in lost if own == loss], loss, ran_alone=ran_alone)


def _joined(reports: Sequence[Report]) -> Report:
    if len(reports) == 1:
        return reports[0]
    outcomes, files = list[Outcome](), dict[int, Sequence[File]]()
    for report in reports:
        files |= {len(outcomes) + position: own for position, own in report.files.items()}
        outcomes += report.outcomes
    return Report(outcomes, 0.0, files=files)


def _next_stage_of_all(graph: Graph, records: Sequence[Record], report: Report) -> int | None:
    """Where they go if each record simply moves on to one stage or ends, as most do."""
    readers = graph.readers[records[0].stage]
    if (
        len(readers) > 1
        or (stage := readers[0]) in graph.joins
        or not {bytes, list}.issuperset(map(type, report.outcomes))
    ):
        return None
    may_stop = stage == graph.end or stage in graph.gathers
    for record in records:
        if record.flags & (_GATHERED | _BRANCH) or (record.parent and may_stop):
            return None
    return stage
