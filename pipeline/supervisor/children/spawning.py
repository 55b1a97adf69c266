"""What each child is told, and the environment in which it starts."""

import contextlib
import os
import socket
import sys
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from pipeline.core.child_protocol.specs import Ranks, WorkerSpec
from pipeline.core.code_versions import Code
from pipeline.core.config import Config
from pipeline.core.errors import SetupError
from pipeline.core.settings.secrets import Secrets
from pipeline.supervisor.children.process_group import Command, ProcessGroup, bootstrap_command
from pipeline.supervisor.children.slot import Slot
from pipeline.supervisor.placement import cores, gpus, launchers
from pipeline.supervisor.plan import Plan


class Spawner:
    """Making it checks the placement, so that a mistake there is found before any model loads."""

    def __init__(self, plan: Plan, cores: int) -> None:
        self._plan = plan
        self._cores = cores
        self._secrets = Secrets(replace(plan.folder, stages=tuple(plan.config.stages)), os.environ)
        own = {name: stage for name, stage in plan.config.stages.items() if stage.workers}
        for name, stage in own.items():
            _check_encoding(name, stage.env)
        self._devices = {
            name: gpus.shares(name, replace(stage, workers=stage.most_workers), os.environ | dict(stage.env))
            for name, stage in own.items()
        }
        self._pythons: dict[str, str] = {}
        for name, stage in own.items():
            if stage.python:
                # Its libraries would slow every other start, and stay in memory.
                from pipeline.supervisor.children.interpreters import find_interpreter

                self._pythons[name] = find_interpreter(plan, name, stage.python)

    def describe_worker(
        self, slot: Slot, name: str, code: Code, profile: str | None
    ) -> tuple[WorkerSpec, dict[str, str]]:
        """Its spec and its environment."""
        assert slot.stage is not None
        plan, stage_name = self._plan, list(self._plan.config.stages)[slot.stage]
        environment = self._environment(stage_name, slot.number)
        spec = WorkerSpec(
            config=_without_others_secrets(plan.config, stage_name),
            code=code.folder,
            stage=slot.stage,
            name=name,
            hardware=cores.describe_hardware(self._cores, environment),
            supervisor=plan.lock.name,
            scratch=str(plan.lock.scratch / name),
            sources=code.sources,
            version=code.version_of(stage_name, plan.config),
            files={} if plan.task == "debug" else code.files,
            profile=profile,
            task="resume" if slot.resumes else plan.task,
            example_must_pass=slot.example_must_pass,
            too_many=slot.too_many,
            relay=plan.relay,
        )
        return spec, environment

    def worker(self, slot: Slot, name: str, code: Code, profile: str | None) -> ProcessGroup:
        spec, environment = self.describe_worker(slot, name, code, profile)
        plan, stage = self._plan, spec.stage_config
        arguments = bootstrap_command("worker_process", self._pythons.get(spec.stage_name, sys.executable))
        with contextlib.ExitStack() as stack:
            if plan.launch is not None:
                spec, environment = replace(spec, ranks=plan.launch.ranks), environment | plan.launch.variables
            first, *others = (
                _with_ranks(arguments, spec, environment, stage.ranks, stack)
                if stage.ranks > 1 and plan.launch is None
                else [Command(arguments, spec, environment)]
            )
            if plan.relay is not None:
                return ProcessGroup([first, *others])
            workers_end, companions_end = socket.socketpair()
            own, theirs = stack.enter_context(workers_end).fileno(), companions_end.detach()
            first = replace(first, spec=replace(first.spec, companion=own), descriptors=(*first.descriptors, own))
            command, spec = bootstrap_command("companion_process"), replace(spec, companion=theirs, files={})
            return ProcessGroup([first, *others], Command(command, spec, self._secrets.environment(), [theirs]))

    def _environment(self, name: str, number: int) -> dict[str, str]:
        stage = self._plan.config.stages[name]
        given = {
            key: value for key, value in self._secrets.environment(name).items() if key not in launchers.RANK_VARIABLES
        }
        if python := self._pythons.get(name):  # As if it had been activated.
            given = {key: value for key, value in given.items() if key not in ("PYTHONHOME", "VIRTUAL_ENV")}
            given["PATH"] = os.pathsep.join([os.path.dirname(python), given.get("PATH", os.defpath)])
        environment = cores.worker_environment(
            given | dict(stage.env), self._cores, max(stage.workers, number + 1) * stage.ranks
        )
        if (share := self._devices[name][number]) is not None:
            environment[gpus.VARIABLE] = share
        return environment


def _check_encoding(stage: str, env: Sequence[tuple[str, str]]) -> None:
    for name, value in env:
        try:
            os.fsencode(name + value)
        except UnicodeEncodeError as error:
            raise SetupError(
                f"stages.{stage}.env: {name} has a character that the locale's {error.encoding} lacks; "
                "set PYTHONUTF8=1."
            ) from None


def _without_others_secrets(config: Config, own: str) -> Config:
    stages = {
        name: stage if name == own else replace(stage, env=(), health_url=None, health_token=None)
        for name, stage in config.stages.items()
    }
    return replace(
        config, api_keys=(), worker_keys=(), webhook_secret=None, notice_webhook=None, stages=stages, teams={}
    )


def _with_ranks(
    arguments: list[str], spec: WorkerSpec, environment: Mapping[str, str], size: int, stack: contextlib.ExitStack
) -> list[Command]:
    """`stack` closes the sockets between them."""
    pairs = [[stack.enter_context(end).fileno() for end in socket.socketpair()] for _ in range(1, size)]
    commands = []
    for rank, peers in enumerate([tuple(pair[0] for pair in pairs), *((pair[1],) for pair in pairs)]):
        own = replace(spec, ranks=Ranks(rank, size, peers), scratch=f"{spec.scratch}/{rank}")
        variables = launchers.rank_variables(rank, rank, size, size, "127.0.0.1")
        commands.append(Command(arguments, own, {**environment, **variables}, peers))
    return commands
