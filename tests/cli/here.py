"""Runs a command in the tests' own process, which saves half a second of imports each time."""

import os
import subprocess
from pathlib import Path

from click.testing import CliRunner

from tests.command import main
from tests.served import index_for


def run_here(*words):
    """As `run_command` does. It is not for a command that supervises workers itself, such as `check` or `serve`."""
    env = {name: None for name in os.environ if name.startswith("PIPELINE_")} | {"no_proxy": "*"}
    env |= index_for(next((word for word in words if isinstance(word, Path)), None))
    result = CliRunner().invoke(main, list(map(str, words)), env=env, catch_exceptions=False)
    return subprocess.CompletedProcess(words, result.exit_code, result.stdout, result.stderr)
