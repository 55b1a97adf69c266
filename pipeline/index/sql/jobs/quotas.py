"""Whether there is room for more inputs: under `limits.queued`, and in their team's `queued` and `rate_limit`.

A team's rate is one stored number, the time until which its inputs are paid for. That may lie one period ahead, so a
team can send a whole period's inputs at once. A larger job gets in when nothing is owed, and leaves a longer debt.
"""

from collections.abc import Iterable

from pipeline.core.jobs import QueueFull
from pipeline.core.teams import Team
from pipeline.index.sql.summary import add_count
from pipeline.index.sql.transaction import Transaction

_LOCK_RATE = """
INSERT INTO team_rates VALUES (?, -1e15) ON CONFLICT (team) DO UPDATE SET paid_until = team_rates.paid_until
RETURNING paid_until
"""
_ROUNDING = 1e-5


class Quotas:
    """It locks the rates of the teams that it is given."""

    def __init__(self, tx: Transaction, teams: Iterable[Team]) -> None:
        self._tx = tx
        limited = sorted({team.number for team in teams if team.rate_limit})
        self._paid_until = {number: tx.db.rows(_LOCK_RATE, (number,)) for number in limited}

    def take(self, inputs: int, team: Team | None, *, leaves_half: bool = False) -> QueueFull | None:
        """Counts the inputs in, unless they are refused."""
        summary = self._tx.summary
        if leaves_half and not self._leave_half(inputs, team):
            return QueueFull(0.0)
        if team is not None and (refusal := self._past_queued(inputs, team)):
            return refusal
        if inputs and (excess := summary.inputs + inputs - self._tx.db.config.limits.queued) > 0:
            return QueueFull(excess * self._slowest_pace())
        if team is not None:
            if refusal := self._pay(inputs, team):
                return refusal
            summary.counters.of_team(team.number).inputs += inputs
            if team.number:
                add_count(summary.by_team, team.number, inputs)
            if summary.team_shares.get(team.number, 1.0) != team.share:
                summary.team_shares[team.number] = team.share
        summary.inputs += inputs
        return None

    def _leave_half(self, inputs: int, team: Team | None) -> bool:
        """Whether half of each limit would stay free. Inputs that are more than that fit when it is wholly free."""
        tx = self._tx
        limits: list[tuple[float, float]] = [(tx.summary.inputs, tx.db.config.limits.queued)]
        if team is not None and team.queued is not None:
            limits.append((tx.summary.by_team.get(team.number, 0), team.queued))
        if team is not None and (rate := team.rate_limit) is not None:
            limits.append((self._owed(team) * rate.inputs / rate.seconds, rate.inputs))
        return all(not used or used + inputs <= limit / 2 for used, limit in limits)

    def _owed(self, team: Team) -> float:
        return max(0.0, float(self._paid_until[team.number][0][0]) - self._tx.now)

    def _past_queued(self, inputs: int, team: Team) -> QueueFull | None:
        summary = self._tx.summary
        if team.queued is None or (excess := summary.by_team.get(team.number, 0) + inputs - team.queued) <= 0:
            return None
        summary.counters.of_team(team.number).past_queued += 1
        quota = f"The team's queue is full: teams.{team.name}.queued allows {team.queued} unfinished inputs"
        return QueueFull(excess * self._slowest_pace(), quota)

    def _pay(self, inputs: int, team: Team) -> QueueFull | None:
        if (rate := team.rate_limit) is None:
            return None
        tx, price = self._tx, inputs * rate.seconds / rate.inputs
        owed = self._owed(team)
        if (wait := owed + min(price, rate.seconds) - rate.seconds) > _ROUNDING:
            tx.summary.counters.of_team(team.number).past_rate_limit += 1
            allowed = f"{rate.inputs:.15g} inputs in {rate.seconds:.15g} s"
            return QueueFull(wait, f"The team is sending too fast: teams.{team.name}.rate_limit allows {allowed}")
        self._paid_until[team.number] = [(paid_until := tx.now + owed + price,)]
        tx.db.rows("UPDATE team_rates SET paid_until = ? WHERE team = ?", (paid_until, team.number))
        return None

    def _slowest_pace(self) -> float:
        """The seconds that the slowest stage takes for an input."""
        tx = self._tx
        stages = zip(tx.summary.counters.stages, tx.summary.loads, tx.db.stages, strict=False)
        paces = [counters.pace / max(1, load.workers) / config.concurrency for counters, load, config in stages]
        rates = [config.rate_limit for config in tx.db.stages if config.rate_limit]
        return max(paces + [rate.seconds_each for rate in rates if not rate.counts_calls])
