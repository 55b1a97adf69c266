"""Keeps a folder's state and secrets out of its image, and warns of settings that will not work there."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from pipeline.core.config import Config
from pipeline.core.errors import SetupError
from pipeline.core.settings.config_file import written_values
from pipeline.core.settings.listing import find_pipelines
from pipeline.core.settings.load import load_config
from pipeline.core.settings.yaml_nodes import expand
from pipeline.core.stage_discovery import CONFIG_FILE, Folder

_IGNORED = ("**/.pipeline", "**/.env", "**/.env.*", "**/.git", "**/.venv", "**/venv", "**/__pycache__", "Dockerfile")


def check_settings(top: Folder) -> tuple[list[str], list[str]]:
    """Returns the state folders and the warnings, for the pipelines that it lists too."""
    states, notes = [], []
    for folder in dict.fromkeys([top, *find_pipelines(top)]):
        try:
            config = load_config(folder, {}, os.environ)
        except SetupError as error:  # It may need variables that only the container will have.
            notes.append(f"the settings were not checked. {error}")
        else:
            states.append(config.state)
            notes += _warnings(folder, config, top)
    notes += [
        f"{file} has a team's keys, and goes into the image unless .dockerignore lists it; mount it at run time."
        for file in _key_files_in(top)
    ]
    return states, list(dict.fromkeys(notes))


def _key_files_in(top: Folder) -> Iterator[Path]:
    """As the file names them, so that they are found even if the settings cannot be loaded here."""
    with contextlib.suppress(SetupError, OSError):  # Loading the settings has met the same error.
        for path, text in written_values(top):
            if path[:1] + path[2:] == ("teams", "key_file"):
                file = Path(top.root, os.path.expanduser(expand(text, os.environ, "").strip())).resolve()
                if file.is_relative_to(top.root) and file.is_file():
                    yield file.relative_to(top.root)


def _warnings(folder: Folder, config: Config, top: Folder) -> list[str]:
    notes = [
        f"{Path(folder.name, name)} has its own `python`, which the image lacks; "
        "add that environment to the Dockerfile."
        for name, stage in config.stages.items()
        if stage.python
    ]
    file = Path(folder.root, CONFIG_FILE)
    written = file.read_bytes() if file.is_file() else b""
    secrets = [*config.api_keys, *config.worker_keys, config.webhook_secret or ""]
    secrets += [key for team in config.teams.values() for key in team.keys]
    secrets += re.findall(r"://[^/:]*(:[^/]+@)", config.index)
    if any(secret and secret.encode() in written for secret in secrets):
        name = os.path.relpath(file, top.root)
        notes.append(f"{name} has a secret, and goes into the image; write ${{NAME}} in the secret's place.")
    return notes


def update_dockerignore(root: Path, states: Iterable[str]) -> list[str]:
    """Returns the lines that it lacked. They go first, because later lines win, and the user's exceptions should."""
    file, wanted = root / ".dockerignore", list(_IGNORED)
    for state in map(Path, states):
        if state.is_relative_to(root) and state.name != Config().state:
            wanted.append(re.sub(r"([][*?\\!#])", r"\\\1", str(state.relative_to(root))))
    old = file.read_bytes().decode("utf-8-sig", "surrogateescape") if file.exists() else ""
    if "\0" in old:
        raise SetupError(f"{file} is not in UTF-8, so Docker would ignore nothing; save it as UTF-8.")
    present = {line.strip() for line in old.splitlines()}
    if lacking := [line for line in wanted if line not in present]:
        file.write_text("\n".join([*lacking, old]), "utf-8", "surrogateescape")
    return lacking
