"""What arrives at a stage: how many records are in circulation, and what waiting for them has paid."""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from math import log

from pipeline.core.backlog import Backlog
from pipeline.stage.batching.formula import OVERHEAD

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
        self._recent: deque[tuple[int, float, float]] = deque(maxlen=8)
        self._seen_at = self._finished_at = float("-inf")
        self._just_left = 0
        self._reunited = 0
        self._reunions = 0
        self._since_reunion = 0

    def see(self, backlog: Backlog, now: float, *, last_stage: bool) -> None:
        if now - max(self._seen_at, self._finished_at) > _IDLE + self.size * sum(backlog.paces):
            self.size = self._rising = 1
        self._seen_at = now
        present = backlog.unfinished
        # The batch that has just left the last stage is no longer counted, but it overlapped whatever was waiting.
        if last_stage and self.found_busy(backlog, now):
            present += self._just_left
        self._just_left = 0
        self._rising = max(self._rising, present)
        self.size = max(self.size, present)

    def found_busy(self, backlog: Backlog, now: float) -> bool:
        """Whether the oldest record came before this worker's last batch had ended."""
        return now - backlog.oldest_wait < self._finished_at

    def ran(self, count: int, seconds: float, now: float) -> None:
        self._recent.appendleft((count, seconds, now))
        self._just_left, self._finished_at = count, now
        self._batches += 1
        self._since_reunion += count
        if self._batches == _PEAK_BATCHES:
            self.size, self._rising, self._batches = self._rising, 1, 0

    def downstream(self, later: float, now: float) -> int:
        """The records that left here too lately to be back soon, if later stages take `later` times as long."""
        return sum(count for count, seconds, left in self._recent if now - left < (later - 0.5) * seconds)

    def lone_job(self, backlog: Backlog) -> int:
        """The size of the job that seems to have the pipeline to itself, or 0.

        Separate callers, once divided, stay apart, but one job's inputs come back together. So treat them as separate
        at first, and more rarely each time that they are all here again.
        """
        if len(backlog.sizes) >= backlog.unfinished:
            self._reunions = self._reunions + 1 if self._since_reunion <= 2 * self._reunited else 1
            self._reunited, self._since_reunion = backlog.unfinished, 0
        testing = self._reunions in (1, 4, 16) or self._reunions % _RAREST_TRIAL == 0
        joined = backlog.unfinished > self._reunited or self._since_reunion >= self._reunited
        return 0 if testing or joined else self._reunited


class Patience:
    """Learns how long to hold a part-filled batch. Each wait also shows what every shorter one would have gained."""

    def __init__(self) -> None:
        self.budget = 0.0
        """Seconds."""
        self._steps = [0.0] * len(_RUNGS)
        """What each rung has gained over the one before. Totals would not compare: the longer see fewer waits."""
        self._until_trial = 0
        self._trial_interval = 2
        self._trial = False
        self._began: float | None = None
        self._limit = 0.0
        self._break_even = 0.0
        self._saving = 0.0
        self._seconds: Sequence[float] = ()
        self._arrivals: list[tuple[float, int]] = []

    def hold(self, waiting: int, wanted: int, seconds: Sequence[float], now: float) -> float:
        """Seconds more to hold `waiting` records in the hope of `wanted`; 0 to run them. `seconds` is by count."""
        if self._began is not None and waiting < self._arrivals[-1][1]:
            self._began = None  # Another worker took them.
        if self._began is None and not self._begin(waiting, min(wanted, len(seconds) - 1), seconds, now):
            return 0.0
        assert self._began is not None
        self._arrivals.append((now - self._began, waiting))
        left = self._began + min(self._limit, self._break_even) * self._saving - now
        if left > 1e-5:
            return left
        self._learn(filled=False)
        return 0.0

    def filled(self, count: int, now: float) -> None:
        """Ends a wait, because no more records are wanted."""
        if self._began is not None:
            self._arrivals.append((now - self._began, count))
            self._learn(filled=True)

    def _begin(self, waiting: int, wanted: int, seconds: Sequence[float], now: float) -> bool:
        if waiting >= wanted:
            return False
        saving = seconds[1] - max(0.0, seconds[wanted] - seconds[1]) / (wanted - 1)
        if saving < 3 * OVERHEAD:
            return False
        # Past this, even the whole batch that is hoped for would not make up for the wait.
        self._break_even = (seconds[waiting] * wanted / waiting - seconds[wanted]) / _IMPATIENCE / saving
        if self._break_even < _RUNGS[0]:
            return False
        self._until_trial -= 1
        self._trial = self._until_trial < 0 and self._break_even > _RUNGS[-3]
        self._limit = _RUNGS[-1] if self._trial else self._best()
        if self._limit:
            self._began, self._seconds, self._saving, self._arrivals = now, seconds, saving, []
        return bool(self._limit)

    def _best(self) -> float:
        """The longest of equals: a wait ends anyway when the batch is full, and a short one may cut it in two."""
        gains = list(accumulate(self._steps))
        best = max(gains)
        if best <= 0:
            return 0.0
        return max(rung for rung, gain in zip(_RUNGS, gains, strict=True) if gain > best - 0.005)

    def _rate(self, count: int, waited: float) -> float:
        count = min(count, len(self._seconds) - 1)
        return count / (self._seconds[count] + _IMPATIENCE * waited * self._saving)

    def _learn(self, *, filled: bool) -> None:
        self._began = None
        first, ended = self._arrivals[0][1], self._arrivals[-1][0] / self._saving
        if ended > _RUNGS[-1] + 1:
            return  # The records went elsewhere, and this is a later arrival.
        weight = 0.3 if self._trial else 0.1
        alone = before = peak = self._rate(first, 0.0)
        peak_rung = 0.0
        for place, rung in enumerate(_RUNGS):
            if rung > self._limit and not filled and self._break_even > self._limit:
                break
            gathered = max(count for at, count in self._arrivals if at <= rung * self._saving)
            after = self._rate(gathered, min(rung, ended))
            self._steps[place] += weight * (log(after / before) - self._steps[place])
            before = after
            if after > peak:
                peak, peak_rung = after, rung
        self.budget = self._best() * self._saving
        if self._trial and peak > 1.3 * alone and self._best() < peak_rung:
            # It paid well, but is not yet believed.
            self._trial_interval, self._until_trial = 2, 0
        elif self._trial:
            self._trial_interval = self._until_trial = min(_RAREST_TRIAL, 2 * self._trial_interval)
