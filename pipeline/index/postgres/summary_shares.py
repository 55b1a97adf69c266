"""The summary in PostgreSQL: a base row, and one row for each writer with its share of the counts.

A writer changes only its own row, so no two wait for each other. A reader adds up the rows of one snapshot, which
makes the sums exact. The row of a writer that has fallen silent is added to the base and deleted in one transaction.

While an old transaction is open, every version of a row is kept, and a look-up by a key that never changes visits them
all. So a row's key ends in its version, and the table `writers` leads a reader straight to the newest of each.
"""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from pipeline.core.counters import Counters, StageCounters
from pipeline.index.postgres.statements import Statements
from pipeline.index.sql.database import Scope
from pipeline.index.sql.summary import Summary, add_count

_SILENT_SECONDS = 10
_CLOCK = "date_part('epoch', clock_timestamp())"
_LOCK_BASE = "SELECT content FROM summary WHERE id = 0 FOR UPDATE"
_STORE_BASE = "UPDATE summary SET content = ? WHERE id = 0"
_NEWEST = "ORDER BY version DESC LIMIT 1"
_LOCK_OWN = f"SELECT queue, counters, version FROM shares WHERE writer = ? {_NEWEST} FOR UPDATE"
_ADD_OWN = """
WITH listed AS (INSERT INTO writers VALUES (?3)) INSERT INTO shares (queue, counters, writer) VALUES (?1, ?2, ?3)
"""
_STORE_OWN = """
UPDATE shares SET queue = ?, counters = ?, touched = now(), version = version + 1 WHERE writer = ? AND version = ?
"""
_EACH = f"FROM writers w, LATERAL (SELECT * FROM shares WHERE writer = w.id {_NEWEST}) s"
QUEUES = f"ARRAY(SELECT queue {_EACH} ORDER BY w.id)"
_ALL = f"SELECT content, {_CLOCK}, {QUEUES} FROM summary WHERE id = 0"
_ALL_COUNTERS = f"SELECT counters {_EACH} ORDER BY w.id"
_UNLIST = """
unlisted AS (DELETE FROM writers WHERE id = ANY (ARRAY(SELECT writer FROM taken))) SELECT queue, counters FROM taken
"""
_TAKE_ALL = f"WITH taken AS (DELETE FROM shares RETURNING *), {_UNLIST}"
_IS_SILENT = f"touched < now() - interval '{_SILENT_SECONDS} s'"
_SILENT = f"SELECT writer {_EACH} WHERE {_IS_SILENT}"
_TAKE_SILENT = f"""
WITH silent AS (
    SELECT writer FROM shares WHERE writer = ANY (ARRAY({_SILENT})) AND {_IS_SILENT} FOR UPDATE SKIP LOCKED
), taken AS (DELETE FROM shares WHERE writer = ANY (ARRAY(SELECT writer FROM silent)) RETURNING *), {_UNLIST}
"""


class QueueShare(Struct, array_like=True, gc=False):
    """What one writer has added to the queues, less what it has taken out. Every transaction reads all of these."""

    counts: list[int] = field(default_factory=list)
    """The unfinished inputs, and then each stage's records, bytes and delayed records."""
    by_priority: dict[int, int] = field(default_factory=dict)
    paces: dict[int, tuple[float, float]] = field(default_factory=dict)
    """For the stages that it runs: when it last measured their pace, and the pace. The latest of all counts."""
    clock: float = 0.0
    by_team: dict[int, int] = field(default_factory=dict)
    team_shares: dict[int, tuple[float, float]] = field(default_factory=dict)
    """Those that it has changed: when, and to what."""


_decode_summary = msgspec.msgpack.Decoder(Summary).decode
_decode_queue = msgspec.msgpack.Decoder(QueueShare).decode
_decode_counters = msgspec.msgpack.Decoder(Counters).decode
_encode = msgspec.msgpack.encode


