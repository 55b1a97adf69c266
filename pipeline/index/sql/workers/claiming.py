"""Claiming a batch, and making it ready for its worker once the claim is committed."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pipeline.core.backlog import BATCH_BYTES, Chooser
from pipeline.core.records import Batch, Idle, Record, Worker
from pipeline.core.states import Flag
from pipeline.index.sql.database import Database
from pipeline.index.sql.jobs import stream_events
from pipeline.index.sql.records import gathered_values, lookup, transitions
from pipeline.index.sql.transaction import Transaction
from pipeline.index.sql.workers import batch_selection
from pipeline.index.sql.workers.fair_shares import FairShares

_STREAMED, _GATHERED = Flag.STREAMED.value, Flag.GATHERED.value
_AFTER_LOSING_A_RACE = 0.001


class PendingBatch(Struct, frozen=True, gc=False):
    """A claim. On PostgreSQL its rows arrive with the answer to the commit."""

    number: int
    claimed_at: float
    rows: Sequence[Any]
    kind: tuple[str, ...]
    params: Sequence[Any]
    is_suspect: bool


def take(
    tx: Transaction, worker: Worker, chooser: Chooser, shares: FairShares, numbers: range
) -> list[PendingBatch | Idle]:
    """At most one claim for each of the numbers."""
    claims, stage, taken = tx.db.claims, worker.stage, list[PendingBatch | Idle]()
    for reader in tx.db.graph.readers[stage]:
        if batch_selection.is_backed_up(tx, reader):
            return [Idle()]
    load = tx.summary.loads[stage]
    selections = batch_selection.select(tx, worker, chooser, shares, len(numbers))
    for number, selection in zip(numbers, selections, strict=False):
        if isinstance(selection, Idle):
            return [*taken, selection]
        tx.summary_changed |= not tx.db.is_concurrent  # SQLite keeps its claims there.
        if load.workers > 1 and selection.leaves_some:
            tx.wakeups.add(stage)
        if load.bytes > BATCH_BYTES:
            transitions.wake_sources(tx, stage)
        rows = claims.take(worker.name, number, stage, selection.ids, selection.spares)
        params = claims.params(worker.name, number) if selection.has_options else ()
        taken.append(PendingBatch(number, tx.now, rows, selection.kind, params, selection.is_suspect))
    return taken


def batch_of(db: Database, worker: Worker, taken: PendingBatch) -> Batch | Idle:
    records, now = lookup.from_rows(db, taken.rows), taken.claimed_at
    if not records:
        return Idle(_AFTER_LOSING_A_RACE)
    if not [record for record in records if record.flags or record.deadline <= now]:
        return Batch(taken.number, now, records, is_suspect=taken.is_suspect)
    if [record for record in records if record.flags & _STREAMED or record.deadline <= now]:
        records = _time_out_and_void(db, worker, taken, records)
    if not records:
        return Idle(0.0)
    params = {job: own for job, own, _ in taken.params if own}
    traces = {job: trace for job, _, trace in taken.params if trace} or None
    each_params = [params.get(record.job, b"") for record in records] if params else ()
    function = batch_selection.function_of(taken.kind)
    return Batch(
        taken.number, now, _with_parts(db, records), function, each_params, taken.is_suspect, taken.kind, traces
    )


def _time_out_and_void(db: Database, worker: Worker, taken: PendingBatch, records: Sequence[Record]) -> list[Record]:
    """Times out the overdue records, voids the chunks that the others sent before, and returns those others."""
    with Transaction(db) as tx:
        db.claims.require_lease(worker.name)
        held = set(db.claims.close(worker.name, taken.number) or ())
        overdue = [record for record in records if record.id in held and record.deadline <= taken.claimed_at]
        rest = [record for record in records if record.id in held and record.deadline > taken.claimed_at]
        transitions.fail(tx, overdue, transitions.TIMED_OUT)
        stream_events.void(tx, [record for record in rest if record.flags & _STREAMED])
        if rest:
            db.claims.take(worker.name, taken.number, worker.stage, [record.id for record in rest], ())
    return rest


def _with_parts(db: Database, records: list[Record]) -> list[Record]:
    """Gives gathered and joined records their values."""
    if not (gathered := [record for record in records if record.flags & _GATHERED]):
        return records
    values = gathered_values.read(db, gathered)
    return [replace(record, value=values[record.id]) if record.id in values else record for record in records]
