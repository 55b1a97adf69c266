"""Which waiting records make the next batch."""

from collections.abc import Sequence
from functools import reduce
from operator import itemgetter, or_
from typing import Any, TypeAlias

from msgspec import Struct

from pipeline.core.backlog import BATCH_BYTES, Backlog, Chooser
from pipeline.core.encoded_values import decode_portable
from pipeline.core.jobs import UnknownFunction
from pipeline.core.records import Idle, Worker
from pipeline.core.states import Code, Failure, Flag
from pipeline.index.sql.records import lookup, transitions
from pipeline.index.sql.transaction import Transaction
from pipeline.index.sql.workers.fair_shares import FairShares, count_urgent
from pipeline.index.sql.workers.rate_limits import Allowance

_WIDER = 8
"""Where records cannot all share a batch, this many times as many are looked at."""

_Kind: TypeAlias = tuple[str, ...]
"""A function, and whatever else a batch must agree on. It is empty for records that have none of these."""
_CLOSING = "", "closing"
_AFFECT_BATCHES, _TRACED = Flag.PARAMS | Flag.NAMED | Flag.CLOSING, Flag.TRACED.value


class Selection(Struct, frozen=True, gc=False):
    ids: Sequence[int]
    spares: Sequence[int] | None
    """Records that may stand in for those that a concurrent worker takes first. See `Claims.take`."""
    kind: _Kind
    has_options: bool
    leaves_some: bool
    is_suspect: bool


def select(tx: Transaction, worker: Worker, chooser: Chooser, shares: FairShares, most: int) -> list[Selection | Idle]:
    """Up to `most` batches from one look at the queue. An Idle comes last, and says that asking again is no use yet."""
    db, window, kind = tx.db, chooser.window, _Kind()
    allowance = Allowance(tx, worker.stage) if db.stages[worker.stage].rate_limit else None
    may_have_changed = worker.stage in tx.wakeups or allowance is not None  # It may have had to wait for the lock.
    teams = list(tx.summary.unfinished_by_team()) if tx.summary.by_team else ()
    teams = teams if len(teams) > 1 else ()

    def front(most: int, *, may_have_changed: bool = False) -> Sequence[Any]:
        rows = db.claims.waiting(worker.stage, most, teams, may_have_changed=may_have_changed)
        return shares.merge(rows, tx.summary.team_shares, most + db.claims.spares) if teams else rows

    rows = front(window + most, may_have_changed=may_have_changed)
    left = len(rows)
    if has_flags := bool((flags := reduce(or_, map(itemgetter(4), rows), 0)) & _AFFECT_BATCHES):
        alike = _like_the_first(tx, worker, rows)
        if alike is not None and len(alike[0]) < window < left:
            alike = _like_the_first(tx, worker, front(_WIDER * window))
        if alike is None:
            return [Idle(0.0)]
        rows, kind = alike
    if kind == _CLOSING:
        allowance = None  # No predictor is called for these.
    sees_all, selections = len(rows) == left < window + most, list[Selection | Idle]()
    while rows and not ((is_suspect := bool(rows[0][3])) and (selections or chooser.is_busy)):
        if allowance is not None and allowance.wait:
            return [*selections, Idle(allowance.wait)]
        shown = rows[: window if allowance is None else allowance.most(window)]
        chosen = [rows[0]] if is_suspect else _ask(tx, worker.stage, chooser, shown, kind)
        if isinstance(chosen, Idle):
            return [*selections, chosen]
        if allowance is not None:
            allowance.pay(len(chosen))
        (shares.charge if teams else shares.charge_alone)(chosen)
        ids, left = [row[0] for row in chosen], left - len(chosen)
        is_last = is_suspect or len(selections) + 1 == most
        has_rivals = db.is_concurrent and tx.summary.loads[worker.stage].workers > 1
        if has_rivals or not is_last:
            taken = set(ids)
            rows = [row for row in rows if row[0] not in taken]
        spares = _spares(rows, chosen) if has_rivals else None
        has_options = has_flags or bool(flags & _TRACED and (spares or any(row[4] & _TRACED for row in chosen)))
        selections.append(Selection(ids, spares, kind, has_options, left > 0, is_suspect))
        if is_last or not (sees_all or len(rows) >= window):
            return selections
    return [*selections, Idle()]


