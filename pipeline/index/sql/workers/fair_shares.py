"""The order in which a stage takes the records of several teams: stride scheduling.

Each team has a *pass*, which grows by one over its share for each of its records that is taken. The team with the
lowest pass is next. One that comes back from having no work starts level with the others, so nothing is saved up.

Every handle keeps passes of its own. Workers that are each fair are fair together, so nothing needs to be stored.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import Any

from pipeline.core.counters import Counters
from pipeline.core.records import Record
from pipeline.core.teams import team_of


class FairShares:
    """For one stage. Its rows are those of `Claims.waiting`."""

    def __init__(self) -> None:
        self._passes: dict[int, float] = {}
        self._level = 0.0
        """The lowest pass among the teams that were waiting."""
        self._waiting: set[int] = set()
        self._shares: Mapping[int, float] = {}

    def merge(self, rows: Sequence[Any], shares: Mapping[int, float], most: int) -> list[Any]:
        """The first `most` rows in their fair order. Each team's must come together, in their own order."""
        fronts = {team: list(own) for team, own in groupby(rows, lambda row: team_of(row[2]))}
        passes, stayed, self._shares = self._passes, self._waiting & fronts.keys(), shares
        self._level = min([passes[team] for team in stayed] or [max(passes.values(), default=0.0)])
        self._passes = {team: own for team, own in passes.items() if own > self._level}
        self._passes |= {team: self._passes.get(team, self._level) for team in fronts}
        self._waiting = set(fronts)
        turns = [self._turns(team, own, team in stayed) for team, own in fronts.items()]
        return [turn[-1] for turn in islice(heapq.merge(*turns), most)]

    def charge(self, rows: Iterable[Any]) -> None:
        for team, count in Counter(team_of(row[2]) for row in rows).items():
            self._passes[team] += count / self._shares.get(team, 1.0)

    def charge_alone(self, rows: Sequence[Any]) -> None:
        """For the only team that has work. Once it has caught up with the others, there is nothing to remember."""
        if self._passes:
            team = team_of(rows[0][2])
            own = self._passes.get(team, self._level) + len(rows) / self._shares.get(team, 1.0)
            is_behind = own < max(self._passes.values())
            self._passes, self._waiting = (self._passes | {team: own}, {team}) if is_behind else ({}, set())

    def _turns(self, team: int, rows: Sequence[Any], has_stayed: bool) -> Iterator[tuple[float, bool, int, Any]]:
        """Of two that are level, the team that has just come goes first, or else the one that has less waiting."""
        start, stride = self._passes[team], 1 / self._shares.get(team, 1.0)
        return ((start + place * stride, has_stayed, len(rows), row) for place, row in enumerate(rows))


def count_urgent(priorities: Sequence[int]) -> int:
    """How many, from the front, have the highest priority of their own teams."""
    highest: dict[int, int] = {}
    lower = (at for at, own in enumerate(priorities) if highest.setdefault(team_of(own), own) != own)
    return next(lower, len(priorities))


def count_time(counters: Counters, records: Sequence[Record], seconds: float) -> None:
    priorities = [record.priority for record in records]
    for priority, count in Counter(priorities).items() if team_of(max(priorities)) else ():
        if team := team_of(priority):
            counters.of_team(team).busy_seconds += seconds * count / len(records)
