"""How many records to take, and which. Pure functions of what is known and what is waiting."""

from collections.abc import Sequence
from itertools import accumulate
from math import ceil

from msgspec import Struct
from msgspec.structs import replace

from pipeline.core.backlog import BATCH_BYTES, Backlog
from pipeline.stage.batching.cost_fit import OVERHEAD
from pipeline.stage.batching.cost_model import Costs
from pipeline.stage.batching.size_grouping import neighbours

SATURATED = 4096
"""The pressure of a queue that never empties."""

_MOST_NOISE = 0.03
_LATER_ARRIVALS = 8
"""Time lost now delays each waiting record, and about this many more for each that arrive before the queue clears."""
_SIMILAR_PACE = 0.8
"""Paces swing with the size of the latest batches, so that those within this ratio count as equal."""
_CALLER_DELAY = 4 * OVERHEAD
"""The least time between a reply and the same caller's next record."""


class BatchPlan(Struct, frozen=True):
    """What follows from the costs and the settings alone, worked out once for many batches."""

    costs: Costs
    most: int
    """No batch is larger."""
    size: int
    """The best batch size under a long queue."""
    fixed: bool
    """The size is configured: fill it as far as there are records."""
    groups_by_size: bool
    most_cheap: int
    """Up to this many records cost less than one more batch would."""
    whole: int
    """Up to this many records are better run together than in halves, whatever their sizes."""

    def efficiency(self, count: int) -> float:
        """The rate in batches of `count`, as a share of the rate under a long queue."""
        usual, best = self.costs.usual, self.size
        return 1.0 if count >= best else count * usual(best) / (best * usual(count))


class PipelineLoad(Struct, frozen=True, gc=False):
    """What the rest of the pipeline asks of this stage."""

    concurrent_batches: float
    """How many batches the pipeline can work on at once, for each worker of this stage."""
    later: float
    """How many of those are at later stages."""
    parts: int
    """The number of batches into which the records in circulation are best divided."""
    share: int
    """The records in each of those."""
    limiting: bool
    """This stage is the slowest, or nearly."""
    paced: bool
    """An earlier stage is as slow, so that the next records cannot come much sooner than a batch here would end."""


def make_plan(costs: Costs, most: int, *, fixed: bool, timeout: float, overhead: float = OVERHEAD) -> BatchPlan:
    """`overhead` is what a batch costs outside the predictor on this machine."""
    seconds = costs.seconds
    if not fixed:
        most = min(most, costs.reach)
        while most > 1 and seconds[most] > timeout / 4:
            most -= 1
    known = min(most, costs.reach)
    most_cheap = next((count - 1 for count in range(1, known + 1) if seconds[count] > 2 * OVERHEAD), most)
    costs = replace(costs, seconds=[0.0, *(cost + overhead - OVERHEAD for cost in seconds[1:])])
    size = most if fixed else best_count(costs.seconds, most, SATURATED)
    known = min(size, known)
    # Sorting must be able to save more than it costs.
    unpadded = costs.formula.fixed + costs.formula.per_input * known
    padding = seconds[known] / costs.corrections[known] - unpadded
    groups = most > 1 and costs.formula.pads and padding > max(2 * OVERHEAD, 0.05 * unpadded)
    whole = next((count - 1 for count in range(2, known + 1) if _halves_pay(costs.seconds, count)), known)
    return BatchPlan(costs, most, max(size, most_cheap), fixed, groups, most_cheap, 0 if groups else whole)


def _halves_pay(seconds: Sequence[float], count: int) -> bool:
    half, pressure = count // 2, _LATER_ARRIVALS * count
    return delay(seconds[half], half, pressure) < delay(seconds[count], count, pressure)


def delay(seconds: float, count: int, pressure: float) -> float:
    """In proportion to the mean time to finish `pressure` records in batches of `count` that take `seconds` each."""
    return seconds * (1 + pressure / count)


def best_count(seconds: Sequence[float], most: int, pressure: float) -> int:
    delays = [seconds[count] * (1 + pressure / count) for count in range(1, most + 1)]
    return delays.index(min(delays)) + 1


