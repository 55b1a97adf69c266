"""Gives each stage's workers threads in proportion to the work that they have lately done."""

import os

from pipeline.supervisor.children.process_pool import ProcessPool
from pipeline.supervisor.placement import cores

_SHARE_EVERY = 2.0
_BUSY_CORES = 0.25


class CoreSharing:
    def __init__(self, pool: ProcessPool) -> None:
        self._pool = pool
        self._shared_at = 0.0
        self._cpu_seen: dict[str, float] = {}

    def turn(self, now: float) -> None:
        pool = self._pool
        if now - self._shared_at < _SHARE_EVERY or not pool.workers or cores.operator_set_threads(os.environ):
            return
        seen, self._cpu_seen = self._cpu_seen, {}
        stages = list(pool.plan.config.stages.values())
        used = [0.0] * len(stages)
        serving = [(slot.stage or 0, slot.child) for slot in pool.workers if slot.child and slot.child.is_ready]
        for stage, child in serving:
            total = self._cpu_seen[child.name] = child.status.cpu_seconds
            used[stage] += (total - seen.get(child.name, total)) * stages[stage].ranks
        if sum(used) > _BUSY_CORES * (now - self._shared_at):
            counts = [max(1, len(pool.of_stage(stage)) * own.ranks) for stage, own in enumerate(stages)]
            threads = cores.share_cores(pool.cores, used, counts)
            for stage, child in serving:
                if not cores.operator_set_threads(dict(stages[stage].env)):
                    child.status.threads = threads[stage]
        self._shared_at = now
