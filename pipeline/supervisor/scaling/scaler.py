"""Measures a pipeline's stages, and gives each the workers that `decision.py` wants for it."""

import contextlib
import os
import selectors
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from pipeline.core.counters import Snapshot, StageSnapshot
from pipeline.supervisor.children.child import Child
from pipeline.supervisor.children.process_pool import ProcessPool
from pipeline.supervisor.children.slot import Slot
from pipeline.supervisor.maintenance import MaintenanceThread
from pipeline.supervisor.reporting.log import Log
from pipeline.supervisor.scaling import capacity, decision
from pipeline.supervisor.scaling.decision import Limits, Reading, State
from pipeline.supervisor.supervisor import QUICK_TICK, TICK

_READ_EVERY = 0.35
_LONGEST_HURRY = 1.0


class Scaler:
    def __init__(
        self,
        pool: ProcessPool,
        maintenance: MaintenanceThread,
        selector: selectors.BaseSelector,
        stop_child: Callable[[Child], None],
        log: Log,
    ) -> None:
        self._pool = pool
        self._maintenance = maintenance
        self._selector = selector
        self._stop_child = stop_child
        self._log = log
        self._names, self._stages = list(pool.plan.config.stages), list(pool.plan.config.stages.values())
        self._limits = {
            at: Limits(max(1, stage.workers), stage.most_workers, stage.unload_after)
            for at, stage in enumerate(self._stages if maintenance.tasks.snapshot else ())
            if stage.most_workers > stage.workers or stage.unload_after is not None
        }
        self._states = {at: State(limits.least) for at, limits in self._limits.items()}
        self._cpu_seen: dict[int, tuple[float, dict[str, float]]] = {}
        self._told_of_limit: dict[int, tuple[int, str]] = {}
        self._listening: set[int] = set()
        self._read: tuple[float, Snapshot] | None = None
        """The maintenance thread leaves it here."""
        self._read_at = self._used_at = self._woken_at = 0.0
        if self._limits:
            maintenance.observe = self._observe

    @property
    def wanted(self) -> dict[str, int]:
        return {self._names[at]: state.wanted for at, state in self._states.items()}

    @property
    def on_demand(self) -> tuple[str, ...]:
        """The stages that may be unloaded, and that loaded when they last tried."""
        return tuple(
            self._names[at]
            for at, limits in self._limits.items()
            if limits.unload_after is not None
            and (at in self._pool.start_seconds or not self._stages[at].workers)
            and not any(slot.resumes and slot.deaths for slot in self._pool.of_stage(at))
        )

    def turn(self, now: float, *, only_wakes: bool) -> float:
        """Returns the most seconds until the next turn."""
        if (read := self._read) is not None and read[0] != self._used_at:
            self._used_at, snapshot = read
            for at, state in self._states.items():
                if not (only_wakes and state.wanted):
                    self._scale(at, snapshot.stages[at])
            is_unloaded = len(self._states) == len(self._stages) and not any(self.wanted.values())
            self._set_resting(is_unloaded and not snapshot.unfinished and not self._pool.slots)
        elif self._pool.slots:
            self._set_resting(False)
        return QUICK_TICK / 4 if self._used_at < self._woken_at > now - _LONGEST_HURRY else TICK

    def give_up(self, slot: Slot) -> None:
        """For one on trial, whose worker could not load."""
        at = slot.stage
        assert at is not None
        self._pool.remove([slot])
        before = self._states[at]
        workers = max(self._limits[at].least, before.trial.workers if before.trial else before.wanted - 1)
        self._adopt(at, decision.refuse_growth(before, workers, time.monotonic(), "a new worker could not load"))

    def close(self) -> None:
        for at in list(self._listening):
            self._listen(at, False)

    def _observe(self) -> None:
        """On the maintenance thread."""
        if (now := time.monotonic()) - self._read_at >= _READ_EVERY or self._woken_at > self._read_at:
            assert self._maintenance.tasks.snapshot is not None
            self._read_at = now
            self._read = now, self._maintenance.tasks.snapshot()

    def _scale(self, at: int, stage: StageSnapshot) -> None:
        pool, config = self._pool, self._stages[at]
        is_loading = pool.incoming or not all(slot.first_ready for slot in pool.workers)
        if is_loading and config.workers and self._states[at].wanted:
            # Loading and measuring at the start, or in a reload, must not count as time without work.
            self._states[at] = replace(self._states[at], last=None)
            return
        if pool.of_stage(at) and not self._states[at].wanted:  # A reload has loaded it.
            self._states[at] = State(self._limits[at].least)
        loaded = [worker for worker in stage.workers if worker.state == "ready"]
        others = sum(worker.is_remote or worker.supervisor != pool.plan.lock.name for worker in loaded)
        room = self._room(at, stage.waiting)
        reading = Reading(
            time=self._used_at,
            workers=len(loaded),
            waiting=stage.waiting - stage.delayed,
            unfinished=stage.waiting + stage.running,
            busy_workers=sum(worker.name in stage.busy for worker in loaded),
            batch_size=max([worker.batch_size or 1 for worker in loaded], default=1),
            concurrency=config.concurrency,
            records=sum(stage.counters.records),
            batches=sum(stage.counters.batch_size.counts),
            busy_seconds=stage.counters.batch_seconds.sum,
            start_seconds=pool.start_seconds.get(at, max([one.load_seconds or 0.0 for one in loaded], default=0.0)),
            room=None if room is None else room + others,
        )
        self._adopt(at, decision.decide(self._limits[at], self._states[at], reading))
        if config.workers:
            wanted = self._states[at].wanted
            count = wanted and max(config.workers, wanted - others)
            for slot in pool.resize(at, count if room is None else min(count, room)):
                if slot.child:
                    self._stop_child(slot.child)
        self._listen(at, not (self._states[at].wanted or stage.workers))

    def _adopt(self, at: int, state: State) -> None:
        before, self._states[at] = self._states[at].wanted, state
        if state.wanted != before:
            verb = "scaling" if self._stages[at].workers else "asking to scale"
            self._log.write(self._names[at], f"{verb} from {before} to {state.wanted} workers: {state.reason}")

    def _room(self, at: int, waiting: int) -> int | None:
        """None where it does not matter. A stage that is left to others is placed by them."""
        config, slots = self._stages[at], self._pool.of_stage(at)
        children = [slot.child for slot in slots if slot.child and slot.child.is_ready]
        if not (waiting and children and len(slots) < config.most_workers):
            self._cpu_seen.pop(at, None)
            return None
        totals = {child.name: child.status.cpu_seconds for child in children}
        since, before = self._cpu_seen.get(at, (0.0, {}))
        if before.keys() != totals.keys():
            since, before = self._cpu_seen[at] = self._used_at, totals
        used = (sum(totals.values()) - sum(before.values())) / max(self._used_at - since, _READ_EVERY)
        memory = max(capacity.memory_of(child.group.pids) for child in children[:4])
        each = capacity.Usage(used * config.ranks / len(children), memory)
        most, limit = found = capacity.room(config, len(slots), each, self._pool.cores, capacity.free_memory())
        is_held_back = most == len(slots) and self._states[at].measuring_from and self._states[at].queue_since
        if is_held_back and self._told_of_limit.get(at) != found:
            self._told_of_limit[at] = found
            self._log.write(self._names[at], f"staying at {most} workers: there is no room for more in its {limit}")
        return most

    def _listen(self, at: int, is_wanted: bool) -> None:
        """It registers anew each time, since the descriptor may have become another pipe's."""
        if at in self._listening:
            self._listening.remove(at)
            self._selector.unregister(self._maintenance.tasks.wakeups[at])
        if is_wanted:
            self._listening.add(at)
            descriptor = self._maintenance.tasks.wakeups[at]
            self._selector.register(descriptor, selectors.EVENT_READ, partial(self._on_wakeup, descriptor))

    def _on_wakeup(self, descriptor: int) -> bool:
        with contextlib.suppress(BlockingIOError):
            os.read(descriptor, 65536)
        self._woken_at = time.monotonic()
        self._maintenance.submit(lambda _: None)
        return True

    def _set_resting(self, is_resting: bool) -> None:
        was_resting, self._maintenance.is_resting = self._maintenance.is_resting, is_resting
        if was_resting and not is_resting:
            self._maintenance.submit(lambda _: None)
