"""Keeps inputs from passing stages of two versions. It lies in the summary, so it binds every server's workers."""

from collections.abc import Mapping

from pipeline.index.sql.database import Database, Scope
from pipeline.index.sql.transaction import Transaction
from pipeline.index.sql.workers import registration


def hold(db: Database, supervisor: str) -> int:
    with Transaction(db, scope=Scope.ALL) as tx:
        first, *later = tx.summary.loads
        first.held_by, first.open_offer = supervisor, None
        has_tasks = bool(db.rows("SELECT job FROM tasks LIMIT 1"))
        return len(db.claims.held(0)) + sum(load.records + load.delayed for load in later) + has_tasks


def release(db: Database, supervisor: str, changed: Mapping[str, tuple[str, str]]) -> list[str]:
    with Transaction(db, scope=Scope.ALL) as tx:
        workers = [own for own in registration.read(db) if own.is_remote or own.supervisor != supervisor]
        lagging: list[str] = []
        for stage, (name, load) in enumerate(zip(db.graph.names, tx.summary.loads, strict=True)):
            load.held_by = None
            if name in changed:
                before, new = changed[name]
                old = {worker.version for worker in workers if worker.stage == stage} - {new}
                load.barred, load.open_offer = tuple(sorted({before, *old, *load.barred} - {new})), None
                lagging += [name] * bool(old)
        tx.wakeups.update(range(len(db.stages)))
    return lagging


def allow(db: Database, versions: Mapping[str, str]) -> None:
    with Transaction(db, scope=Scope.SETTINGS) as tx:
        for stage, (name, load) in enumerate(zip(db.graph.names, tx.summary.loads, strict=True)):
            if versions.get(name) in load.barred:
                load.barred = tuple(version for version in load.barred if version != versions[name])
                tx.wakeups.add(stage)
