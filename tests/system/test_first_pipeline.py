"""docs/first-pipeline.md, from top to bottom, but for the installs and the model that is downloaded."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.served import PATIENCE, environment, index_for

PAGE = (Path(__file__).parents[2] / "docs" / "first-pipeline.md").read_text()
PROGRAMS = f'python() {{ {shlex.quote(sys.executable)} "$@"; }}\npipeline() {{ python -m pipeline "$@"; }}\n'


def test_each_command_gives_what_is_shown(serve, tmp_path, program):
    program("curl")
    folder, server, checked = tmp_path / "reviews", None, 0
    env = environment(**index_for(folder))

    for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL):
        if server:
            block = block.replace("localhost:8080", server.url.removeprefix("http://"))
        assert "localhost" not in block
        if block == "pipeline serve reviews\n":
            server = serve(folder=folder)
        elif language == "python" and block.startswith("# "):
            (tmp_path / block.partition("\n")[0].removeprefix("# ")).write_text(block)
        for exchange in block.strip().split("\n\n") if language == "console" else ():
            lines = exchange.splitlines()
            script = PROGRAMS + "\n".join(line[2:] for line in lines if line.startswith("$ "))
            shown = "\n".join(line for line in lines if not line.startswith("$ "))
            ran = subprocess.run(
                ["sh", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=PATIENCE
            )
            assert ran.returncode == 0, ran.stderr
            pattern = ".*".join(map(re.escape, shown.split("...")))
            assert re.fullmatch(pattern, ran.stdout.strip(), re.DOTALL), ran.stdout
            checked += 1

    assert checked == 9
