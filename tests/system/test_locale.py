"""Text outside ASCII, where the locale knows no other."""

import subprocess
import sys

import pytest

from tests.served import PATIENCE, environment, run_command, write_folder

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
ACCENTED = """
import os
from pathlib import Path

def predictor(inputs):
    print("caf\\xe9")
    if "fail" in inputs:
        raise ValueError("d\\xe9j\\xe0")
    return [[x.name, x.read_text()] if isinstance(x, Path) else os.environ[x] for x in inputs]
"""


def accented_folder(tmp_path):
    folder = write_folder(tmp_path / "modèle", ACCENTED, example=["WRITTEN"])
    config = "stages: {default: {env: {WRITTEN: né ☃, PASSED: '${GIVEN}'}}}"
    (folder / "config.yaml").write_text(config, encoding="utf-8")
    return folder


@pytest.mark.slow
def test_it_arrives_through_a_server(serve, tmp_path):
    server = serve(folder=accented_folder(tmp_path), env=ASCII | {"GIVEN": "où"})
    assert server.predict(["WRITTEN", "PASSED"])["outputs"] == ["né ☃", "où"]
    assert server.predict(["fail"])["errors"][0]["message"] == "ValueError: déjà"
    reply = server.http.post("/predict", files=[("inputs", ("été.txt", "août".encode()))])
    assert reply.json()["outputs"] == [["été.txt", "août"]]
    assert "café" in server.log
    for command in ("status", "reload"):
        ended = run_command(command, server.folder, env=environment(**ASCII))
        assert ended.returncode == 0, ended.stderr


def test_it_arrives_through_pipeline(tmp_path):
    code = (
        "import pipeline, sys\nwith pipeline.Pipeline(sys.argv[1]) as model: print(ascii(model.predict(['WRITTEN'])))"
    )
    command = [sys.executable, "-c", code, accented_folder(tmp_path)]
    printed = subprocess.check_output(command, env=environment(**ASCII, GIVEN="où"), text=True, timeout=PATIENCE)
    assert ascii(["né ☃"]) in printed
