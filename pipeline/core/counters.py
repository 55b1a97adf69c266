"""Defines the counters behind the metrics. They are stored, so a field or a bucket changes only with the format."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from operator import add
from typing import Literal

from msgspec import Struct, field

from pipeline.core.records import Worker
from pipeline.core.states import Cause, State

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 3600.0)
SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
WEBHOOK_OUTCOMES = ("delivered", "failed", "given_up")

_RECENT_SECONDS = 10.0


class Histogram(Struct, array_like=True, gc=False):
    counts: list[int]
    """One for each bound and one for all above them; not cumulative."""
    sum: float = 0.0

    def add(self, bounds: Sequence[float], values: Sequence[float]) -> None:
        counts = self.counts
        if len(values) > 2 and (first := bisect_left(bounds, min(values))) == bisect_left(bounds, max(values)):
            counts[first] += len(values)
        else:
            for value in values:
                counts[bisect_left(bounds, value)] += 1
        self.sum += sum(values)

    def add_one(self, bounds: Sequence[float], value: float) -> None:
        self.counts[bisect_left(bounds, value)] += 1
        self.sum += value

    def __add__(self, other: "Histogram") -> "Histogram":
        return Histogram(list(map(add, self.counts, other.counts)), self.sum + other.sum)


def _seconds() -> Histogram:
    return Histogram([0] * (len(SECONDS) + 1))


def _by_state() -> list[int]:
    return [0] * (State.CANCELLED + 1)


class StageCounters(Struct, array_like=True, gc=False):
    name: str
    records: list[int] = field(default_factory=_by_state)
    """Records that have left the stage, by state; one that moved on counts as succeeded."""
    queue_wait: Histogram = field(default_factory=_seconds)
    batch_seconds: Histogram = field(default_factory=_seconds)
    batch_size: Histogram = field(default_factory=lambda: Histogram([0] * (len(SIZES) + 1)))
    up_seconds: float = 0.0
    restarts: dict[str, int] = field(default_factory=dict)
    recent_busy: float = 0.0
    recent_up: float = 0.0
    pace: float = 0.0
    """Recent seconds per record."""
    invalid: int = 0
    """Those of the failed records that were their callers' mistakes."""

    @property
    def utilisation(self) -> float:
        return min(1.0, self.recent_busy / self.recent_up) if self.recent_up else 0.0

    def add_up_time(self, seconds: float, workers: int) -> None:
        fade = math.exp(-seconds / (_RECENT_SECONDS * max(1, workers)))
        self.up_seconds += seconds
        self.recent_up = self.recent_up * fade + seconds
        self.recent_busy *= fade

    def __add__(self, other: "StageCounters") -> "StageCounters":
        """Two writers' shares together, with this one's pace."""
        return StageCounters(
            self.name,
            list(map(add, self.records, other.records)),
            self.queue_wait + other.queue_wait,
            self.batch_seconds + other.batch_seconds,
            self.batch_size + other.batch_size,
            self.up_seconds + other.up_seconds,
            dict(Counter(self.restarts) + Counter(other.restarts)),
            self.recent_busy + other.recent_busy,
            self.recent_up + other.recent_up,
            self.pace,
            self.invalid + other.invalid,
        )

    def restarts_by_reason(self) -> dict[str, int]:
        return {cause.value: self.restarts.get(cause, 0) for cause in Cause if cause is not Cause.SERVER_DIED}

    def add_batch(self, waits: Sequence[float], seconds: float) -> None:
        self.queue_wait.add(SECONDS, waits)
        self.batch_size.add_one(SIZES, len(waits))
        self.batch_seconds.add_one(SECONDS, seconds)
        self.recent_busy += seconds
        pace = seconds / len(waits)
        self.pace = 0.8 * self.pace + 0.2 * pace if self.pace else pace


class TeamCounters(Struct, array_like=True, gc=False):
    inputs: int = 0
    """Those that were accepted, or reopened by a retry."""
    jobs: list[int] = field(default_factory=_by_state)
    busy_seconds: float = 0.0
    """Each call's time is shared evenly among its records."""
    past_queued: int = 0
    """Jobs that were refused, by the setting that refused them."""
    past_rate_limit: int = 0

    def __add__(self, other: "TeamCounters") -> "TeamCounters":
        return TeamCounters(
            self.inputs + other.inputs,
            list(map(add, self.jobs, other.jobs)),
            self.busy_seconds + other.busy_seconds,
            self.past_queued + other.past_queued,
            self.past_rate_limit + other.past_rate_limit,
        )


class Counters(Struct, array_like=True, gc=False):
    stages: list[StageCounters] = field(default_factory=list)
    jobs: list[int] = field(default_factory=_by_state)
    job_seconds: Histogram = field(default_factory=_seconds)
    teams: dict[int, TeamCounters] = field(default_factory=dict)
    """By the team's number. Of the plain keys only the inputs are here, and the rest is what no team has used."""
    webhooks: list[int] = field(default_factory=lambda: [0] * len(WEBHOOK_OUTCOMES))
    """Tries, by their outcome."""

    def of_team(self, team: int) -> TeamCounters:
        return self.teams.get(team) or self.teams.setdefault(team, TeamCounters())


class JobTimes(Struct, frozen=True):
    """One reading of how long jobs took. It is not stored."""

    histogram: Histogram
    """Counts all the jobs that have ever ended."""
    sample: Sequence[float]
    """The exact seconds of those that ended since the last reading and are still kept, or of an even share."""
    until: float
    """Where the next reading starts, on the index's clock."""


class StageSnapshot(Struct, frozen=True):
    counters: StageCounters
    waiting: int
    running: int
    oldest_seconds: float
    workers: Sequence[Worker]
    busy: Collection[str]
    """The names of the workers that hold a batch."""
    delayed: int = 0
    """Those of the waiting records that a `Retry` has put back, and that are not due yet."""

    def state_of(self, worker: Worker) -> Literal["loading", "idle", "busy"]:
        return "loading" if worker.state == "loading" else "busy" if worker.name in self.busy else "idle"


class Snapshot(Struct, frozen=True):
    counters: Counters
    stages: Sequence[StageSnapshot]
    unfinished: Mapping[int, int] = {}
    """Inputs, by their team's number."""
