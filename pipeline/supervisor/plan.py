"""What one supervisor is to run."""

from pathlib import Path

from msgspec import Struct

from pipeline.core.child_protocol.specs import RelaySpec, Task
from pipeline.core.config import Config
from pipeline.core.stage_discovery import Folder
from pipeline.supervisor.placement.launchers import Launch
from pipeline.supervisor.supervisor_lock import SupervisorLock


class Plan(Struct, frozen=True):
    folder: Folder
    config: Config
    """A stage's `workers` are those of this supervisor."""
    lock: SupervisorLock
    has_callers: bool = False
    """It is part of a server."""
    task: Task = "tune"
    stays: bool = True
    """Or else the run ends as soon as every stage is ready, and no stored profile is read or written."""
    is_one_stage: bool = False
    """It is `pipeline worker`, which ends when the operator dismisses one of its workers."""
    relay: RelaySpec | None = None
    launch: Launch | None = None
    ready_file: Path | None = None
    watches: bool = False
