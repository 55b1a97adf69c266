"""Keeps a folder's state and secrets out of its image, and warns of settings that will not work there."""

import os
import re
from pathlib import Path

from pipeline.core.config import Config
from pipeline.core.errors import SetupError
from pipeline.core.settings.load import load_config
from pipeline.core.stage_discovery import CONFIG_FILE, Folder

_IGNORED = ("**/.pipeline", "**/.env", "**/.env.*", "**/.git", "**/.venv", "**/venv", "**/__pycache__", "Dockerfile")


def check_settings(folder: Folder) -> tuple[Config, list[str]]:
    """Returns the settings and the warnings. Loading may fail on variables that only the container will have."""
    try:
        config = load_config(folder, {}, os.environ)
    except SetupError as error:
        return Config(), [f"the settings were not checked. {error}"]
    notes = [
        f"{name} has its own `python`, which the image lacks; add that environment to the Dockerfile."
        for name, stage in config.stages.items()
        if stage.python
    ]
    file = Path(folder.root, CONFIG_FILE)
    written = file.read_bytes() if file.is_file() else b""
    secrets = [*config.api_keys, *config.worker_keys, config.webhook_secret or ""]
    secrets += [key for team in config.teams.values() for key in team.keys]
    secrets += re.findall(r"://[^/:]*(:[^/]+@)", config.index)
    if any(secret and secret.encode() in written for secret in secrets):
        notes.append(f"{CONFIG_FILE} has a secret, and goes into the image; write ${{NAME}} in the secret's place.")
    return config, notes


def update_dockerignore(root: Path, config: Config) -> list[str]:
    """Returns the lines that it lacked. They go first, because later lines win, and the user's exceptions should."""
    file, state, wanted = root / ".dockerignore", root / config.state, list(_IGNORED)
    if state.is_relative_to(root) and state.name != Config().state:
        wanted.append(re.sub(r"([][*?\\!#])", r"\\\1", str(state.relative_to(root))))
    old = file.read_bytes().decode("utf-8-sig", "surrogateescape") if file.exists() else ""
    if "\0" in old:
        raise SetupError(f"{file} is not in UTF-8, so Docker would ignore nothing; save it as UTF-8.")
    present = {line.strip() for line in old.splitlines()}
    if lacking := [line for line in wanted if line not in present]:
        file.write_text("\n".join([*lacking, old]), "utf-8", "surrogateescape")
    return lacking
