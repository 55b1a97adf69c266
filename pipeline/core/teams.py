"""Defines a team, and the numbers by which the index knows it.

A record's stored priority holds its team's number above the priority that its caller gave. So each team's records are
one range of a stage's queue, parts inherit their team, and a job with no team is stored as if there were none.
"""

import hashlib
from collections.abc import Mapping

from msgspec import Struct

NO_TEAM = 0
"""The number for the jobs of plain `api_keys`, and of a server without keys."""
NO_TEAM_NAME = "default"

_PRIORITY_BITS = 12
_HALF = 1 << _PRIORITY_BITS - 1


class TeamRate(Struct, frozen=True):
    """A team may send all of a period's inputs at once."""

    inputs: float
    seconds: float


class Team(Struct, frozen=True):
    name: str
    number: int
    keys: tuple[str, ...] = ()
    share: float = 1.0
    queued: int | None = None
    rate_limit: TeamRate | None = None
    pipelines: tuple[str, ...] | None = None
    """With None, it may call them all."""

    def may_call(self, pipeline: str) -> bool:
        return self.pipelines is None or pipeline in self.pipelines


def plain_keys() -> Team:
    return Team(NO_TEAM_NAME, NO_TEAM)


def find_team(teams: Mapping[str, Team], number: int) -> Team | None:
    """None on a server without teams, and for a team that has been removed."""
    if teams and number == NO_TEAM:
        return plain_keys()
    return next((team for team in teams.values() if team.number == number), None)


def team_name(teams: Mapping[str, Team], number: int) -> str | None:
    """None on a server without teams. A team that has been removed leaves its jobs to the plain keys."""
    return (find_team(teams, number) or plain_keys()).name if teams else None


def number_for(name: str) -> int:
    """It follows from the name, so that every server on an index agrees on it without asking."""
    return 1 + int.from_bytes(hashlib.sha256(name.encode()).digest()[:6])


def stored_priority(team: int, priority: int) -> int:
    return (team << _PRIORITY_BITS) + priority


def team_of(priority: int) -> int:
    return priority + _HALF >> _PRIORITY_BITS


def priorities_of(team: int) -> tuple[int, int]:
    """The lowest and the highest that its records can be stored with."""
    return stored_priority(team, -_HALF), stored_priority(team, _HALF - 1)
