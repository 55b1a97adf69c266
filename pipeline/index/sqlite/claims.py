"""Which records are held, and by whom."""

from collections.abc import Collection, Sequence

import msgspec

from pipeline.index.sqlite.database import Database


def held(db: Database, stage: int | None = None) -> set[int]:
    rows = db.rows("SELECT records FROM claims WHERE stage = coalesce(?, stage)", (stage,))
    return {id for (records,) in rows for id in msgspec.msgpack.decode(records)}


def holders(db: Database) -> set[str]:
    return {worker for (worker,) in db.rows("SELECT worker FROM claims")}


def add(db: Database, worker: str, number: int, stage: int, ids: Sequence[int]) -> None:
    db.rows("INSERT INTO claims VALUES (?, ?, ?, ?, ?)", (worker, number, stage, len(ids), msgspec.msgpack.encode(ids)))


def close(db: Database, worker: str, number: int) -> set[int] | None:
    """Ends a claim, and returns the records that it still held, or None if it had ended. This is the fence."""
    rows = db.rows("SELECT records FROM claims WHERE worker = ? AND number = ?", (worker, number))
    db.rows("DELETE FROM claims WHERE worker = ? AND number = ?", (worker, number))
    return set(msgspec.msgpack.decode(rows[0][0])) if rows else None


def close_all(db: Database, worker: str) -> list[tuple[list[int], bool]]:
    """Ends a worker's claims. Returns what each still held, and whether it was a batch of one."""
    rows = db.rows("DELETE FROM claims WHERE worker = ? RETURNING records, taken", (worker,))
    return [(msgspec.msgpack.decode(records), taken == 1) for records, taken in rows]


def withdraw(db: Database, ids: Collection[int]) -> None:
    """Takes records out of any claim, so that its finish leaves them alone."""
    for worker, number, records in db.rows("SELECT worker, number, records FROM claims"):
        before = msgspec.msgpack.decode(records)
        after = [id for id in before if id not in ids]
        if len(after) < len(before):
            sql = "UPDATE claims SET records = ? WHERE worker = ? AND number = ?"
            db.rows(sql, (msgspec.msgpack.encode(after), worker, number))
