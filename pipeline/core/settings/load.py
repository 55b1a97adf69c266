"""Merges flags, variables and the file, and checks the rules that span several keys."""

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pipeline.core.config import Config, Limits, StageConfig
from pipeline.core.errors import SetupError
from pipeline.core.graph import Graph, GraphError
from pipeline.core.settings.address_parsers import is_loopback
from pipeline.core.settings.config_file import read_file, written_keys
from pipeline.core.settings.environment import read_variables
from pipeline.core.settings.keys import (
    SERVER_KEYS,
    STORAGE_KEYS,
    Given,
    KeyPath,
    Section,
    Setting,
    flatten,
    parse_line,
    quoted,
    schema,
)
from pipeline.core.settings.storage import listed_index, listed_state, state_folder
from pipeline.core.settings.teams import read_teams
from pipeline.core.sockets import SERVER_FOLDER
from pipeline.core.stage_discovery import CONFIG_FILE, Folder

Settings = Mapping[KeyPath, Setting]


_PRIVATE = ("env", "health_url", "health_token")


def load_config(
    folder: Folder,
    flags: Mapping[str, object],
    environ: Mapping[str, str],
    only: Collection[str] | None = None,
    runs: Callable[[str, StageConfig], bool] | None = None,
) -> Config:
    """`flags` are named as the top-level keys; one that is `None` was not given.

    What a process has no use for keeps its default, so that its secrets need not be there: top-level keys that are not
    among `only`, and the private keys of a stage that it does not run.
    """
    unread = {(name,) for name in schema(folder) if only is not None and name not in only}

    def private(stages: Collection[str]) -> set[KeyPath]:
        return {("stages", stage, key) for stage in stages for key in _PRIVATE}

    if runs is None:
        return _load(folder, flags, environ, unread)
    config = _load(folder, flags, environ, unread | private(["default", *folder.stages]))
    others = [name for name, stage in config.stages.items() if not runs(name, stage)]
    return config if len(others) == len(config.stages) else _load(folder, flags, environ, unread | private(others))


def _load(
    folder: Folder, flags: Mapping[str, object], environ: Mapping[str, str], unread: Collection[KeyPath]
) -> Config:
    keys, top = schema(folder), Folder(folder.top, folder.top, ()) if folder.top else folder
    own, named = _read_file(folder, environ, unread)
    for_all, named_for_all = _read_file(top, environ, unread) if folder.top else (own, named)
    variables = read_variables(
        environ, keys, named | named_for_all, unread, any_stage=bool(folder.top) or not folder.stages
    )
    for_all = for_all | variables
    for_all |= {(name,): _read_flag(name, str(value), keys) for name, value in flags.items() if value is not None}
    settings = own | for_all
    values: dict[str, Any] = _section(settings) | {"state": state_folder(settings.get(("state",)), top, environ)}
    if folder.top:
        values |= _as_listed(folder, own, for_all, environ)
    if "worker_socket" in values:
        values["worker_socket"] = os.path.join(top.root, os.path.expanduser(values["worker_socket"]))
    config = Config(
        **values,
        limits=Limits(**_section(settings, "limits")),
        stages={name: _stage(settings, name) for name in folder.stages},
        pipelines=_section(settings, "pipelines"),
    )
    config = replace(config, teams=read_teams(settings, config, top.root))
    if folder.stages:
        _check_graph(config, settings)
    if not (is_loopback(config.host) or config.has_keys or config.open):
        raise SetupError(
            f"{settings['host',].where}: other machines can reach host {config.host}, and there are no keys. "
            f"Set api_keys in {CONFIG_FILE} (or PIPELINE_API_KEYS), or let anyone in with `open: true` "
            "(or PIPELINE_OPEN=true)."
        )
    if set(config.worker_keys) & set(config.api_keys):
        raise SetupError(
            f"{settings['worker_keys',].where}: a key is among both worker_keys and api_keys. A worker can run code "
            "in the other stages, so give workers keys of their own."
        )
    return config


