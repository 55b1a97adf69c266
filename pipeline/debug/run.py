"""Runs one job on a temporary index, with the stages taking turns on the main thread.

A supervisor in another process does the index's maintenance, and renews the leases while a debugger holds this one.
It also runs the stages that cannot share this process.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from pipeline.core.code_versions import read_code
from pipeline.core.config import Config, StageConfig
from pipeline.core.errors import PipelineError
from pipeline.core.jobs import NewJob, Options
from pipeline.core.records import Example
from pipeline.core.stage_discovery import Folder
from pipeline.debug import interruption
from pipeline.debug.inline_worker import InlineWorker
from pipeline.in_process.supervisor_process import SupervisorProcess
from pipeline.index.sql.index import SqlIndex
from pipeline.jobs import replies
from pipeline.jobs.building import build_job
from pipeline.jobs.refusals import Problem, not_admitted
from pipeline.jobs.submission import MAX_QUEUE_TIMEOUT, Submission
from pipeline.processes.open_index import open_index
from pipeline.processes.supervisor_setup import with_workers
from pipeline.supervisor import supervisor_lock
from pipeline.supervisor.children.slot import Slot
from pipeline.supervisor.children.spawning import Spawner
from pipeline.supervisor.placement import cores, gpus
from pipeline.supervisor.plan import Plan

_POLL = 0.01
_BATCH_SIZE = 8
"""For a stage that would choose its own. It holds the whole example."""
_READ_AT_START = ("LD_", "DYLD_", "PYTHON")
_APPLIED_ANYWAY = ("PYTHONPATH", "PYTHONBREAKPOINT")


def run_job(folder: Folder, config: Config, given: Submission, tell: Callable[[str], None]) -> replies.JobReply | None:
    """A submission with no inputs gets the example's. Returns None if there is no example either."""
    config = replace(config, stages={name: _for_debugging(stage) for name, stage in config.stages.items()})
    for name, stage in config.stages.items():
        if reason := _why_apart(stage):
            tell(f"{name}: runs in its usual process, because it has {reason}; a breakpoint cannot stop there")
    try:
        job = build_job(given, config)
        with contextlib.ExitStack() as cleanup:
            apart = with_workers(config, lambda name, _: int(bool(_why_apart(config.stages[name]))))
            supervisor = SupervisorProcess(folder, apart, lambda line: tell(_without_time(line)), "debug")
            cleanup.callback(supervisor.stop)
            supervisor.load()
            workers = list(_load_inline(supervisor, cleanup, tell))
            index = cleanup.enter_context(contextlib.closing(open_index(supervisor.config)))
            if not (job := job if job.inputs else _with_example(job, index, config)).inputs:
                return None
            [id] = index.submit([replace(job, queue_timeout=MAX_QUEUE_TIMEOUT)])
            if not isinstance(id, str):
                raise not_admitted(id, config.limits)
            _take_turns(workers, supervisor, lambda: bool(index.ended([id])))
            return replies.in_full(index.read([id])[0], "", tracebacks=True)
    except Problem as problem:
        raise PipelineError(problem.detail) from None


def _why_apart(stage: StageConfig) -> str | None:
    return "its own `python`" if stage.python else "`ranks`" if stage.ranks > 1 else None


def _for_debugging(stage: StageConfig) -> StageConfig:
    stage = replace(stage, batch_size=stage.batch_size or min(_BATCH_SIZE, stage.max_batch_size), max_wait=0.0)
    return stage if _why_apart(stage) else replace(stage, concurrency=1, timeout=MAX_QUEUE_TIMEOUT)


def _without_time(line: str) -> str:
    opening, bar, text = line.partition(" | ")
    if not (bar and opening.strip()):
        return line
    source = opening.split()[-1]
    return f"{source}: {text.removeprefix(f'{source}: ')}"


def _load_inline(
    supervisor: SupervisorProcess, cleanup: contextlib.ExitStack, tell: Callable[[str], None]
) -> Iterator[InlineWorker]:
    folder, config = supervisor.folder, with_workers(supervisor.config, lambda _, supervised: int(not supervised))
    lock = cleanup.enter_context(supervisor_lock.view_of_server_lock(Path(config.state)))
    spawner = Spawner(Plan(folder, config, lock, task="debug"), cores.available_cores())
    code, first = read_code(Path(folder.code), config.version), None
    for number, (name, stage) in enumerate(config.stages.items()):
        if stage.workers:
            spec, environment = spawner.describe_worker(Slot(name, number), os.urandom(6).hex(), code, None)
            first = first or environment
            for variable in _read_too_early(environment, first):
                tell(f"{name}: its {variable} may have no effect, because one process reads that only once")
            interruption.take_back_ctrl_c()
            yield InlineWorker(spec, environment, cleanup)
            tell(f"{name}: loaded")


def _read_too_early(environment: Mapping[str, str], first_stages: Mapping[str, str]) -> list[str]:
    changed = [name for name, value in environment.items() if value != os.environ.get(name)]
    names = [name for name in changed if name.startswith(_READ_AT_START) and name not in _APPLIED_ANYWAY]
    return names + [gpus.VARIABLE] * (environment.get(gpus.VARIABLE) != first_stages.get(gpus.VARIABLE))


def _with_example(job: NewJob, index: SqlIndex, config: Config) -> NewJob:
    """The first stage has stored the example. A lone input goes twice, so that a miscount shows as in any check."""
    example, options = index.example(0) or Example(), job.options or Options()
    inputs = list(example.values)
    if len(inputs) == 1 and next(iter(config.stages.values())).batch_size != 1:
        inputs *= 2
    return replace(job, inputs=inputs, options=replace(options, params=options.params or example.params))


def _take_turns(workers: Sequence[InlineWorker], supervisor: SupervisorProcess, has_ended: Callable[[], bool]) -> None:
    """`queue_timeout` counts only the pauses between turns, and so none of the time at a breakpoint."""
    waited, longest = 0.0, supervisor.config.queue_timeout
    while waited < longest:
        for worker in workers:
            try:
                worker.take_turn()
            finally:
                interruption.take_back_ctrl_c()
        if has_ended():
            return
        supervisor.check()
        time.sleep(_POLL)
        waited += _POLL
    raise PipelineError(f"the job has not ended within its queue_timeout of {longest:g} s.")
