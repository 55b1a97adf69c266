"""Claims in PostgreSQL. The table `claims` lists what each claim holds, and a worker's row is its lease.

A record also names its claim, so that others pass over it. That column has no index, so setting it stays within the
row's page. Whoever takes a record out of a claim must lock the claim's row, so closing a claim locks no record.

A worker's row also says from which `serial` on its claims may be open, so that listing them visits few dead rows.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from pipeline.core.backlog import Chooser
from pipeline.core.config import StageConfig
from pipeline.core.states import Flag
from pipeline.index.contract import LeaseLost
from pipeline.index.postgres.dialect import id_array
from pipeline.index.postgres.queue_front import QueueFront, in_ranges
from pipeline.index.postgres.statements import Statements
from pipeline.index.sql.claims import RECORD, Claims

_LOCK_WORKER = "SELECT 1 FROM workers WHERE name = ? FOR UPDATE"
_SHOWN = f"""
id, size, priority, alone, flags, since, job,
    CASE WHEN flags & {Flag.NAMED:d} <> 0 THEN (SELECT function FROM options o WHERE o.job = r.job) ELSE '' END,
    CASE WHEN flags & ?3 <> 0 THEN (SELECT params FROM options o WHERE o.job = r.job) ELSE '' END
"""
_WAITING = f"""
SELECT {_SHOWN} FROM records r WHERE state = 0 AND stage = ?1 AND claim = 0
ORDER BY priority DESC, queue_order, id LIMIT ?2
"""
_WAITING_IN_RANGES = in_ranges(_SHOWN, "claim = 0", 4)
_LIST = """
listed AS (INSERT INTO claims SELECT ?1, ?2, ?3, array_agg(id) FROM taken HAVING count(*) > 0)
SELECT * FROM taken
"""
# `state + claim` leaves the planner no way but to look up each id. A suspect must run alone.
_IS_FREE = "state + claim = 0 AND stage = ?3 AND (alone = 0 OR ?5::bigint = 1)"
# A record that changed while the statement ran is not found by its `ctid`, and waits for the next claim.
_TAKE_FIRST_FREE = f"""
WITH free AS MATERIALIZED (
    SELECT r.ctid AS place FROM unnest(?4::bigint[]) c (value),
        LATERAL (SELECT ctid FROM records WHERE id = c.value AND {_IS_FREE} FOR UPDATE SKIP LOCKED) r
    LIMIT ?5
), taken AS (UPDATE records r SET claim = ?2 FROM free WHERE r.ctid = free.place RETURNING {RECORD}), {_LIST}
"""
# Half the work. It may wait for a cancel, so it is for a stage's only worker: two could wait for each other.
_TAKE_ALL = f"""
WITH taken AS (UPDATE records r SET claim = ?2 WHERE id = ANY (?4::bigint[]) AND {_IS_FREE} RETURNING {RECORD}), {_LIST}
"""
_THIS = "worker = ?1 AND number = ?2"
_PARAMS = f"""
SELECT job, params, trace FROM options
WHERE job = ANY (ARRAY(SELECT job FROM records WHERE id = ANY ((SELECT records FROM claims WHERE {_THIS})::bigint[])))
"""
_HOLDING = f"SELECT records FROM claims WHERE {_THIS} FOR UPDATE"
_CLOSE = f"DELETE FROM claims WHERE {_THIS} RETURNING records"
_CLOSE_AND_FREE = f"""
WITH closed AS ({_CLOSE}),
    freed AS (UPDATE records SET claim = 0 WHERE id = ANY ((SELECT records FROM closed)::bigint[]) AND claim = ?2)