def _read_file(
    folder: Folder, environ: Mapping[str, str], unread: Collection[KeyPath]
) -> tuple[dict[KeyPath, Setting], set[str]]:
    keys = schema(folder)
    for key, where in written_keys(Path(folder.root)).items() if folder.top or not folder.stages else ():
        if folder.top and key in SERVER_KEYS:
            raise SetupError(
                f"{where}: {key} is a key of the server, and this folder is served as {folder.name}; "
                f"move it to {Path(folder.top, CONFIG_FILE)}."
            )
        if not folder.top and key in keys and key not in (*SERVER_KEYS, *STORAGE_KEYS):
            raise SetupError(
                f"{where}: {key} is a key of one pipeline; move it to the {CONFIG_FILE} in that one's folder."
            )
    return read_file(folder, keys, environ, unread)


def _as_listed(folder: Folder, own: Settings, for_all: Settings, environ: Mapping[str, str]) -> dict[str, object]:
    """Where a listed pipeline's own file says how its jobs are kept, that counts above what is said for all."""
    prefix = for_all["root_path",].value if ("root_path",) in for_all else ""
    values: dict[str, object] = {"listed_as": folder.name, "root_path": f"{prefix}/pipelines/{folder.name}"}
    if ("index",) in for_all:
        values["index"] = listed_index(for_all["index",], folder.name)
    values |= {key: own[key,].value for key in STORAGE_KEYS if (key,) in own}
    if ("state",) in own:
        return values | {"state": state_folder(own["state",], folder, environ)}
    return values | {"state": listed_state(for_all.get(("state",)), folder, environ)}


def state_of(folder: Folder) -> Path:
    """The folder with the lock and the sockets of the supervisor that serves it."""
    state = Path(load_config(folder, {}, os.environ, ["state"]).state)
    return state if folder.stages else state / SERVER_FOLDER


def concurrency_with_ranks(stage: str, concurrency: int, ranks: int) -> str:
    return (
        f"{stage} has a concurrency of {concurrency} and {ranks} ranks, but ranks must make each call together, "
        "one at a time; set its concurrency to 1, or run it without ranks."
    )


def _read_flag(name: str, text: str, section: Section) -> Setting:
    return parse_line((name,), flatten(section)[name,], Given(text, f"--{name.replace('_', '-')}", quoted(text)))


def _section(settings: Settings, *above: str) -> dict[str, Any]:
    return {path[-1]: setting.value for path, setting in settings.items() if path[:-1] == above}


def _stage(settings: Settings, name: str) -> StageConfig:
    own = _section(settings, "stages", name)
    default = _section(settings, "stages", "default")
    env = dict(default.get("env", ())) | dict(own.get("env", ()))
    stage = replace(StageConfig(**default | own), env=tuple(env.items()))
    if stage.concurrency > 1 and stage.ranks > 1:
        where = settings["stages", name if "concurrency" in own else "default", "concurrency"].where
        raise SetupError(f"{where}: {concurrency_with_ranks(name, stage.concurrency, stage.ranks)}")
    if stage.max_workers is not None and stage.max_workers < stage.workers:
        if "max_workers" in own or "workers" not in own:
            where = settings["stages", name if "max_workers" in own else "default", "max_workers"].where
            raise SetupError(
                f"{where}: max_workers is {stage.max_workers}, below the workers of {name}, {stage.workers}; "
                "raise the one, or lower the other."
            )
        stage = replace(stage, max_workers=None)
    if stage.batch_size is None or stage.batch_size <= stage.max_batch_size:
        return stage
    more_specific = "batch_size" in own and "max_batch_size" not in own
    if more_specific or stage.max_batch_size == StageConfig().max_batch_size:
        return replace(stage, max_batch_size=stage.batch_size)
    ceiling = settings["stages", name if "max_batch_size" in own else "default", "max_batch_size"]
    raise SetupError(
        f"{ceiling.where}: max_batch_size is {stage.max_batch_size}, below the batch_size of {name}, "
        f"{stage.batch_size}; raise the one, or lower the other or set it to auto."
    )


def _check_graph(config: Config, settings: Settings) -> None:
    given = {path[1]: setting for path, setting in settings.items() if path[0] == "stages" and path[-1] == "after"}
    for name, setting in given.items():
        if name == "default":
            raise SetupError(f"{setting.where}: after belongs under the name of one stage, and cannot be a default.")
        if not setting.value:
            raise SetupError(
                f"{setting.where}: {name} comes after nothing; write `after: [input]` for the job's input."
            )
    try:
        Graph(config.stages)
    except GraphError as error:
        raise SetupError(f"{given[error.stage].where}: {error}") from None
