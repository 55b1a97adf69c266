"""Running a folder's stages under a supervisor, for the commands that do."""

import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from msgspec.structs import replace

from pipeline.cli.indexes import open_index, prepare_index
from pipeline.core.config import Config
from pipeline.core.errors import PipelineError
from pipeline.core.folder import Folder, find_folder
from pipeline.core.settings.load import load_config
from pipeline.supervisor import premises
from pipeline.supervisor.crew import Crew, Plan, profiles_of
from pipeline.supervisor.log import OWN, Log
from pipeline.supervisor.supervisor import Supervisor

WORKER_MODULE = "pipeline.cli.worker_process"
HTTP_MODULE = "pipeline.cli.http_process"


def read_folder(path: Path, flags: Mapping[str, object]) -> tuple[Folder, Config]:
    folder = find_folder(path)
    return folder, load_config(folder, flags, os.environ)


def log_for(crew: Crew) -> Log:
    return Log(sys.stdout, [post.label for post in crew.posts])


def supervise(crew: Crew, log: Log, on_ready: Callable[[], None], *, cancel_unfinished: bool = False) -> None:
    config = crew.plan.config
    prepare_index(config)
    index = open_index(config)
    if unfinished := index.start(cancel_unfinished=cancel_unfinished):
        log.write(OWN, f"going on with {unfinished} unfinished inputs")
    Supervisor(crew, index, log, config.drain, on_ready).run()


def run_stages(folder: Folder, config: Config, on_ready: Callable[[], None]) -> None:
    """Runs the stages with no HTTP, until a signal. It must be a process's main thread."""
    with premises.hold_state(Path(config.state)):
        crew = Crew(Plan(folder, config, WORKER_MODULE, HTTP_MODULE), profiles_of(folder, config))
        supervise(crew, log_for(crew), on_ready)


def rehearse(folder: Folder, config: Config, *, tunes: bool) -> Crew:
    """Loads one worker of each stage and runs the example through them, leaving the folder's state alone."""
    stages = {name: replace(stage, workers=1) for name, stage in config.stages.items()}
    with tempfile.TemporaryDirectory(prefix="pipeline-") as state:
        plan = Plan(
            folder,
            replace(config, state=state, index="sqlite", stages=stages),
            WORKER_MODULE,
            HTTP_MODULE,
            tunes=tunes,
            stays=False,
        )
        crew = Crew(plan, None)
        supervise(crew, log_for(crew), lambda: None)
    if not all(post.first_ready for post in crew.posts):
        raise PipelineError("stopped before every stage had loaded.")
    return crew
