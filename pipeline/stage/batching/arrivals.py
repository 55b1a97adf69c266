"""What arrives at a stage: how many records are in circulation, and what waiting for them has paid."""

from collections import deque

from pipeline.core.backlog import Backlog

_PEAK_BATCHES = 12
_IDLE = 1.0
_RUNGS = (0.04, 0.08, 0.14, 0.22, 0.32, 0.45, 0.6, 0.8)
"""The waits that are compared, as shares of the fixed cost that one batch fewer would save."""
_IMPATIENCE = 1.25
"""Waiting counts for more than its length, so that a wait which only breaks even is not made."""
_RAREST_TRIAL = 64


class Population:
    """The recent peak of records in the pipeline: with callers who wait for their answers, nearly all of theirs."""

    def __init__(self) -> None:
        self.size = 1
        self._rising = 1
        self._batches = 0
        self._recent: deque[int] = deque(maxlen=16)
        self._finished_at = float("-inf")
        self._just_left = 0
        self._reunions = 0
        self._since_reunion = 0

    def see(self, backlog: Backlog, now: float, *, last_stage: bool) -> None:
        if now - self._finished_at > _IDLE + self._lap(backlog):
            self.size = self._rising = 1
            self._finished_at = now
        present = backlog.unfinished
        # The batch that has just left the last stage is no longer counted, but it overlapped whatever was waiting.
        if last_stage and now - backlog.oldest_wait < self._finished_at:
            present += self._just_left
        self._just_left = 0
        self._rising = max(self._rising, present)
        self.size = max(self.size, present)

    def ran(self, count: int, now: float) -> None:
        self._recent.appendleft(count)
        self._just_left, self._finished_at = count, now
        self._batches += 1
        self._since_reunion += 1
        if self._batches == _PEAK_BATCHES:
            self.size, self._rising, self._batches = self._rising, 1, 0

    def due(self, parts: int) -> int:
        """The records that can come next, if the latest batches are the other parts."""
        return self.size - sum(list(self._recent)[: parts - 1])

    def moves_as_one(self, backlog: Backlog) -> bool:
        """Whether the records seem to be one job's.

        Separate callers, once divided, stay apart, but one job's inputs come back together. So divide them as if they
        were separate, and do so more rarely each time that they are all here again.
        """
        if len(backlog.sizes) < backlog.unfinished:
            return False
        self._reunions = self._reunions + 1 if self._since_reunion <= _PEAK_BATCHES else 1
        self._since_reunion = 0
        return self._reunions not in (1, 4, 16) and self._reunions % _RAREST_TRIAL != 0

    def _lap(self, backlog: Backlog) -> float:
        return self.size * sum(backlog.paces)


class Patience:
    """Learns how long to hold a part-filled batch. Each wait also shows what every shorter one would have gained."""

    def __init__(self) -> None:
        self.budget = 0.0
        """Seconds."""
        self._gains = [0.0] * len(_RUNGS)
        self._until_trial = 0
        self._trial_interval = 2
        self._trial = False
        self._began: float | None = None
        self._limit = 0.0
        self._saving = 0.0
        self._arrivals: list[tuple[float, int]] = []

    @property
    def waiting(self) -> bool:
        return self._began is not None

    def hold(self, waiting: int, saving: float, now: float) -> float:
        """Seconds more to hold `waiting` records; 0 to run them. `saving` is the fixed cost of a batch."""
        if self._began is not None and waiting < self._arrivals[-1][1]:
            self._began = None  # Another worker took them.
        if self._began is None:
            self._until_trial -= 1
            self._trial = self._until_trial < 0
            self._limit = _RUNGS[-1] if self._trial else self._best()
            if not self._limit:
                return 0.0
            self._began, self._saving, self._arrivals = now, saving, []
        self._arrivals.append((now - self._began, waiting))
        left = self._began + self._limit * self._saving - now
        if left > 1e-5:
            return left
        self._learn(filled=False)
        return 0.0

    def filled(self, count: int, now: float) -> None:
        """Ends a wait, because no more records are wanted."""
        if self._began is not None:
            self._arrivals.append((now - self._began, count))
            self._learn(filled=True)

    def _best(self) -> float:
        gain = max(self._gains)
        return _RUNGS[self._gains.index(gain)] if gain > 0 else 0.0

    def _learn(self, *, filled: bool) -> None:
        self._began = None
        first, ended = self._arrivals[0][1], self._arrivals[-1][0] / self._saving
        if ended > _RUNGS[-1] + 1:
            return  # The records went elsewhere, and this is a later arrival.
        rate = 0.4 if self._trial else 0.15
        for place, rung in enumerate(_RUNGS):
            if rung > self._limit and not filled:
                break
            gathered = max(count for at, count in self._arrivals if at <= rung * self._saving)
            gain = min(1.0, gathered / first - 1) - _IMPATIENCE * min(rung, ended)
            self._gains[place] += rate * (gain - self._gains[place])
        self.budget = self._best() * self._saving
        if self._trial:
            self._trial_interval = min(_RAREST_TRIAL, 2 * self._trial_interval)
            self._until_trial = self._trial_interval
        elif filled:
            self._trial_interval = 8
