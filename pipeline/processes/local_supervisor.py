"""The supervisor of a `Pipeline`. It has a process of its own, because it needs a main thread and its signals."""

import os
import selectors
import shutil
import signal
import sys
import threading
from pathlib import Path

import msgspec
from msgspec import Struct

from pipeline.core.child_protocol.specs import Task, decode_spec
from pipeline.core.config import Config
from pipeline.core.errors import PipelineError
from pipeline.core.stage_discovery import Folder
from pipeline.processes.supervisor_setup import log_for, supervise
from pipeline.supervisor import supervisor_lock
from pipeline.supervisor.children.process_pool import ProcessPool, profiles_of
from pipeline.supervisor.plan import Plan


class Spec(Struct, frozen=True):
    folder: Folder
    config: Config
    served_state: str
    task: Task
    owner: int
    news: int
    """A pipe, for an empty line when the stages are ready, and for the reason if they stop."""
    keeps_state: bool = False


def main() -> None:
    spec = decode_spec(sys.stdin.buffer.readline(), Spec)
    state = Path(spec.config.state)
    config = spec.config
    with open(spec.news, "w", encoding="utf-8", errors="backslashreplace") as news:
        try:
            with supervisor_lock.lock_for_server(state) as lock:
                if spec.task != "debug":
                    _copy_profiles(spec)
                signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Until the supervisor takes the signal over.
                threading.Thread(target=_stop_with_owner, args=[spec.owner], daemon=True).start()
                pool = ProcessPool(Plan(spec.folder, config, lock, task=spec.task))
                supervise(pool, log_for(pool), lambda: print(file=news, flush=True))
        except PipelineError as error:
            print(error, file=news)
        finally:
            if not spec.keeps_state:
                shutil.rmtree(state, ignore_errors=True)


def _copy_profiles(spec: Spec) -> None:
    own = profiles_of(spec.folder, spec.config)
    served = msgspec.structs.replace(spec.config, state=spec.served_state)
    for stage, profile in profiles_of(spec.folder, served).load().items():
        own.save(stage, profile)


def _stop_with_owner(owner: int) -> None:
    """Our input ends with the owner, unless a process that it forked still has the pipe."""
    with selectors.DefaultSelector() as selector:
        selector.register(0, selectors.EVENT_READ)
        while os.getppid() == owner and not selector.select(0.5):
            pass
    os.kill(os.getpid(), signal.SIGTERM)
