"""One handle's connections, and its transactions on them."""

import contextlib
import time
import zlib
from collections.abc import Callable, Generator, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from pipeline.core.config import Config
from pipeline.core.counters import Counters
from pipeline.index.contract import Damaged, DiskFull, LeaseLost, Unavailable
from pipeline.index.disk_space import DiskSpace
from pipeline.index.postgres import dialect
from pipeline.index.postgres.address import STALL_SECONDS, Address
from pipeline.index.postgres.claims import PostgresClaims
from pipeline.index.postgres.connections import Pool
from pipeline.index.postgres.file_cache import CachedFiles
from pipeline.index.postgres.notifications import UPDATES, Listener, Subscription, notifying
from pipeline.index.postgres.schema import INDEX_OID, LOCK_SPACE
from pipeline.index.postgres.session import Locked
from pipeline.index.postgres.spool import PostgresSpool
from pipeline.index.postgres.statements import Statements
from pipeline.index.postgres.summary_shares import Shares
from pipeline.index.sql.database import Database, Effects, Scope
from pipeline.index.sql.summary import Summary
from pipeline.index.wakeup import WakeupPipe

_RENEW_EVERY = 0.5
_LOCKS_OF_A_KIND = 1021
"""Jobs share so many advisory locks, and keys as many more, so that a large batch cannot fill the table of locks."""
_LOCK = f"SELECT pg_advisory_xact_lock({INDEX_OID}, c.value::int) FROM carray(?) c"
# A sequence cannot give a range by itself. The lock lasts for this one statement, so nobody waits for a round trip.
_RESERVE = f"""
SELECT last - ?2 + 1, pg_advisory_unlock({LOCK_SPACE}, {INDEX_OID}) FROM (
    SELECT setval(?1::regclass, nextval(?1::regclass) + ?2 - 1) AS last
    FROM pg_advisory_lock({LOCK_SPACE}, {INDEX_OID}) OFFSET 0
) AS reserved
"""
# The database's own timeout misses a client that froze in the middle of sending or receiving.
_EVICT = f"""
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE (backend_xid IS NOT NULL OR pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory'))
    AND wait_event_type = 'Client' AND datname = current_database()
    AND usename = session_user AND application_name = current_setting('application_name')
    AND state_change < clock_timestamp() - interval '{STALL_SECONDS} s'
"""
_EVENTS = """
SELECT j.phase = 0, j.stage_list, e.id, e.input, e.path, e.stage, CASE WHEN e.before <= ?4 THEN e.data END
FROM jobs j LEFT JOIN LATERAL (
    SELECT *, sum(size) OVER (ORDER BY id ROWS UNBOUNDED PRECEDING) - size AS before
    FROM (SELECT *, coalesce(length(data), 0) AS size FROM events WHERE job = j.id AND id > ?3 ORDER BY id) AS next
    ORDER BY id LIMIT 1000
) e ON true
WHERE j.id = ?1 AND j.token = ?2
"""


class _RemoteDisk(DiskSpace):
    """The database's disk cannot be seen from here. It says when it is full."""

    def _take(self, size: int, floor: int, now: float) -> None:
        return


