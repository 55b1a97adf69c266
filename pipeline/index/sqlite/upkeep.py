"""The supervisor's operations. Each holds the write lock briefly, and says if it has more to do."""

import contextlib
from collections.abc import Sequence

import apsw
import psutil

from pipeline.core.jobs import BRIEF_SECONDS
from pipeline.core.states import LEASE_SECONDS, Cause, Loss
from pipeline.index.sqlite import chains, claims, moves, roster
from pipeline.index.sqlite.database import Database, Reading, Transaction
from pipeline.index.sqlite.intake import cancel_job

_AT_ONCE = 200
_OUT_OF_TOUCH = 5.0
_BELOW_EXAMPLES = -(2**31)
_SEARCH_EVERY = 60.0
_ATTEND = "INSERT INTO seats VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET seen = excluded.seen"
_DUE = "SELECT id, total FROM jobs WHERE phase = ? AND due <= ? LIMIT ?"


class SqliteUpkeep:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._search_at = 0.0
        self._seat = ""
        self._attended_at = self._in_touch_since = float("-inf")

    def start(self, seat: str = "", *, cancel_unfinished: bool = False) -> int:
        db, self._seat = self._db, seat
        with Transaction(db) as tx:
            seats = dict(db.rows("SELECT name, seen FROM seats"))
            is_alone = not any(name != seat and 0 <= tx.now - seen < LEASE_SECONDS for name, seen in seats.items())
            if is_alone or not 0 <= tx.now - tx.ledger.clock < _OUT_OF_TOUCH:
                tx.ledger.clock_offset += tx.ledger.clock - tx.now
                tx.now = tx.ledger.clock
            if cancel_unfinished:
                for number, total in db.rows("SELECT id, total FROM jobs WHERE phase = 0"):
                    cancel_job(tx, number, total, "the operator cancelled all unfinished jobs")
            chains.adopt(tx, is_alone=is_alone)
            _vacate(tx, [*seats, seat] if is_alone else [seat], Loss(Cause.SERVER_DIED))
            db.rows(_ATTEND, (seat, tx.now))
            if is_alone:
                for load in tx.ledger.loads:
                    load.functions = None  # The code may have changed.
                db.rows("DELETE FROM examples")
                moves.forget(tx, [(_BELOW_EXAMPLES, 0)])
                tx.rings.clear()
        if is_alone:
            db.spool.remove(db.spool.drafts())
            db.files.remove_scratch(of_the_living=True)
        return tx.ledger.inputs

    def attend(self) -> None:
        with Transaction(self._db) as tx:
            chains.require_own(tx)
            tx.db.rows(_ATTEND, (self._seat, tx.now))
            # Whatever kept this supervisor from the index may have kept the others too.
            if tx.now - self._attended_at > _OUT_OF_TOUCH:
                self._in_touch_since = tx.now
            self._attended_at = tx.now
            if tx.now - self._in_touch_since >= LEASE_SECONDS:
                silent = tx.db.rows("SELECT name FROM seats WHERE seen <= ?", (tx.now - LEASE_SECONDS,))
                _vacate(tx, [name for (name,) in silent], Loss(Cause.SERVER_DIED))

    def leave(self) -> None:
        with Transaction(self._db) as tx:
            _vacate(tx, [self._seat], Loss(Cause.STOPPED))

    def retire(self, name: str, stage: int, loss: Loss, *, replaced: bool) -> None:
        with Transaction(self._db) as tx:
            for own in [name, *(other for other in tx.ledger.leases if other.startswith(f"{name}."))]:
                roster.retire(tx, own, loss)
            if replaced:
                restarts = tx.ledger.tally.stages[stage].restarts
                restarts[loss.cause.value] = restarts.get(loss.cause.value, 0) + 1
        self._search_at = 0.0

    def expire(self) -> bool:
        if not self._any_due(moves.OPEN, 0.0):
            return False
        with Transaction(self._db) as tx:
            held, overdue = claims.held(tx.ledger), []
            for number, total in tx.db.rows(_DUE, (moves.OPEN, tx.now, _AT_ONCE + len(held))):
                records = moves.open_records(tx.db, (number, number + total))
                overdue += [record for record in records if record.id not in held]
                if len(overdue) >= _AT_ONCE:
                    break
            moves.time_out(tx, overdue)
        return len(overdue) >= _AT_ONCE

    def sweep(self) -> bool:
        keep = self._db.config.keep_results
        # Neither may stop the other from ever having its turn.
        return any([self._sweep(moves.BRIEF, min(keep, BRIEF_SECONDS)), self._sweep(moves.KEPT, keep)])

    def tidy(self) -> None:
        db = self._db
        if db.clock() >= self._search_at:  # First, because it needs no room and may make some for the rest.
            self._search_at = db.clock() + _SEARCH_EVERY
            self._remove_litter()
        self._checkpoint()

    def wake(self) -> None:
        for bell in self._db.bells:
            bell.ring()

    def _any_due(self, phase: int, age: float) -> bool:
        with Reading(self._db) as db:
            return bool(db.rows(_DUE, (phase, db.now(db.ledger()) - age, 1)))

    def _sweep(self, phase: int, age: float) -> bool:
        if not self._any_due(phase, age):
            return False
        with Transaction(self._db) as tx:
            spans: list[tuple[int, int]] = []
            count = 0
            for number, total in sorted(tx.db.rows(_DUE, (phase, tx.now - age, _AT_ONCE))):
                first = spans.pop()[0] if spans and spans[-1][1] == number else number
                spans.append((first, number + max(total, 1)))
                if (count := count + max(total, 1)) >= _AT_ONCE:
                    break
            moves.forget(tx, spans)
        return count >= _AT_ONCE

    def _checkpoint(self) -> None:
        """Copies the WAL into the file while others write, and holds them up only for what they add meanwhile."""
        db = self._db
        try:
            [(_, frames, _)] = db.rows("PRAGMA wal_checkpoint(NOOP)")
            if frames * db.connection.pragma("page_size") < db.room.reserve // 4:
                return
            for _ in range(3):
                db.rows("PRAGMA wal_checkpoint(PASSIVE)")
            db.lock()
            try:
                db.patient = False  # Somebody's long read must not stop every writer.
                with contextlib.suppress(apsw.BusyError):
                    db.rows("PRAGMA wal_checkpoint(PASSIVE)")
                    # The next write starts the WAL over, and syncs its header: pay for that here too.
                    db.connection.pragma("user_version", db.connection.pragma("user_version"))
            finally:
                db.patient = True
                db.unlock()
        except apsw.Error as error:
            raise db.explain(error) from None

    def _remove_litter(self) -> None:
        """Removes the files that a process left by dying between writing, committing and unlinking."""
        db = self._db
        db.spool.remove(name for name, pid in db.spool.drafts().items() if not psutil.pid_exists(pid))
        db.files.remove_scratch(of_the_living=False)
        published = db.spool.published()
        with Reading(db):
            suspects = [file for file in published if not db.refers_to(file)]
        if suspects:
            with Transaction(db) as tx:
                tx.ledger_changed = False
                tx.released.update(suspects)


def _vacate(tx: Transaction, seats: Sequence[str], loss: Loss) -> None:
    for worker in roster.read(tx.db) if seats else ():
        if worker.seat in seats:
            roster.retire(tx, worker.name, loss)
    tx.db.each("DELETE FROM seats WHERE name = ?", [(seat,) for seat in seats])
