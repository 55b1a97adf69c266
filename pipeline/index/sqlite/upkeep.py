"""The supervisor's operations. Each holds the write lock briefly, and says if it has more to do."""

import contextlib

import apsw
import msgspec
import psutil

from pipeline.core.errors import SetupError
from pipeline.core.jobs import BRIEF_SECONDS
from pipeline.core.states import Cause, Loss
from pipeline.core.tally import StageTally
from pipeline.index.sqlite import claims, moves
from pipeline.index.sqlite.database import Database, Reading, Transaction
from pipeline.index.sqlite.intake import cancel_job
from pipeline.index.sqlite.ledger import Load
from pipeline.index.sqlite.queue import read_workers, recount_workers

_AT_ONCE = 200
_STAMP_EVERY = 1.0
_SEARCH_EVERY = 60.0
_DUE = "SELECT id, total FROM jobs WHERE phase = ? AND due <= ? LIMIT ?"


class SqliteUpkeep:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._search_at = 0.0

    def start(self, *, cancel_unfinished: bool = False) -> int:
        db = self._db
        with Transaction(db) as tx:
            tx.now = tx.ledger.clock
            tx.ledger.clock_offset = tx.now - db.clock()
            if cancel_unfinished:
                for number, total in db.rows("SELECT id, total FROM jobs WHERE phase = 0"):
                    cancel_job(tx, number, total, "the operator cancelled all unfinished jobs")
            _adopt_stages(tx)
            for worker in read_workers(db):
                _retire(tx, worker.name, Loss(Cause.SERVER_DIED))
            for load in tx.ledger.loads:
                load.functions = None  # The code may have changed.
            db.rows("DELETE FROM examples")
            moves.forget(tx, [(0, 1)])  # Their files.
            tx.rings.clear()
        db.spool.remove(db.spool.drafts())
        db.files.remove_scratch(of_the_living=True)
        return tx.ledger.inputs

    def retire(self, name: str, stage: int, loss: Loss, *, replaced: bool) -> None:
        with Transaction(self._db) as tx:
            _retire(tx, name, loss)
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
        with Reading(db):
            ledger = db.ledger()
        self._checkpoint()
        if db.now(ledger) - ledger.clock > _STAMP_EVERY:
            with Transaction(db):
                pass  # Any write stores the clock.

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


def _retire(tx: Transaction, name: str, loss: Loss) -> None:
    for ids, ran_alone in claims.end_lease(tx.ledger, name, between_calls=loss.between_calls):
        moves.blame(tx, moves.records_by_id(tx.db, ids), loss, ran_alone=ran_alone)
    tx.db.rows("DELETE FROM workers WHERE name = ?", (name,))
    recount_workers(tx)


def _adopt_stages(tx: Transaction) -> None:
    db, ledger = tx.db, tx.ledger
    names, before = list(db.config.stages), {tally.name: tally for tally in ledger.tally.stages}
    chain = msgspec.json.encode(names).decode(), msgspec.json.encode(db.gathers).decode()
    last = db.rows("SELECT stages, gathers FROM chains WHERE id = ?", (ledger.chain,))
    if last == [chain]:
        return
    if ledger.inputs:
        raise SetupError(
            f"{ledger.inputs} unfinished inputs in {db.path.parent} were accepted for the stages {_spelt(*last[0])}, "
            f"but the stages are now {_spelt(*chain)}. Put the earlier files back and let "
            "those jobs end, or start once with --cancel-unfinished. Nothing was changed."
        )
    find = "SELECT id FROM chains WHERE stages = ? AND gathers = ?"
    if not db.rows(find, chain):
        db.rows("INSERT INTO chains (stages, gathers) VALUES (?, ?)", chain)
    [(ledger.chain,)] = db.rows(find, chain)
    ledger.tally.stages = [before.get(name) or StageTally(name) for name in names]
    ledger.loads = [Load() for _ in names]


def _spelt(stages: str, gathers: str) -> str:
    names, gathering = msgspec.json.decode(stages), msgspec.json.decode(gathers)
    return ", ".join(f"{name} (gather)" if at in gathering else name for at, name in enumerate(names))