class PostgresDatabase(Database):
    is_concurrent = True
    claims: PostgresClaims
    spool: PostgresSpool
    files: CachedFiles

    def __init__(self, config: Config, *, clock: Callable[[], float] | None) -> None:
        """With no `clock`, the index goes by the database's."""
        super().__init__(config, clock or time.monotonic)
        state = Path(config.state)
        self.address = Address(config.index)
        self.name = self.address.name
        self.pool = Pool(self.address, is_shared=bool(config.listed_as))
        self.statements = Statements(self.pool)
        self.claims = PostgresClaims(self.statements, self.stages, self.clock)
        self.disk_space = _RemoteDisk(state)
        self._shares = Shares(self.statements)
        self.spool = PostgresSpool(state / "spool", self.pool, self.rows)
        self.files = CachedFiles(state, self.spool, self.clock)
        self.raw_time = clock or (lambda: self._shares.read_at)
        self._wakeups: dict[str, WakeupPipe] = {}
        self._subscriptions: dict[str, Subscription] = {}
        self._renew_at = 0.0

    def rows(self, sql: str, values: Sequence[Any] = ()) -> Sequence[Any]:
        return self.statements.rows(sql, values)

    def each(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        for statement in dialect.for_each(sql, list(rows)):
            self.statements.rows(*statement)

    def bound(self, numbers: Iterable[int]) -> object:
        return dialect.id_array(numbers)

    def events(self, job: int, token: str, after: int, enough: int) -> Generator[Any, None, None]:
        yield from self.rows(_EVENTS, (job, token, after, enough))

    def summary(self) -> Summary:
        return self._shares.summary()

    def counters(self) -> Counters:
        return self._shares.counters()

    def reserve_ids(self, count: int, *, for_parts: bool) -> Sequence[Any]:
        return self.rows(_RESERVE, ("part_ids" if for_parts else "job_ids", count))

    def lock_jobs(self, numbers: Iterable[int]) -> None:
        self._lock(number % _LOCKS_OF_A_KIND for number in numbers)

    def lock_keys(self, keys: Iterable[str]) -> None:
        self._lock(-1 - zlib.crc32(key.encode(errors="replace")) % _LOCKS_OF_A_KIND for key in keys)

    def release(self, effects: Effects, select: str, values: Sequence[Any]) -> None:
        self.rows(f"INSERT INTO released_files (key) {select}", values)

    def begin_reading(self) -> None:
        self.statements.begin(to_read=True)
        self._shares.begin_reading()

    def end_reading(self) -> None:
        try:
            self.statements.send()  # Rows outlast the read.
        finally:
            self.statements.roll_back()

    def begin(self, scope: Scope) -> None:
        self.statements.begin()
        self._shares.begin(scope)
        self.claims.begin()

    def commit(self, effects: Effects) -> None:
        # Two transactions may each drop one of a file's last two references, so neither can tell. cleanup.py does.
        self.each("INSERT INTO released_files (key) VALUES (?)", [(file,) for file in effects.released])
        if effects.summary_changed:
            self._shares.store()
        if effects.wakeups or effects.updated:
            Listener.worked_at = time.monotonic()
        if self.statements.has_written:
            self.statements.commit(*notifying(effects.wakeups, effects.updated))
        else:
            self.statements.roll_back()  # A commit would wait for the disk.
        for stage in self.claims.after_commit():
            self.wakeup(stage).send()

    def abandon(self, effects: Effects, error: BaseException) -> BaseException:
        self.statements.roll_back()
        if effects.written and isinstance(error, DiskFull | LeaseLost):
            self.spool.mark_discarded(effects.written)
        if isinstance(error, Locked):
            with contextlib.suppress(Unavailable):
                self.rows(_EVICT)
        return self.explain(error)

    def explain(self, error: BaseException) -> BaseException:
        if isinstance(error, msgspec.DecodeError):
            return Damaged(f"{self.name} is damaged ({error}). Restore it from a backup.")
        return error

    def wakeup(self, stage: int) -> WakeupPipe:
        if not self.config.listed_as:
            return self._subscribe(str(stage))
        if str(stage) not in self._wakeups:
            self._wakeups[str(stage)] = WakeupPipe(Path(self.config.state, "pipes", str(stage)))
        if (now := time.monotonic()) > self._renew_at:
            self._renew_at = now + _RENEW_EVERY
            for wakeup in self._wakeups.values():
                wakeup.renew()
        # How often to poll depends on when this very process last had work.
        return self._subscribe(str(stage)) if self.address.has_met_pooler else self._wakeups[str(stage)]

    def pass_on_wakeups(self) -> None:
        """For a supervisor. It writes to the pipes that its workers read."""
        for stage in range(len(self.stages)) if self.config.listed_as else ():
            self.wakeup(stage)
            self._subscribe(str(stage))

    def updates(self) -> WakeupPipe:
        return self._subscribe(UPDATES)

    def wake(self) -> None:
        """Every process on the index hears it. One that is cut off looks for itself once a second."""
        with contextlib.suppress(Unavailable):
            self.pool.ask(*notifying(range(len(self.stages)), ()))

    def close(self) -> None:
        self.statements.roll_back()
        self.pool.close()
        while self._subscriptions:
            Listener.unsubscribe(self._subscriptions.popitem()[1])
        while self._wakeups:
            self._wakeups.popitem()[1].close()

    def _lock(self, locks: Iterable[int]) -> None:
        self.rows(_LOCK, (self.bound(sorted(set(locks))),))

    def _subscribe(self, topic: str) -> WakeupPipe:
        if topic not in self._subscriptions:
            wakeup = self._wakeups[topic] = self._wakeups.get(topic) or WakeupPipe()
            self._subscriptions[topic] = Subscription(self.address, self.pool, topic, wakeup)
            # A pipeline that is added must not hold up the event loop that serves the others.
            Listener.subscribe(self._subscriptions[topic], waits=not self.config.listed_as)
        return self._wakeups[topic]