class Shares:
    """One handle's way to the summary. `begin` or `begin_reading` comes first in each transaction."""

    def __init__(self, statements: Statements) -> None:
        self.read_at = 0.0
        """The database's clock when the summary was read."""
        self._rows = statements.rows
        self._writer = 0
        self.begin_reading()

    def begin_reading(self) -> None:
        self._scope: Scope | None = None
        self._summary: Summary | None = None
        self._own: Sequence[Any] = ()

    def begin(self, scope: Scope) -> None:
        self._scope, self._summary = scope, None
        if scope is not Scope.OWN:
            self._rows(_LOCK_BASE, ())
        self._own = self._rows(_TAKE_ALL, ()) if scope is Scope.ALL else self._rows(_LOCK_OWN, (self._writer,))
        self._all = self._rows(_ALL, ())

    def summary(self) -> Summary:
        if self._summary is not None:
            return self._summary
        [(self._base, self.read_at, queues)] = self._rows(_ALL, ()) if self._scope is None else self._all
        summary = _base_in(self._base)
        if self._scope is Scope.ALL:
            _add_shares(summary, self._own)
        else:
            _add_queues(summary, map(_decode_queue, queues))
        if self._scope in (Scope.OWN, Scope.SETTINGS):
            self._writer = self._writer if self._own else 0  # Only dead rows are left under that name.
            own = _decode_counters(self._own[0][1]) if self._own else _zero_like(summary.counters)
            for stage, total in zip(own.stages, summary.counters.stages, strict=False):
                stage.pace = total.pace
            summary.counters = own
            self._before = _counts(summary), dict(summary.by_priority), [stage.pace for stage in own.stages]
            self._teams_before = dict(summary.by_team), dict(summary.team_shares)
        self._summary = summary
        return summary

    def counters(self) -> Counters:
        total = self.summary().counters
        return _sum(total, [_decode_counters(share) for (share,) in self._rows(_ALL_COUNTERS, ())])

    def store(self) -> None:
        summary = self.summary()
        if self._scope is Scope.ALL:
            self._rows(_STORE_BASE, (_encode(summary),))
            return
        if self._scope is Scope.SETTINGS:
            base = _base_in(self._base)
            for stored, load in zip(base.loads, summary.loads, strict=True):
                stored.workers, stored.functions = load.workers, load.functions
                stored.held_by, stored.barred = load.held_by, load.barred
            self._rows(_STORE_BASE, (_encode(base),))
        if not self._own:  # A new name, because a row under the last may be on its way from a connection that broke.
            self._writer = int.from_bytes(os.urandom(7))
        share = _decode_queue(self._own[0][0]) if self._own else QueueShare([0] * len(self._before[0]))
        counts, by_priority, paces = self._before
        share.counts = [own + now - then for own, now, then in zip(share.counts, _counts(summary), counts, strict=True)]
        by_team, team_shares = self._teams_before
        _add_change(share.by_priority, by_priority, summary.by_priority)
        _add_change(share.by_team, by_team, summary.by_team)
        for team, own in summary.team_shares.items() - team_shares.items():
            share.team_shares[team] = summary.clock, own
        for position, stage in enumerate(summary.counters.stages):
            if stage.pace != paces[position]:
                share.paces[position] = summary.clock, stage.pace
        share.clock = summary.clock
        row = _encode(share), _encode(summary.counters), self._writer
        if self._own:
            self._rows(_STORE_OWN, (*row, self._own[0][2]))
        else:
            self._rows(_ADD_OWN, row)


def fold_silent(statements: Statements) -> None:
    """Keeps the rows as few as the writers that are at work."""
    if not statements.rows(f"{_SILENT} LIMIT 1"):
        return
    statements.begin()
    try:
        base, silent = statements.rows(_LOCK_BASE), statements.rows(_TAKE_SILENT)
        _add_shares(summary := _base_in(base[0][0]), silent)
        statements.rows(_STORE_BASE, (_encode(summary),))
        statements.commit()
    finally:
        statements.roll_back()


def queue_length(base: bytes, queues: Iterable[bytes], stage: int) -> int:
    """From the base row and QUEUES: how many records wait at a stage or are claimed there."""
    _add_queues(summary := _base_in(base), map(_decode_queue, queues))
    return summary.loads[stage].records if stage < len(summary.loads) else 0


def _base_in(content: bytes) -> Summary:
    return _decode_summary(content) if content else Summary()


def _counts(summary: Summary) -> list[int]:
    return [summary.inputs, *[count for load in summary.loads for count in (load.records, load.bytes, load.delayed)]]


def _zero_like(counters: Counters) -> Counters:
    return Counters([StageCounters(stage.name) for stage in counters.stages])


def _add_shares(summary: Summary, rows: Sequence[Any]) -> None:
    _add_queues(summary, [_decode_queue(queue) for queue, _ in rows])
    summary.counters = _sum(summary.counters, [_decode_counters(counters) for _, counters in rows])


def _add_queues(summary: Summary, shares: Iterable[QueueShare]) -> None:
    counts, paces, team_shares = [_counts(summary)], dict[int, tuple[float, float]](), list[tuple[Any, int]]()
    for share in shares:
        if len(share.counts) != len(counts[0]):
            continue  # It was written before any server had started, and counts nothing.
        counts.append(share.counts)
        summary.clock = max(summary.clock, share.clock)
        for priority, count in share.by_priority.items():
            add_count(summary.by_priority, priority, count)
        for team, count in share.by_team.items():
            add_count(summary.by_team, team, count)
        team_shares += zip(share.team_shares.values(), share.team_shares, strict=True)
        for stage, pace in share.paces.items():
            paces[stage] = max(pace, paces.get(stage, pace))
    summary.team_shares |= {team: own for (_, own), team in sorted(team_shares)}
    summary.inputs, *totals = map(sum, zip(*counts, strict=True))
    for stage, load in enumerate(summary.loads):
        load.records, load.bytes, load.delayed = totals[3 * stage : 3 * stage + 3]
    for stage, (_, seconds) in paces.items():
        summary.counters.stages[stage].pace = seconds


def _add_change(totals: dict[int, int], before: dict[int, int], after: dict[int, int]) -> None:
    for key in before.keys() | after.keys() if before != after else ():
        add_count(totals, key, after.get(key, 0) - before.get(key, 0))


def _sum(base: Counters, shares: Sequence[Counters]) -> Counters:
    """How busy a stage has been of late is the base's only while no share says anything about it."""
    stages = []
    for position, stage in enumerate(base.stages):
        own = [share.stages[position] for share in shares if len(share.stages) == len(base.stages)]
        is_outdated = any(share.recent_up for share in own)
        stages.append(sum(own, replace(stage, recent_busy=0.0, recent_up=0.0) if is_outdated else stage))
    jobs = [sum(counts) for counts in zip(base.jobs, *[share.jobs for share in shares], strict=True)]
    total = Counters(stages, jobs, sum([share.job_seconds for share in shares], base.job_seconds), dict(base.teams))
    total.webhooks = [sum(counts) for counts in zip(base.webhooks, *[share.webhooks for share in shares], strict=True)]
    for share in shares:
        total.teams |= {team: total.of_team(team) + own for team, own in share.teams.items()}
    return total
