"""The `pipeline` command as it is installed, run in the tests' own process. That saves half a second of imports."""

import os
import subprocess
from importlib.metadata import entry_points
from pathlib import Path

from click.testing import CliRunner

from tests.served import index_for

main = entry_points(group="console_scripts")["pipeline"].load()


def invoke(words, env, **options):
    """It is not for a command that supervises workers itself, such as `check` or `serve`."""
    env = {name: None for name in os.environ if name.startswith("PIPELINE_")} | {"no_proxy": "*"} | env
    return CliRunner().invoke(main, list(map(str, words)), env=env, catch_exceptions=False, **options)


def run_here(*words):
    """As `run_command` does."""
    result = invoke(words, index_for(next((word for word in words if isinstance(word, Path)), None)))
    return subprocess.CompletedProcess(words, result.exit_code, result.stdout, result.stderr)
