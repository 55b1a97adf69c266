"""A job's events: the chunks that its records send, and the resets that void them."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Sequence

import msgspec

from pipeline.core.jobs import Event, Events
from pipeline.core.records import Batch, Chunk, Record
from pipeline.core.states import Flag
from pipeline.index.sql.database import Database
from pipeline.index.sql.jobs.ids import number_and_token, public_id
from pipeline.index.sql.transaction import Transaction

_PAGE_BYTES = 128_000
_BYTES_BESIDE_DATA = 200


class ChunkSenders:
    """The records of one batch that have sent chunks, and where those go."""

    def __init__(self, batch: Batch, ended: dict[int, str]) -> None:
        self.batch = batch
        self.sent: Counter[int] = Counter()
        """By position, the bytes of chunks. They are counted only where there is a limit."""
        self.ended = ended
        """The records whose outcomes were kept while the batch ran on, each with its error's code if it failed."""
        self._known: dict[int, tuple[str, tuple[int, int, bytes, int]]] = {}

    def add(self, tx: Transaction, chunks: Sequence[Chunk], held: Collection[int]) -> None:
        ids = set()
        for chunk in chunks:
            record = self.batch.records[chunk.position]
            if record.id not in held:
                continue
            if record.id not in self._known:
                tx.db.rows("UPDATE records SET flags = flags | ? WHERE id = ?", (Flag.STREAMED, record.id))
                self._known[record.id] = _address(tx, record)
            id, address = self._known[record.id]
            tx.jobs.add_event(*address, chunk.data)
            ids.add(id)
        tx.updated += ids


def void(tx: Transaction, records: Sequence[Record]) -> None:
    for record in records:
        id, address = _address(tx, record)
        tx.jobs.add_event(*address, None)
        tx.db.rows("UPDATE records SET flags = flags & ? WHERE id = ?", (~Flag.STREAMED, record.id))
        tx.updated.append(id)


def read(db: Database, id: str, after: int, stages_of: Callable[[int], Sequence[str]]) -> Events | None:
    """One statement, so that no event can come between reading the last and seeing that the job has ended."""
    events: list[Event] = []
    size, is_open = 0, None
    with contextlib.closing(db.events(*number_and_token(id), after, _PAGE_BYTES)) as rows:
        for is_open, stage_list, number, index, path, stage, data in rows:  # noqa: B007 - `is_open` is read below
            if size > _PAGE_BYTES:
                return Events(events, has_more=True, has_ended=False)
            if number is not None:
                events.append(Event(number, index, msgspec.msgpack.decode(path), stages_of(stage_list)[stage], data))
                size += _BYTES_BESIDE_DATA + len(data or b"")
    return None if is_open is None else Events(events, has_more=False, has_ended=not is_open)


def _address(tx: Transaction, record: Record) -> tuple[str, tuple[int, int, bytes, int]]:
    root, path = tx.splits.place_of(record)
    [(token,)] = tx.db.rows("SELECT token FROM jobs WHERE id = ?", (record.job,))
    return public_id(token, record.job), (record.job, root - record.job, path, record.stage)
