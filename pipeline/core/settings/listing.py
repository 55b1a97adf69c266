"""Finds the pipelines that a folder serves: itself, or those that its file lists under `pipelines`."""

import os
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from pipeline.core.config import Config
from pipeline.core.errors import SetupError
from pipeline.core.settings.config_file import read_file, written_keys
from pipeline.core.settings.keys import Setting, schema
from pipeline.core.settings.storage import INDEX_FILE
from pipeline.core.stage_discovery import CODE_FOLDER, CONFIG_FILE, Folder, find_folder, has_predictors, link_in


def find_top(path: Path) -> Folder:
    """The folder that a command names. It has no stages if it lists pipelines."""
    root = Path(os.path.realpath(path))
    if (where := written_keys(root).get("pipelines")) is None:
        return find_folder(path)
    if has_predictors(root):
        raise SetupError(
            f"{where}: pipelines is set in a folder that has predictors of its own. "
            "Move those and their settings to a folder of their own, and list it."
        )
    return Folder(str(root), str(root), (), link=link_in(path))


def find_pipeline(path: Path, name: str | None) -> Folder:
    """`name` is that of `--pipeline`. No other pipeline's folder need be on this machine."""
    top = find_top(path)
    if top.stages and name is not None:
        raise SetupError(
            f"--pipeline is for a folder that lists `pipelines`, and {top.root} is one pipeline; leave it out."
        )
    if top.stages:
        return top
    if name not in (entries := _entries(top)) or name is None:
        asked = "name one with --pipeline" if name is None else f"{name!a} is none of them"
        raise SetupError(
            f"{Path(top.root, CONFIG_FILE)} lists the pipelines {', '.join(entries) or '(none)'}; {asked}."
        )
    return _folder(top, name, entries[name])


def find_pipelines(top: Folder) -> list[Folder]:
    if top.stages:
        return [top]
    found: dict[str, Folder] = {}
    for name, entry in _entries(top).items():
        folder = _folder(top, name, entry)
        if (other := found.setdefault(folder.root, folder)) is not folder:
            raise SetupError(
                f"{entry.where}: pipelines.{name} names the same folder as {other.name}; keep one of them."
            )
    return list(found.values())


def listed_roots(top: Folder) -> list[str]:
    """Whether or not they are there."""
    return [_path(top, entry) for entry in _entries(top).values()]


def require_own_storage(top: Folder, server: Config, pipelines: Mapping[str, tuple[Folder, Config]]) -> None:
    """No two may share their jobs, and none that were stored for a pipeline served alone may be left behind."""
    users: dict[str, str] = {}
    for name, (folder, config) in pipelines.items():
        for key, place in (("state", os.path.realpath(config.state)), ("index", config.index)):
            if place != "sqlite" and (other := users.setdefault(place, name)) != name:
                raise SetupError(
                    f"{Path(folder.root, CONFIG_FILE)}: {key} is the same as that of {other}; "
                    "give each pipeline its own, or leave the key out."
                )
    if Path(server.state, INDEX_FILE).exists() and os.path.realpath(server.state) not in users:
        raise SetupError(
            f"{server.state} has the jobs of a pipeline that was served alone, and none under `pipelines` in "
            f"{Path(top.root, CONFIG_FILE)} uses it. To keep them, write `state: {server.state}` in that pipeline's "
            f"own {CONFIG_FILE}; otherwise remove the folder."
        )


def _entries(top: Folder) -> dict[str, Setting]:
    keys = schema(top)
    settings, _ = read_file(top, keys, os.environ, {(key,) for key in keys if key != "pipelines"})
    return {path[1]: setting for path, setting in settings.items()}


def _path(top: Folder, entry: Setting) -> str:
    return os.path.normpath(os.path.join(top.root, os.path.expanduser(str(entry.value))))


def _folder(top: Folder, name: str, entry: Setting) -> Folder:
    path = Path(_path(top, entry))
    try:
        if os.path.realpath(path) in (top.root, os.path.join(top.root, CODE_FOLDER)):
            raise SetupError("It is the folder that lists the pipelines; give the pipeline a folder of its own.")
        if top.link and path.is_relative_to(top.root):
            path = top.link / path.relative_to(top.root) if os.path.realpath(top.link) == top.root else path
        return replace(find_folder(path), top=top.root, name=name)
    except SetupError as error:
        raise SetupError(f"{entry.where}: pipelines.{name} cannot be served. {error}") from None
