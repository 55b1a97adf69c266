"""Reads what a server is to serve, at its start and again for a reload."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from pipeline.core.config import Config
from pipeline.core.errors import SetupError
from pipeline.core.settings.config_file import written_keys
from pipeline.core.settings.keys import SERVER_KEYS
from pipeline.core.settings.listing import find_pipeline, find_pipelines, find_top, require_own_storage
from pipeline.core.settings.load import load_config
from pipeline.core.stage_discovery import CONFIG_FILE, Folder
from pipeline.processes.supervisor_setup import with_workers
from pipeline.supervisor.server.reloading import Settings

_FIXED = tuple(key for key in SERVER_KEYS if key not in ("teams", "pipelines"))
"""The server's keys that only a restart changes."""


class ServerSettings:
    def __init__(self, top: Folder, flags: Mapping[str, object], *, no_workers: bool) -> None:
        self._top = top
        self._flags = flags
        self._no_workers = no_workers

    def read(self) -> Settings:
        config = self._load(self._top)
        if self._top.stages:
            return Settings(config, {"": (self._top, config)})
        pipelines = {folder.name: (folder, self._load(folder)) for folder in find_pipelines(self._top)}
        require_own_storage(self._top, config, pipelines)
        return Settings(config, pipelines)

    def read_again(self, running: Settings, named: str | None) -> Settings:
        if self._top.link:
            with contextlib.suppress(SetupError):
                self._top = find_top(Path(self._top.link))
        top, config, pipelines, hint = self._top, running.config, dict(running.pipelines), ""
        if named is None:
            fresh = self.read()
            changed = [key for key in _FIXED if getattr(fresh.config, key) != getattr(config, key)]
            hint = f"{', '.join(changed)} in {CONFIG_FILE} has changed, which takes a restart" * bool(changed)
            teams, pipelines = fresh.config.teams, {name: _under(config, *own) for name, own in fresh.pipelines.items()}
        elif config.teams or _has_teams(top):
            teams = load_config(top, {}, os.environ, ["teams", "pipelines", "api_keys", "worker_keys"]).teams
        else:
            teams = {}
        if named:
            with contextlib.suppress(SetupError):  # Its code may still be reloaded, as that of a lone pipeline is.
                if (folder := find_pipeline(Path(top.root), named)).root == pipelines[named][0].root:
                    pipelines[named] = _under(config, folder, self._load(folder))
        if config.has_keys and not (config.api_keys or teams):
            raise SetupError(f"{CONFIG_FILE} has no teams left, and a reload does not open a server that has keys.")
        return Settings(replace(config, teams=teams), pipelines, hint)

    def _load(self, folder: Folder) -> Config:
        config = load_config(
            folder, self._flags, os.environ, runs=lambda _, stage: stage.workers > 0 and not self._no_workers
        )
        return with_workers(config, lambda _, workers: 0 if self._no_workers else workers)


def _has_teams(top: Folder) -> bool:
    """A file that is being edited must not keep out the code of a server that has no teams."""
    with contextlib.suppress(SetupError):
        return "teams" in written_keys(Path(top.root))
    return False


def _under(server: Config, folder: Folder, config: Config) -> tuple[Folder, Config]:
    fixed = {key: getattr(server, key) for key in _FIXED}
    return folder, replace(config, **fixed | {"root_path": f"{server.root_path}/pipelines/{folder.name}"})
