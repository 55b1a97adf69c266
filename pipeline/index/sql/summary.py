"""The counts that every transaction keeps up, so that nobody has to count rows.

SQLite stores the summary as one row. PostgreSQL stores each writer's share in a row of its own, and adds them up.
"""

import struct
from collections.abc import Collection

from msgspec import Struct, field

from pipeline.core.backlog import Offer
from pipeline.core.counters import Counters
from pipeline.core.jobs import UnknownFunction
from pipeline.core.records import FIRST_PART
from pipeline.core.teams import NO_TEAM


class OpenOffer(Struct, array_like=True, gc=False):
    """An idle worker's offer, and the number for the claim that takes it up."""

    worker: str
    number: int
    offer: Offer


class StageLoad(Struct, array_like=True, gc=False):
    """A stage's open records, held ones included, and its ready workers."""

    records: int = 0
    bytes: int = 0
    workers: int = 0
    open_offer: OpenOffer | None = None
    functions: tuple[str, ...] | None = None
    """Its named functions, once a worker of this server has loaded."""
    delayed: int = 0
    """These are in none of the other counts, so they hold back no stage and stand ahead of no job."""
    held_by: str | None = None
    """The supervisor that keeps every worker from claiming here, for a reload `--together`."""
    barred: tuple[str, ...] = ()
    """The versions whose workers may not claim."""


class Claim(Struct, array_like=True, gc=False):
    stage: int
    taken: int
    """How many records it began with: a cancel takes ids out, but the worker still runs them."""
    records: bytes
    """Their ids, as little-endian 64-bit numbers, which other transactions carry along without decoding."""
    is_dispatched: bool = False

    @classmethod
    def of(cls, stage: int, ids: Collection[int], *, is_dispatched: bool = False) -> "Claim":
        return cls(stage, len(ids), struct.pack(f"<{len(ids)}q", *ids), is_dispatched)

    def ids(self) -> tuple[int, ...]:
        return unpacked_ids(self.records)


def unpacked_ids(packed: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(packed) // 8}q", packed)


class Summary(Struct, array_like=True, gc=False):
    next_id: int = 1
    next_part: int = FIRST_PART
    inputs: int = 0
    """Those that have not ended. A split one counts once."""
    stage_list: int = 0
    clock: float = 0.0
    """The index's clock at the last write, from which the next server goes on."""
    clock_offset: float = 0.0
    """The index's clock less the machine's monotonic one."""
    loads: list[StageLoad] = field(default_factory=list)
    by_priority: dict[int, int] = field(default_factory=dict)
    """The first stage's open records by priority, for queue positions."""
    leases: dict[str, dict[int, Claim]] = field(default_factory=dict)
    """Each worker that may claim, with its claims by number. Like the two ids, this is used by SQLite alone."""
    counters: Counters = field(default_factory=Counters)
    by_team: dict[int, int] = field(default_factory=dict)
    """Those of the `inputs` that are a team's, by its number. The rest belong to the plain keys."""
    team_shares: dict[int, float] = field(default_factory=dict)
    """Each team's `share` as it was for its last job, unless it has always been 1. Workers know no teams."""

    def unfinished_by_team(self) -> dict[int, int]:
        plain = self.inputs - sum(self.by_team.values())
        return {NO_TEAM: plain, **self.by_team} if plain else dict(self.by_team)

    @property
    def unfinished(self) -> int:
        return sum([load.records for load in self.loads])

    def lacks(self, function: str) -> UnknownFunction | bool:
        """False if a stage defines it, and True while that cannot be known."""
        known = sorted({name for load in self.loads for name in load.functions or ()})
        if function in known:
            return False
        return any(load.functions is None for load in self.loads) or UnknownFunction(function, known)

    def count(self, stage: int, priority: int, records: int, size: int) -> None:
        """Notes that records came to a stage or, with negative numbers, left it."""
        load = self.loads[stage]
        load.records += records
        load.bytes += size
        if stage == 0:
            add_count(self.by_priority, priority, records)


def add_count(counts: dict[int, int], key: int, count: int) -> None:
    """It keeps no zero."""
    if total := counts.get(key, 0) + count:
        counts[key] = total
    else:
        counts.pop(key, None)
