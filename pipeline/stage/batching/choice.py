"""How many records to take, and which. Pure functions of what is known and what is waiting."""

from collections.abc import Sequence
from itertools import accumulate
from math import ceil

from msgspec import Struct

from pipeline.core.backlog import BATCH_BYTES, Backlog
from pipeline.stage.batching.costs import Costs
from pipeline.stage.batching.formula import OVERHEAD
from pipeline.stage.batching.grouping import neighbours

SATURATED = 4096
"""The pressure of a queue that never empties."""

_FOLLOWERS = 8
"""Time lost now delays each waiting record, and about this many more for each that arrive before the queue clears."""
_OUTSIDE = 4 * OVERHEAD
"""The least time between a reply and the same caller's next record."""


class Plan(Struct, frozen=True):
    """What follows from the costs and the settings alone, worked out once for many batches."""

    costs: Costs
    most: int
    """No batch is larger."""
    size: int
    """The best batch size under a long queue."""
    fixed: bool
    """The size is configured: fill it as far as there are records."""
    groups_by_size: bool
    trivial: int
    """Up to this many records cost less than one more batch would."""


class Load(Struct, frozen=True, gc=False):
    """What the rest of the pipeline asks of this stage."""

    parts: int
    """The number of batches into which the records in circulation are best divided."""
    share: int
    """The records in each of those."""
    limiting: bool
    """This stage is the slowest, or nearly."""


def make_plan(costs: Costs, most: int, *, fixed: bool, timeout: float) -> Plan:
    seconds = costs.seconds
    if fixed:
        size = most
    else:
        most = min(most, costs.reach)
        while most > 1 and seconds[most] > timeout / 4:
            most -= 1
        size = best_count(seconds, most, SATURATED)
    known = min(most, costs.reach)
    trivial = next((count - 1 for count in range(1, known + 1) if seconds[count] > 2 * OVERHEAD), most)
    # Sorting must be able to save more than it costs.
    unpadded = costs.formula.fixed + costs.formula.per_input * min(size, known)
    padding = seconds[min(size, known)] / costs.corrections[min(size, known)] - unpadded
    groups = most > 1 and costs.formula.pads and padding > max(2 * OVERHEAD, 0.05 * unpadded)
    return Plan(costs, most, max(size, trivial), fixed, groups, trivial)


def delay(seconds: float, count: int, pressure: float) -> float:
    """In proportion to the mean time to finish `pressure` records in batches of `count` that take `seconds` each."""
    return seconds * (1 + pressure / count)


def best_count(seconds: Sequence[float], most: int, pressure: float) -> int:
    delays = [seconds[count] * (1 + pressure / count) for count in range(1, most + 1)]
    return delays.index(min(delays)) + 1


def fixed_cost(costs: Costs, count: int) -> float:
    """What one batch fewer saves, among batches of up to `count`."""
    seconds, count = costs.seconds, min(count, costs.reach)
    return seconds[1] - max(0.0, seconds[count] - seconds[1]) / max(1, count - 1)


def read_load(costs: Costs, backlog: Backlog, sequence: int, population: int, *, one_job: bool) -> Load:
    """Divide the records in circulation so that the stages, and this stage's workers, can all be busy at once.

    The other stages' costs are taken to vary with the batch size as this one's does. `one_job` says that the records
    return only when all of them are done, so that the time to fill and empty the pipeline counts.
    """
    paces = [pace / max(1, workers) for pace, workers in zip(backlog.paces, backlog.workers, strict=True)]
    slowest, workers = max(paces), max(1, backlog.workers[sequence])
    places = sum(backlog.paces) / slowest if slowest else workers
    best, parts = float("inf"), 1
    for tried in range(1, min(population, ceil(places)) + 1):
        count = ceil(population / tried)
        seconds = costs.seconds[min(count, costs.reach)] * max(1, count / costs.reach)
        if one_job:
            lap = seconds * (ceil(tried / workers) + places / workers - 1)
        else:
            lap = max(seconds * tried / workers, seconds * places / workers + _OUTSIDE)
        if lap < 0.98 * best:
            best, parts = lap, tried
    return Load(parts, ceil(population / parts), paces[sequence] >= 0.6 * slowest)


def room(plan: Plan, load: Load, waiting: int) -> int:
    """The most records that this batch may take. Only a limiting stage divides: its neighbours follow its batches."""
    return min(waiting, plan.most, load.share if load.limiting and not plan.fixed else waiting)


def pressure_of(load: Load, waiting: int) -> float:
    return min(SATURATED, _FOLLOWERS * waiting) if load.limiting else SATURATED


def pick(plan: Plan, backlog: Backlog, most: int, pressure: float) -> Sequence[int]:
    """The next batch, of at most `most` records: exactly so many if the size is fixed."""
    if plan.groups_by_size:
        return neighbours(plan.costs, backlog, most if plan.fixed else 1, most, pressure)
    return range(most if plan.fixed else best_count(plan.costs.seconds, most, pressure))


def within_bytes(take: Sequence[int], sizes: Sequence[int]) -> Sequence[int]:
    if sum(sizes) <= BATCH_BYTES:
        return take
    fitting = sum(total <= BATCH_BYTES for total in accumulate(sizes[position] for position in take))
    return take[: max(1, fitting)]
