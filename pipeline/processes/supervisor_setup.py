"""Runs a folder's stages under a supervisor, for the commands and for `Pipeline`."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from msgspec.structs import replace

from pipeline.core.child_protocol.events import Ready
from pipeline.core.child_protocol.specs import Task
from pipeline.core.config import Config
from pipeline.core.errors import PipelineError
from pipeline.core.settings.listing import find_pipeline
from pipeline.core.settings.load import load_config
from pipeline.core.stage_discovery import Folder
from pipeline.index.contract import Maintenance
from pipeline.processes.open_index import open_index, prepare_index
from pipeline.supervisor import supervisor_lock
from pipeline.supervisor.children.process_pool import ProcessPool, profiles_of
from pipeline.supervisor.maintenance import MaintenanceTasks
from pipeline.supervisor.plan import Plan
from pipeline.supervisor.reporting.log import OWN, Log
from pipeline.supervisor.workers import supervise_workers


def read_folder(path: Path, pipeline: str | None = None) -> tuple[Folder, Config]:
    """For running its stages with no server, and so with none of a server's secrets."""
    folder = find_pipeline(path, pipeline)
    keys = ("state", "queue_timeout", "keep_results", "drain", "limits", "stages", "version")
    return folder, load_config(folder, {}, os.environ, keys)


def with_workers(config: Config, count: Callable[[str, int], int]) -> Config:
    """`count` is given each stage's name and its configured workers."""
    stages = {name: replace(stage, workers=count(name, stage.workers)) for name, stage in config.stages.items()}
    return replace(config, stages=stages)


def log_for(pool: ProcessPool) -> Log:
    return log_of([pool.plan.config], pool.plan.config.log_format)


def log_of(pipelines: Iterable[Config], log_format: str) -> Log:
    """It is as wide as the longest name of a worker."""
    labels = [
        f"{config.listed_as}/".lstrip("/") + name + f".{stage.most_workers}" * (stage.most_workers > 1)
        for config in pipelines
        for name, stage in config.stages.items()
        if stage.workers
    ]
    return Log(sys.stdout, labels, as_json=log_format == "json")


def supervise(pool: ProcessPool, log: Log, on_ready: Callable[[], None]) -> None:
    """Supervises workers that use the index directly, with no server around them."""
    supervise_workers(pool, start_index(pool.plan, log)[1], log, on_ready)


def start_index(plan: Plan, log: Log, *, cancel_unfinished: bool = False) -> tuple[Maintenance, MaintenanceTasks]:
    """`pipeline worker` expires no jobs, removes no old results, and does not scale."""
    prepare_index(plan.config, is_server=not plan.is_one_stage)
    index: Maintenance = open_index(plan.config)
    try:
        if unfinished := index.start(plan.lock.name, cancel_unfinished=cancel_unfinished):
            log.write(OWN, f"going on with {unfinished} unfinished inputs")
        scales = plan.stays and not plan.is_one_stage and plan.task != "debug"
        stages = enumerate(plan.config.stages.values())
        wakeups = {at: index.wakeup(at) for at, stage in stages if scales and stage.unload_after is not None}
    except BaseException:
        index.close()
        raise
    cleanup = [index.tidy] if plan.is_one_stage else [index.sweep, index.expire, index.advance, index.tidy]

    def repair() -> list[str]:
        return [
            *plan.lock.repair(all_sockets=not plan.folder.top or not plan.has_callers),
            *index.repair(is_server=not plan.is_one_stage),
        ]

    return index, MaintenanceTasks(
        index, cleanup, repair, index.check_storage, index.snapshot if scales else None, wakeups
    )


def run_example(folder: Folder, config: Config, task: Task) -> ProcessPool:
    """Loads one worker of each stage and runs the example through them, leaving the folder's state alone."""
    with tempfile.TemporaryDirectory(prefix="pipeline-") as state, supervisor_lock.lock_for_server(Path(state)) as lock:
        config = replace(config, state=state, index="sqlite", log_format="text")
        config = with_workers(config, lambda _, workers: workers or 1)
        pool = ProcessPool(Plan(folder, config, lock, task=task, stays=False))
        pool.workers = [slot for slot in pool.workers if slot.number == 0]  # With its share of the devices and cores.
        supervise(pool, log_for(pool), lambda: None)
    if not all(slot.first_ready for slot in pool.slots):
        raise PipelineError("stopped before every stage had loaded.")
    return pool


def measure(
    folder: Folder, config: Config, *, again: bool, memory: bool
) -> tuple[dict[str, str], dict[int | None, Ready | None]]:
    """Returns each stage's profile, measured on the example if asked or if none is stored, and its memory probe."""
    profiles = profiles_of(folder, config)
    if (learnt := profiles.load()) and not (again or memory):
        return learnt, {}
    with supervisor_lock.lock_for_server(Path(config.state)):
        pool = run_example(folder, config, "probe" if memory else "tune")
        for name, profile in pool.learnt.items():
            profiles.save(name, profile)
    return pool.learnt, {slot.stage: slot.first_ready for slot in pool.workers if memory}
