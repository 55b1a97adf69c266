"""A stage's own Python. It needs a few libraries, but not this package: the bootstrap brings that along."""

import json
import os
import re
import shlex
import shutil
import subprocess
from importlib.metadata import requires
from pathlib import Path

from pipeline.core.errors import SetupError
from pipeline.supervisor.plan import Plan

_PATIENCE = 60


def find_interpreter(plan: Plan, stage: str, given: str) -> str:
    """Its path, with links left as they are: a virtual environment's is one."""
    path = Path(plan.folder.root, os.path.expanduser(given))
    found = shutil.which(path / "bin" / "python" if path.is_dir() else path) or (
        "/" not in given and shutil.which(given)
    )
    if not found:
        raise SetupError(f"stages.{stage}.python names {path}, and there is no such program.")
    needed = _needs(plan)
    try:
        answer = subprocess.run(
            [found, plan.bootstrap, "versions", *needed], capture_output=True, text=True, timeout=_PATIENCE, input=""
        )
        python, versions = json.loads(answer.stdout.splitlines()[-1])
    except (OSError, subprocess.TimeoutExpired, ValueError, IndexError):
        raise SetupError(f"stages.{stage}.python names {found}, which does not run as Python 3.") from None
    if _numbers(python) < (3, 11):
        raise SetupError(
            f"stages.{stage}.python names {found}, which is Python {python}; a worker needs 3.11 or later."
        )
    lacking = [line for name, line in needed.items() if _numbers(versions[name]) < _numbers(line.partition(">=")[2])]
    if lacking:
        raise SetupError(
            f"the environment of {stage} lacks what a worker needs. Install it with: "
            + shlex.join([str(found), "-m", "pip", "install", *lacking])
        )
    return str(found)


def _needs(plan: Plan) -> dict[str, str]:
    names = ["msgspec", "threadpoolctl"]
    if plan.dialling is None:
        names += ["psutil", "apsw" if plan.config.index == "sqlite" else "psycopg"]
    lines = [line.partition(";")[0].strip() for line in requires("predictor-pipeline") or ()]
    return {name: next((line for line in lines if re.match(rf"{name}[\[>]", line)), name) for name in names}


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", version)[:3]))
