"""Fills in the template of a folder's Dockerfile."""

import json
import re
import shlex
import sys
from importlib.resources import files
from pathlib import Path, PurePosixPath
from string import Template

from pipeline.core.errors import SetupError
from pipeline.core.settings.listing import find_pipelines
from pipeline.core.stage_discovery import Folder
from pipeline.docker.install_source import PACKAGE, Local, Remote

# A path, or another file of requirements or constraints. To take one line too many only costs the build its cache.
_NAMES_A_FILE = r"(?m)^\s*(-[rcef]|--(req|con|edi|find)|[./]|[^#\s:]+(/|\.whl|\.zip|\.tar\.gz))|file:"


def dockerfile_text(folder: Folder, origin: Remote | Local) -> str:
    root, places = Path(folder.root), {Path(folder.root)}
    for own in find_pipelines(folder):
        if not Path(own.root).is_relative_to(root):
            raise SetupError(f"pipelines.{own.name} is {own.root}, which an image of {root} would lack; move it in.")
        places |= {Path(own.root), Path(own.code)}
    lists = [path for place in sorted(places) if (path := place / "requirements.txt").is_file()]
    names = [PurePosixPath("/app", path.relative_to(root)) for path in lists]
    before, steps, package = _package_steps(root, origin)
    if any(re.search(_NAMES_A_FILE, _text_of(path)) for path in lists):
        steps += ["COPY . /app"]
    else:
        steps += [f"COPY {name.relative_to('/app')} {name}" for name in names]
    # pip takes the paths in a list as relative to where it runs.
    steps += [f"WORKDIR {names[-1].parent}"] if names else []
    mount = "--mount=type=ssh " if _is_ssh(origin) else ""
    wanted = " ".join([shlex.quote(package), *(f"-r {name}" for name in names)])
    steps += [f"RUN {mount}python -m venv /opt/venv \\\n && /opt/venv/bin/pip install --no-cache-dir {wanted}"]
    return Template((files("pipeline.docker") / "Dockerfile.txt").read_text()).substitute(
        build=build_command(folder, origin),
        image=image_name(folder),
        python=f"{sys.version_info.major}.{sys.version_info.minor}",
        before=before,
        steps="\n".join(steps),
    )


def build_command(folder: Folder, origin: Remote | Local) -> str:
    """To be run in the folder."""
    flags = ["--ssh", "default"] if _is_ssh(origin) else []
    if isinstance(origin, Local) and not origin.path.is_relative_to(folder.root):
        flags = ["--build-context", f"package={origin.path if origin.path.is_dir() else origin.path.parent}"]
    return shlex.join(["docker", "build", *flags, "-t", image_name(folder), "."])


def image_name(folder: Folder) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", Path(folder.root).name.lower())) or "model"


def _package_steps(root: Path, origin: Remote | Local) -> tuple[str, list[str], str]:
    """What goes before the first stage, the steps that bring the package, and its name for pip."""
    if isinstance(origin, Remote):
        steps = ['ENV GIT_SSH_COMMAND="ssh -o StrictHostKeyChecking=accept-new"'] if _is_ssh(origin) else []
        return "", steps, f"{PACKAGE}[postgres] @ {origin.url}"
    home = origin.path if origin.path.is_dir() else origin.path.parent
    if origin.path.is_relative_to(root):
        before, copy, home = "", "COPY", home.relative_to(root)
    else:
        # Without a stage of that name, a build that lacks the flag would pull somebody's image called `package`.
        before = "# Empty, until --build-context package=PATH takes its place.\nFROM scratch AS package\n\n"
        copy, home = "COPY --from=package", Path()
    # Only these, since a clone also holds environments and other people's secrets.
    parts = ["pyproject.toml", "README.md", "pipeline"] if origin.path.is_dir() else [origin.path.name]
    steps = [f'{copy} ["{home / part}", "/opt/package/{part}"]' for part in parts]
    return before, steps, f"/opt/package{'' if origin.path.is_dir() else f'/{origin.path.name}'}[postgres]"


def _is_ssh(origin: Remote | Local) -> bool:
    return isinstance(origin, Remote) and origin.url.startswith("git+ssh:")


def _text_of(requirements: Path) -> str:
    """PowerShell writes `pip freeze >` in UTF-16, and pip reads that."""
    return requirements.read_text(json.detect_encoding(requirements.read_bytes()), "replace")
