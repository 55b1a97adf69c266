"""Claims in SQLite. They are kept in the summary, so that making or checking one costs no statement."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from pipeline.core.backlog import Chooser
from pipeline.core.teams import priorities_of
from pipeline.index.contract import LeaseLost
from pipeline.index.sql.claims import RECORD, Claims
from pipeline.index.sql.database import Database
from pipeline.index.sql.summary import Claim, unpacked_ids

_WAITING = """
SELECT id, size, priority, alone, flags FROM records INDEXED BY records_queue
WHERE state = 0 AND stage = ? AND priority BETWEEN ? AND ? ORDER BY priority DESC, queue_order, id LIMIT ?
"""
_ALL_PRIORITIES = -(1 << 62), 1 << 62
_IN_QUEUE = "FROM records INDEXED BY records_queue WHERE state = 0 AND stage = ?"
_NEXT_PRIORITY = f"SELECT max(priority) {_IN_QUEUE} AND priority < ?"
_ARRIVALS = f"SELECT id, since {_IN_QUEUE} AND priority = ? ORDER BY queue_order, id LIMIT ?"
_BY_ID = "carray(?) c CROSS JOIN records r ON r.id = c.value"
_TAKEN = f"SELECT {RECORD} FROM {_BY_ID}"


class SqliteClaims(Claims):
    def __init__(self, db: Database) -> None:
        self._db = db
        self.leases: dict[str, dict[int, Claim]] = {}
        """Those of the summary that was read last."""

    def start_lease(self, worker: str) -> None:
        self.leases[worker] = {}

    def require_lease(self, worker: str) -> None:
        if worker not in self.leases:
            raise LeaseLost(f"worker {worker} was retired")

    def end_lease(self, worker: str, *, between_calls: bool) -> dict[int, tuple[Collection[int], bool]]:
        summary = self._db.summary()
        for load in summary.loads:
            if load.open_offer is not None and load.open_offer.worker == worker:
                load.open_offer = None
        # A batch may have been dispatched to a worker that was dead already.
        claims = self.leases.pop(worker, {}).items()
        return {
            n: (claim.ids(), claim.taken == 1 and not (claim.is_dispatched and between_calls)) for n, claim in claims
        }

    def read_ahead(self, stage: int, chooser: Chooser) -> None:
        """There are no round trips to save."""

    def waiting(self, stage: int, most: int, teams: Sequence[int], *, may_have_changed: bool = False) -> Sequence[Any]:
        held, rows = self.held(stage), list[Any]()
        for span in map(priorities_of, teams) if teams else [_ALL_PRIORITIES]:
            own = self._db.rows(_WAITING, (stage, *span, most + len(held)))
            rows += [row for row in own if row[0] not in held][:most] if held else own
        return rows

    def first_arrivals(self, stage: int, held: Collection[int]) -> list[float]:
        rows, arrivals, priority = self._db.rows, list[float](), 1 << 62
        while (priority := rows(_NEXT_PRIORITY, (stage, priority))[0][0]) is not None:
            arrivals += [since for id, since in rows(_ARRIVALS, (stage, priority, len(held) + 1)) if id not in held]
        return arrivals

    def since(self, row: Any) -> float:
        since: float = self._db.rows("SELECT since FROM records WHERE id = ?", (row[0],))[0][0]
        return since

    def options(self, rows: Sequence[Any]) -> Iterable[tuple[int, int, str, bytes]]:
        db = self._db
        pairs = db.rows(f"SELECT id, job FROM {_BY_ID}", (db.bound(row[0] for row in rows),))
        sql = "SELECT function, params FROM options WHERE job = ?"
        options = {job: db.rows(sql, (job,))[0] for job in {job for _, job in pairs}}
        return [(id, job, *options[job]) for id, job in pairs]

    def take(
        self, worker: str, number: int, stage: int, ids: Sequence[int], spares: Sequence[int] | None
    ) -> Sequence[Any]:
        self.leases[worker][number] = Claim.of(stage, ids)
        return self._db.rows(_TAKEN, (self._db.bound(ids),))

    def params(self, worker: str, number: int) -> Sequence[Any]:
        sql = f"SELECT job, params, trace FROM options WHERE job IN (SELECT job FROM {_BY_ID})"
        return self._db.rows(sql, (self._db.bound(self.holding(worker, number)),))

    def holding(self, worker: str, number: int) -> set[int]:
        claim = self.leases[worker].get(number)
        return set() if claim is None else set(claim.ids())

    def close(self, worker: str, number: int, *, all_move_on: bool = False) -> Collection[int] | None:
        claim = self.leases[worker].pop(number, None)
        return None if claim is None else claim.ids()

    def withdraw(self, ids: Collection[int]) -> Sequence[Any]:
        for claims in self.leases.values() if (gone := set(ids)) else ():
            for claim in claims.values():
                if not gone.isdisjoint(own := claim.ids()):
                    claim.records = Claim.of(claim.stage, [id for id in own if id not in gone]).records
        return ()

    def held(self, stage: int | None = None) -> set[int]:
        leases, of_all = self._db.summary().leases.values(), stage is None
        packed = [claim.records for claims in leases for claim in claims.values() if of_all or claim.stage == stage]
        return set(unpacked_ids(b"".join(packed)))

    def holders(self) -> set[str]:
        return {worker for worker, claims in self._db.summary().leases.items() if claims}