def _ask(tx: Transaction, stage: int, chooser: Chooser, rows: Sequence[Any], kind: _Kind) -> list[Any] | Idle:
    db, summary, rows = tx.db, tx.summary, [row for row in rows if not row[3]]
    _, sizes, priorities, *_ = zip(*rows, strict=True)
    paces = [counters.pace for counters in summary.counters.stages]
    workers = [load.workers for load in summary.loads]
    unfinished = summary.unfinished
    if not db.graph.is_chain:  # A record in two branches counts once, and the stages beside this one do not feed it.
        unfinished = db.graph.heaviest_path(stage, [load.records for load in summary.loads])
        paces = [0.0 if db.graph.is_beside(stage, at) else pace for at, pace in enumerate(paces)]
    urgent = priorities.count(priorities[0])
    if summary.by_team and urgent < len(priorities):
        urgent = count_urgent(priorities)
    oldest_wait = max(0.0, tx.now - db.claims.since(rows[0]))
    backlog = Backlog(sizes, urgent, oldest_wait, unfinished, paces, workers, function_of(kind), kind)
    choice = chooser.choose(backlog, db.clock())
    return [rows[position] for position in choice.take] or Idle(choice.wait)


def _spares(rows: Sequence[Any], chosen: Sequence[Any]) -> list[int]:
    largest = max(map(itemgetter(1), chosen))
    return [] if chosen[0][3] else [row[0] for row in rows if row[1] <= largest and not row[3]]


def function_of(kind: _Kind) -> str:
    return kind[0] if kind else ""


def is_backed_up(tx: Transaction, stage: int) -> bool:
    """Whether a stage could claim a full batch and too many bytes, so that its sources should pause."""
    loads = tx.summary.loads
    if stage == len(loads) or loads[stage].bytes <= BATCH_BYTES:
        return False
    held = lookup.by_id(tx.db, tx.db.claims.held(stage))
    claimable_bytes = loads[stage].bytes - sum(record.size for record in held)
    return claimable_bytes > BATCH_BYTES and loads[stage].records - len(held) >= (tx.db.stages[stage].batch_size or 1)


def _like_the_first(tx: Transaction, worker: Worker, rows: Sequence[Any]) -> tuple[list[Any], _Kind] | None:
    """The rows that can share a batch with the first, and their kind. None if some had to be failed instead."""
    db, names = tx.db, tx.db.stages[worker.stage].batch_by
    telling = Flag.NAMED | (Flag.PARAMS if names else 0)
    with_options = [row for row in rows if row[4] & telling]
    options = list(db.claims.options(with_options)) if with_options else []
    jobs = {id: job for id, job, _, _ in options}
    kinds: dict[int | None, _Kind | None] = {None: ()}
    for _, job, function, params in options:
        if job in kinds:
            continue
        lack = tx.summary.lacks(function) if function else False
        if isinstance(lack, UnknownFunction):
            tx.summary_changed = True
            records, _ = lookup.lock_open(db, [(id, id + 1) for id in jobs if jobs[id] == job], withdraws=True)
            transitions.fail(tx, records, Failure(Code.UNKNOWN_FUNCTION, str(lack)))
            return None
        # While a stage that may define its function is loading, a record has no kind, and waits.
        own = function if function in worker.functions else ""
        lack |= not own and function in (tx.summary.loads[worker.stage].functions or ())  # Newer workers have it.
        kinds[job] = None if lack else _kind(own, decode_portable(params) if params and names else {}, names)
    of_rows = [_CLOSING if row[4] & Flag.CLOSING else kinds[jobs.get(row[0])] for row in rows]
    first = next((kind for kind in of_rows if kind is not None), ())
    return [row for row, kind in zip(rows, of_rows, strict=True) if kind == first], first


def _kind(function: str, params: dict[str, object], names: Sequence[str]) -> _Kind:
    if not function and all(params.get(name) is None for name in names):
        return ()
    return function, *(repr(params.get(name)) for name in names)