SELECT records FROM closed
"""
# A withdrawn record leaves a 0, so that the list still shows how large the batch is.
_WITHDRAW = """
WITH named AS (SELECT id, claim FROM records WHERE id = ANY (?1::bigint[]) AND claim <> 0),
locked AS MATERIALIZED (
    SELECT number FROM claims WHERE number = ANY (ARRAY(SELECT claim FROM named)) FOR UPDATE SKIP LOCKED
),
gone AS (SELECT ARRAY(SELECT id FROM named WHERE claim = ANY (ARRAY(SELECT number FROM locked))) AS ids),
lists AS (
    UPDATE claims SET records = ARRAY(SELECT CASE WHEN id = ANY (ids) THEN 0 ELSE id END FROM unnest(records) id, gone)
    WHERE number = ANY (ARRAY(SELECT number FROM locked))
), freed AS (UPDATE records SET claim = 0 WHERE id = ANY ((SELECT ids FROM gone)::bigint[]))
SELECT id FROM named, gone WHERE id <> ALL (ids)
"""
_OF_WORKER = "FROM claims WHERE worker = w.name AND serial >= w.claims_from ORDER BY serial"
OPEN_CLAIMS = f"workers w, LATERAL (SELECT * {_OF_WORKER} OFFSET 0) c"
_HELD = f"SELECT records FROM {OPEN_CLAIMS} WHERE stage = coalesce(?, stage)"
# Under the worker's lock, so no claim of its is on the way.
_PASS_CLOSED = f"""
UPDATE workers w SET claims_from = coalesce((SELECT serial {_OF_WORKER} LIMIT 1), nextval('claims_serial_seq'))
WHERE name = ?
"""
_PASS_CLOSED_EVERY = 64


class PostgresClaims(Claims):
    spares = 64

    def __init__(self, statements: Statements, stages: Sequence[StageConfig], clock: Callable[[], float]) -> None:
        self._statements = statements
        self._rows = statements.rows
        self._stages = stages
        self._read_ahead: tuple[int, Sequence[Any]] = 0, ()
        self._fronts = [QueueFront(statements, stage, clock) for stage in range(len(stages))]
        self._surveyed: set[int] = set()
        self._made: Counter[str] = Counter()
        """For each worker, the claims since `claims_from` was last moved."""

    def begin(self) -> None:
        self._surveyed.clear()

    def after_commit(self) -> list[int]:
        """Returns the stages that must claim again, because the transaction did not see all that waits for them."""
        return [stage for stage in self._surveyed if self._fronts[stage].learn()]

    def start_lease(self, worker: str) -> None:
        """The worker's row is its lease."""

    def require_lease(self, worker: str) -> None:
        self._statements.require_rows(_LOCK_WORKER, (worker,), LeaseLost(f"worker {worker} was retired"))

    def end_lease(self, worker: str, *, between_calls: bool) -> dict[int, tuple[Collection[int], bool]]:
        self._rows(_LOCK_WORKER, (worker,))
        claims = self._rows("SELECT number, cardinality(records) FROM claims WHERE worker = ?", (worker,))
        return {number: (self.close(worker, number) or (), taken == 1) for number, taken in claims}

    def read_ahead(self, stage: int, chooser: Chooser) -> None:
        self._read(stage, chooser.window + 1)
        if self._fronts[stage].survey():
            self._surveyed.add(stage)

    def _read(self, stage: int, most: int) -> None:
        with_params = Flag.PARAMS if self._stages[stage].batch_by else 0
        ranges = self._fronts[stage].ranges
        sql = _WAITING if ranges is None else _WAITING_IN_RANGES
        self._read_ahead = (
            most + self.spares,
            self._rows(sql, (stage, most + self.spares, with_params, *(ranges or ()))),
        )

    def waiting(self, stage: int, most: int, teams: Sequence[int], *, may_have_changed: bool = False) -> Sequence[Any]:
        asked_for, rows = self._read_ahead
        may_have_changed |= self._fronts[stage].part_by(teams)
        if may_have_changed or len(rows) >= asked_for < most:
            self._read(stage, most)
        return list(self._read_ahead[1])

    def since(self, row: Any) -> float:
        return float(row[5])

    def options(self, rows: Sequence[Any]) -> Iterable[tuple[int, int, str, bytes]]:
        return [(row[0], *row[6:]) for row in rows]

    def take(
        self, worker: str, number: int, stage: int, ids: Sequence[int], spares: Sequence[int] | None
    ) -> Sequence[Any]:
        self._made[worker] += 1
        if self._made[worker] == _PASS_CLOSED_EVERY:
            del self._made[worker]
            self._rows(_PASS_CLOSED, (worker,))
        sql = _TAKE_ALL if spares is None else _TAKE_FIRST_FREE
        places = {id: place for place, id in enumerate([*ids, *(spares or ())])}
        values = worker, number, stage, id_array(places), len(ids)
        return self._statements.sorted_rows(sql, values, lambda row: places[row[0]])

    def params(self, worker: str, number: int) -> Sequence[Any]:
        return self._rows(_PARAMS, (worker, number))

    def holding(self, worker: str, number: int) -> set[int]:
        return _ids(self._rows(_HOLDING, (worker, number)))

    def close(self, worker: str, number: int, *, all_move_on: bool = False) -> Collection[int] | None:
        closed = self._rows(_CLOSE if all_move_on else _CLOSE_AND_FREE, (worker, number))
        return _ids(closed) if closed else None

    def withdraw(self, ids: Collection[int]) -> Sequence[Any]:
        return self._rows(_WITHDRAW, (id_array(ids),)) if ids else ()

    def held(self, stage: int | None = None) -> set[int]:
        return _ids(self._rows(_HELD, (stage,)))

    def holders(self) -> set[str]:
        return {worker for (worker,) in self._rows(f"SELECT worker FROM {OPEN_CLAIMS}", ())}

    def first_arrivals(self, stage: int, held: Collection[int]) -> list[float]:
        return self._fronts[stage].first_arrivals()


def _ids(claims: Sequence[Any]) -> set[int]:
    return {id for (ids,) in claims for id in ids} - {0}
