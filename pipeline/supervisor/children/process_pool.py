"""The slots for one pipeline's workers, and what its stages have learnt."""

import contextlib
import os
import time
from collections.abc import Collection
from pathlib import Path

from pipeline.core.child_protocol.events import Ready
from pipeline.core.code_versions import Code, read_code
from pipeline.core.config import Config
from pipeline.core.stage_discovery import Folder
from pipeline.supervisor.children.child import Child
from pipeline.supervisor.children.slot import Slot
from pipeline.supervisor.children.spawning import Spawner
from pipeline.supervisor.placement import cores
from pipeline.supervisor.plan import Plan
from pipeline.supervisor.profile_store import Profiles
from pipeline.supervisor.reload.code_history import CodeHistory, StagesCode


class ProcessPool:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.first_on_disk = read_code(Path(plan.folder.code), plan.config.version)
        self.history = CodeHistory(plan.config, self.first_on_disk, *_history_paths(plan))
        self.incoming_code: StagesCode = {}
        self._profiled = next(iter(self.history.serving.values()))
        self._profiles = profiles_of(plan.folder, plan.config, self._profiled) if plan.stays else None
        self.learnt = self._profiles.load() if self._profiles else {}
        self._names = list(plan.config.stages)
        self.cores = cores.available_cores()
        self._spawner = Spawner(plan, self.cores)
        self._is_ready: bool | None = None
        self.start_seconds: dict[int, float] = {}
        """For each stage that has loaded: how long its last worker took to become ready."""
        self._last_ready: dict[int, Ready | None] = {}
        self.workers: list[Slot] = []
        self.workers = self._new_slots(self._names)
        self.incoming: list[Slot] = []
        """In a reload, those that are loading the new code."""
        self.outgoing: list[Slot] = []
        """Those that will not be filled again."""

    @property
    def slots(self) -> list[Slot]:
        return [*self.workers, *self.incoming, *self.outgoing]

    @property
    def children(self) -> list[tuple[Slot, Child]]:
        return [(slot, slot.child) for slot in self.slots if slot.child]

    @property
    def vacancies(self) -> list[Slot]:
        return [slot for slot in self.slots if not slot.child and slot not in self.outgoing]

    def fill(self, slot: Slot) -> Child:
        assert slot.stage is not None
        name = os.urandom(6).hex()
        stage, code = self._names[slot.stage], self._code_in(slot)
        is_other_code = slot in self.incoming and code.files != self._profiled.files
        group = self._spawner.worker(slot, name, code, None if is_other_code else self.learnt.get(stage))
        slot.child = Child(name, group, self.plan.config.stages[stage].timeout)
        self._set_waits()  # Long before its interpreter has started.
        return slot.child

    def version_in(self, slot: Slot) -> str:
        return self._code_in(slot).version_of(self._names[slot.stage or 0], self.plan.config)

    def mark_ready(self, slot: Slot, child: Child) -> None:
        assert slot.stage is not None and slot.first_ready is not None
        slot.example_must_pass, slot.resumes, slot.is_on_trial = slot.first_ready.warmed_up, False, False
        if slot in self.workers:
            self._last_ready[slot.stage] = slot.first_ready
        self.start_seconds[slot.stage] = time.monotonic() - child.started_at
        self._set_waits()

    def of_stage(self, stage: int) -> list[Slot]:
        return [slot for slot in self.workers if slot.stage == stage]

    def resize(self, stage: int, count: int) -> list[Slot]:
        """For a stage that has loaded. Returns the slots that are to go."""
        own = sorted(self.of_stage(stage), key=lambda slot: slot.number)
        taken = {slot.number for slot in own}
        for number in [number for number in range(count) if number not in taken][: max(0, count - len(own))]:
            self.workers.append(slot := self._slot(stage, number))
            slot.first_ready, slot.resumes, slot.is_on_trial = self._last_ready[stage], not own, bool(own)
        self.remove(own[count:])
        return own[count:]

    def remove(self, slots: Collection[Slot]) -> None:
        self.workers = [slot for slot in self.workers if slot not in slots]
        self.outgoing += slots

    def add_incoming(self, codes: StagesCode) -> None:
        names = [name for name in codes if self.plan.config.stages[name].workers]
        self.incoming_code, self.incoming = codes, self._new_slots(names)
        for slot in self.incoming:
            last = self._last_ready.get(slot.stage or 0)  # A stage that is unloaded has no worker to ask.
            has_passed = any(old.example_must_pass for old in self.workers if old.stage == slot.stage)
            slot.example_must_pass = has_passed or bool(last and last.warmed_up)

    def drop_incoming(self) -> None:
        dropped, self.incoming, self.incoming_code = self.incoming, [], {}
        self.outgoing += dropped
        for slot in dropped:
            if slot.child:
                slot.child.kill()

    def adopt(self) -> None:
        """Makes the incoming workers the stages' own."""
        stages = {slot.stage for slot in self.incoming}
        self.remove([slot for slot in self.workers if slot.stage in stages])
        self._last_ready |= {slot.stage or 0: slot.first_ready for slot in self.incoming}
        self.workers, self.incoming = self.workers + self.incoming, []
        code, self.incoming_code = next(iter(self.incoming_code.values()), self._profiled), {}
        if code.files != self._profiled.files:
            self._profiled = code
            self._profiles = self._profiles and profiles_of(self.plan.folder, self.plan.config, code)
            for stage, name in enumerate(self._names):
                if stage in stages:
                    self.learnt.pop(name, None)
                elif name in self.learnt and self._profiles:
                    self._profiles.save(name, self.learnt[name])
        self._set_waits()

    def remember(self, slot: Slot, profile: str) -> None:
        if slot.stage is not None and slot in self.workers:
            self.learnt[self._names[slot.stage]] = profile
            if self._profiles is not None:
                self._profiles.save(self._names[slot.stage], profile)

    def show_readiness(self, *, is_draining: bool) -> None:
        path = self.plan.ready_file
        is_ready = not is_draining and any(slot.is_serving for slot in self.workers + self.outgoing)
        if path is not None and is_ready != self._is_ready:
            with contextlib.suppress(OSError):
                path.touch() if is_ready else path.unlink(missing_ok=True)
                self._is_ready = is_ready

    def _code_in(self, slot: Slot) -> Code:
        return (self.incoming_code if slot in self.incoming else self.history.serving)[self._names[slot.stage or 0]]

    def _new_slots(self, names: Collection[str]) -> list[Slot]:
        """As many as each stage has now. One that is unloaded gets its usual number, so that its code is tried."""
        return [
            self._slot(stage, number)
            for stage, (name, config) in enumerate(self.plan.config.stages.items())
            for number in range(max(config.workers, len(self.of_stage(stage))) if name in names else 0)
        ]

    def _slot(self, stage: int, number: int) -> Slot:
        name = self._names[stage]
        return Slot(name if self.plan.config.stages[name].most_workers == 1 else f"{name}.{number + 1}", stage, number)

    def _set_waits(self) -> None:
        """Tells each worker what it still has to wait for."""
        for slots in (self.workers, self.incoming):
            stages = {slot.stage for slot in slots}
            loading = stages - {slot.stage for slot in slots if slot.first_ready}
            for slot in slots:
                if slot.child:
                    slot.child.status.awaits_example = not loading.isdisjoint(range(slot.stage or 0))
                    slot.child.status.is_on_standby = slots is self.incoming


def profiles_of(folder: Folder, config: Config, code: Code | None = None) -> Profiles:
    return Profiles(Path(config.state), folder, cores.describe_hardware(cores.available_cores(), os.environ), code)


def _history_paths(plan: Plan) -> tuple[Path | None, Path | None]:
    """Its own, and for a `pipeline worker` that of a server which may share the state folder."""
    servers, own = plan.lock.state / "code.json", [name for name, stage in plan.config.stages.items() if stage.workers]
    if plan.is_one_stage:
        return servers.with_name(f"code-{own[0]}.json"), servers
    return servers if plan.has_callers else None, None