def read_load(costs: Costs, backlog: Backlog, stage: int, population: int) -> PipelineLoad:
    """Divide the records in circulation so that the stages, and this stage's workers, can all be busy at once.

    The other stages' costs are taken to vary with the batch size as this one's does.
    """
    paces = [pace / max(1, workers) for pace, workers in zip(backlog.paces, backlog.workers, strict=True)]
    slow, workers = _SIMILAR_PACE * max(paces), max(1, backlog.workers[stage])
    busy = [count * min(1, pace / slow) if slow else 0 for pace, count in zip(paces, backlog.workers, strict=True)]
    concurrent_batches = max(workers, sum(busy))
    best, parts = float("inf"), 1
    for tried in range(1, min(population, ceil(concurrent_batches)) + 1):
        count = ceil(population / tried)
        seconds = costs.usual(count)
        cycle = max(seconds * tried / workers, seconds * concurrent_batches / workers + _CALLER_DELAY)
        if cycle < 0.98 * best:
            best, parts = cycle, tried
    own = paces[stage]
    paced = max(paces[:stage], default=0.0) > _SIMILAR_PACE * own
    return PipelineLoad(
        concurrent_batches / workers,
        sum(busy[stage + 1 :]) / workers,
        parts,
        ceil(population / parts),
        own >= _SIMILAR_PACE * slow,
        paced,
    )


def bounds(plan: BatchPlan, load: PipelineLoad, waiting: int, queued: int, lone_job: int) -> tuple[int, float]:
    """The most records that this batch may take, and the pressure under which to choose it.

    `lone_job` is the size of a job that has the pipeline to itself, or 0.
    """
    most = min(waiting, plan.most)
    if plan.fixed or not load.limiting:
        # A stage with time to spare follows the batches of the slow one, and does not break them up.
        return most, SATURATED
    if lone_job:
        # Its time is that of all its batches here, and of one more at each other stage.
        seconds = plan.costs.seconds
        times = [
            seconds[count] * (ceil(lone_job / count) + load.concurrent_batches - 1) for count in range(1, most + 1)
        ]
        return times.index(min(times)) + 1, SATURATED
    return most if load.paced else min(most, load.share), min(SATURATED, _LATER_ARRIVALS * queued)


def worth_awaiting(plan: BatchPlan, load: PipelineLoad, due: int) -> int:
    """The batch to wait for, if `due` of the records in circulation can be here soon."""
    most = min(plan.size, plan.costs.reach, load.share, due)
    if plan.fixed or most <= 1:
        return most
    return best_count(plan.costs.seconds, most, _LATER_ARRIVALS * most)


def worth_merging(plan: BatchPlan, load: PipelineLoad, waiting: int, population: int) -> int:
    """The batch that `waiting` records should grow to, if they are a group too many; 0 if joining saves nothing."""
    # One group may be with its callers, and uncounted.
    wanted = min(plan.size, ceil((population + waiting) / ceil(load.concurrent_batches)))
    if load.concurrent_batches < 1.5 or wanted <= waiting:
        return 0
    usual = plan.costs.usual
    return wanted if usual(wanted) < 0.8 * (usual(waiting) + usual(wanted - waiting)) else 0


def select_batch(plan: BatchPlan, backlog: Backlog, most: int, pressure: float) -> Sequence[int]:
    """The next batch, of at most `most` records: exactly so many if the size is fixed."""
    if plan.groups_by_size:
        return neighbours(plan.costs, backlog, most if plan.fixed else 1, min(most, len(backlog.sizes)), pressure)
    return range(most if plan.fixed else _rounded_up(plan.costs, best_count(plan.costs.seconds, most, pressure), most))


def _rounded_up(costs: Costs, best: int, most: int) -> int:
    """A slightly larger count that measures about as well, so that noise holds no batch below the top of a step."""
    bar = costs.seconds[best] / best * (1 + min(costs.noise, _MOST_NOISE))
    near = [count for count in costs.trusted if best < count <= min(most, best + best // 8)]
    return max([count for count in near if costs.seconds[count] / count <= bar], default=best)


def within_bytes(take: Sequence[int], sizes: Sequence[int]) -> Sequence[int]:
    if sum(sizes) <= BATCH_BYTES:
        return take
    fitting = sum(total <= BATCH_BYTES for total in accumulate(sizes[position] for position in take))
    return take[: max(1, fitting)]
