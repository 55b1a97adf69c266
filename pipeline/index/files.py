"""Jobs' files, in the spool."""

import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

from pipeline.index.room import Room
from pipeline.index.spool import Spool


class SpoolFiles:
    def __init__(self, state: Path, spool: Spool, room: Room, clock: Callable[[], float]) -> None:
        self._scratch = state / "scratch"
        self._spool = spool
        self._room = room
        self._clock = clock

    def create(self, key: str | None = None) -> tuple[str, Path]:
        key = self._spool.create(key)
        return key, Path(self._spool.draft_path(key))

    def require_room(self, size: int, *, for_new_job: bool) -> None:
        (self._room.for_jobs if for_new_job else self._room.for_outputs)(size, self._clock())

    def path(self, key: str) -> Path:
        draft = Path(self._spool.draft_path(key))
        return draft if draft.exists() else Path(self._spool.path(key))

    def discard(self, keys: Iterable[str]) -> None:
        self._spool.discard(keys)

    def scratch(self) -> Path:
        self._scratch.mkdir(0o700, exist_ok=True)
        return self._scratch / str(os.getpid())

    def remove_scratch(self, *, of_the_living: bool) -> None:
        for folder in self._scratch.glob("[0-9]*"):
            if of_the_living or (folder.name.isdecimal() and not psutil.pid_exists(int(folder.name))):
                shutil.rmtree(folder, ignore_errors=True)
