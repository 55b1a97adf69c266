"""A remote worker's chooser. It runs beside the index, and learns from the worker's reports."""

import math
import time

from pipeline.core.backlog import Backlog, Choice
from pipeline.core.config import StageConfig
from pipeline.core.records import Batch, Report, is_output, leaves
from pipeline.core.values import length
from pipeline.stage.batching.batchers import Batchers

_WORTH_HIDING = 0.05
"""A wait for the network that is a smaller share of a call is not worth a batch that no other worker can have."""


class Mirror:
    offer = None

    def __init__(self, config: StageConfig, stage: int, profile: str | None) -> None:
        self._batchers = Batchers(config, stage, profile)
        self._call: float | None = None
        self._delay: float | None = None

    @property
    def window(self) -> int:
        return self._batchers.window

    @property
    def ahead(self) -> int:
        """How many batches must be on their way, beyond the one that runs, for the worker never to wait."""
        if self._call is None or self._delay is None or self._delay < _WORTH_HIDING * self._call:
            return 0
        return math.ceil(self._delay / max(self._call, 1e-4))

    def choose(self, backlog: Backlog, now: float) -> Choice:
        return self._batchers.choose(backlog, now)

    def profile(self) -> str:
        return self._batchers.profile()

    def learn(self, batch: Batch, report: Report, away: float | None) -> None:
        """`away` is the time from sending the batch to committing it, unless it had to wait behind another."""
        batcher, seconds = self._batchers.of(batch.function), report.seconds
        if report.too_many:
            batcher.lower_ceiling(report.too_many)
        elif seconds and all(outcome is None or is_output(outcome) for outcome in report.outcomes):
            output_bytes = sum(map(length, leaves(report.outcomes)))
            batcher.observe([record.size for record in batch.records], seconds, output_bytes, time.monotonic())
        self._call = _blend(self._call, seconds)
        if away is not None:
            self._delay = _blend(self._delay, max(0.0, away - seconds))


def _blend(before: float | None, value: float) -> float:
    return value if before is None else 0.75 * before + 0.25 * value
