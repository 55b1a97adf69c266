"""How many workers of a stage this machine could hold, from its devices, its cores and its free memory."""

import contextlib
import math
from collections.abc import Collection
from pathlib import Path

import psutil
from msgspec import Struct

from pipeline.core.config import StageConfig
from pipeline.supervisor.placement.cgroups import ROOT, own_groups, read

_MEMORY_MARGIN = 1.5
"""Loading a model takes more than keeping it, and other stages may be growing too."""
_CORE_SLACK = 0.25


class Usage(Struct, frozen=True):
    """Of one worker."""

    cores: float
    memory: int


def room(stage: StageConfig, workers: int, each: Usage, cores: int, free: int) -> tuple[int, str]:
    """The most workers, which is never fewer than it has, and what sets that limit."""
    limits = [(workers + int(free / (_MEMORY_MARGIN * max(each.memory, 1))), "free memory")]
    if each.cores > 0:
        limits.append((math.floor(cores / each.cores + _CORE_SLACK), "cores"))
    if stage.devices:  # The free memory of a GPU cannot be seen from here, so a new worker gets one of its own.
        limits.append((len(stage.devices) // stage.ranks, "devices"))
    most, limit = min(limits)
    return max(most, workers, stage.workers), limit


def memory_of(pids: Collection[int]) -> int:
    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            total += psutil.Process(pid).memory_info().rss
    return total


def free_memory(cgroups: Path = ROOT) -> int:
    """Within any cgroup's limit. The files that the kernel has cached and could drop count as free."""
    free = [psutil.virtual_memory().available]
    places = [(group, "memory.max", "memory.current", "inactive_file") for group in own_groups(cgroups)]
    places.append((cgroups / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"))
    for group, limit, used, cached in places:
        with contextlib.suppress(ValueError):
            figures = dict(map(str.split, read(group / "memory.stat").splitlines()))
            free.append(int(read(group / limit)) - int(read(group / used)) + int(figures.get(cached, 0)))
    return max(0, min(free))
