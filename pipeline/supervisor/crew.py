"""Which children a pipeline has, what each is told, and how the workers share the cores."""

import os
import socket
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from pipeline.core.config import Config, StageConfig
from pipeline.core.folder import Folder
from pipeline.core.link import HttpBrief, Pulse, WorkerBrief
from pipeline.supervisor import placement
from pipeline.supervisor.child import Child
from pipeline.supervisor.post import Post
from pipeline.supervisor.profiles import Profiles, digest_of

_SHARE_EVERY = 2.0
_BUSY_CORES = 0.25


class Plan(Struct, frozen=True):
    folder: Folder
    config: Config
    worker_module: str
    http_module: str
    listener: socket.socket | None = None
    owner_listener: socket.socket | None = None
    stays: bool = True
    tunes: bool = True


class Crew:
    def __init__(self, plan: Plan, profiles: Profiles | None) -> None:
        self.plan = plan
        self._profiles = profiles
        self.learnt = profiles.load() if profiles else {}
        self._names = list(plan.config.stages)
        self._cores = placement.available_cores()
        self._hardware = placement.describe_hardware(self._cores, os.environ)
        self._digest = digest_of(Path(plan.folder.code))
        self._shares_cores = not placement.operator_set_threads(os.environ)
        self._shared_at = 0.0
        self._cpu_seen: dict[str, float] = {}
        self.workers = [
            Post(name if config.workers == 1 else f"{name}.{number + 1}", stage, config.timeout, self._spawn_worker)
            for stage, (name, config) in enumerate(plan.config.stages.items())
            for number in range(config.workers)
        ]
        self.http = Post("http", None, StageConfig().timeout, self._spawn_http) if plan.listener else None
        self.posts = [self.http, *self.workers] if self.http else self.workers

    def remember(self, stage: int, profile: str) -> None:
        self.learnt[self._names[stage]] = profile
        if self._profiles is not None:
            self._profiles.save(self._names[stage], profile)

    def share_cores(self, now: float) -> None:
        if not self._shares_cores or now - self._shared_at < _SHARE_EVERY:
            return
        seen, self._cpu_seen = self._cpu_seen, {}
        used = [0.0] * len(self._names)
        serving = [(post.stage or 0, post.tenure) for post in self.workers if post.tenure and post.tenure.ready]
        for stage, tenure in serving:
            total = self._cpu_seen[tenure.name] = tenure.child.pulse.cells[Pulse.CALL_CPU]
            used[stage] += total - seen.get(tenure.name, total)
        if sum(used) > _BUSY_CORES * (now - self._shared_at):
            workers = [config.workers for config in self.plan.config.stages.values()]
            threads = placement.share_cores(self._cores, used, workers)
            for stage, tenure in serving:
                tenure.child.pulse.cells[Pulse.THREADS] = threads[stage]
        self._shared_at = now

    def release_holds(self) -> None:
        for post in self.workers:
            if post.tenure:
                post.tenure.child.pulse.cells[Pulse.HOLD] = self._awaits_example(post)

    def _awaits_example(self, post: Post) -> bool:
        before = [other for other in self.workers if other.stage == (post.stage or 0) - 1]
        return bool(before) and not any(other.first_ready for other in before)

    def _spawn_worker(self, post: Post, name: str) -> Child:
        assert post.stage is not None
        plan, stage = self.plan, self._names[post.stage]
        brief = WorkerBrief(
            config=replace(plan.config, api_keys=(), webhook_secret=None, notice_webhook=None),
            code=plan.folder.code,
            stage=post.stage,
            name=name,
            hardware=self._hardware,
            digest=self._digest,
            profile=self.learnt.get(stage),
            tunes=plan.tunes,
            example_must_pass=post.first_ready is not None and post.first_ready.warmed_up,
            too_many=post.too_many,
        )
        environment = placement.worker_environment(os.environ, self._cores, plan.config.stages[stage].workers)
        child = Child(plan.worker_module, brief, environment)
        child.pulse.cells[Pulse.HOLD] = self._awaits_example(post)
        return child

    def _spawn_http(self, post: Post, name: str) -> Child:
        assert self.plan.listener is not None
        assert self.plan.owner_listener is not None
        listener, owner = self.plan.listener.fileno(), self.plan.owner_listener.fileno()
        brief = HttpBrief(self.plan.config, self.plan.folder.code, listener, owner, None)
        return Child(self.plan.http_module, brief, os.environ, [listener, owner])


def profiles_of(folder: Folder, config: Config) -> Profiles:
    return Profiles(Path(config.state), folder, placement.describe_hardware(placement.available_cores(), os.environ))
