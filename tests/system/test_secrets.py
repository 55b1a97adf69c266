"""User code inherits no secret of the settings that is not its own, and every ordinary variable."""

import json
import subprocess
import sys

import pytest

from tests.served import PATIENCE, environment, run_command, until, write_folder
from tests.workers import KEY

NOTING = "import os, probe\nprobe.note(__name__, dict(os.environ))\n"
STAGE = NOTING + "def predictor(inputs):\n    return inputs\n"
CONFIG = """
api_keys: ["${A}"]
worker_keys: ${B}
webhook_secret: ${C}
notice_webhook: http://${HOST}:1/hooks/${D}
drain: ${DRAIN}
stages:
  default:
    env: {SHARED_TOKEN: "${SHARED}"}
  predictor_2:
    <<: {health_token: "${E}"}
    env:
      HF_TOKEN: ${F}
      LOGIN: ${DB_PASSWORD}
      CACHE: redis://:${G}@${HOST}
      KEY_FILE: ${MODELS}/key
      TOKENIZERS_PARALLELISM: ${PARALLEL}
      REGION: ${REGION}
"""
SERVERS = {"A": "api-key", "B": KEY, "C": "c2VjcmV0", "D": "hook", "PIPELINE_WEBHOOK_SECRET": "c2VjcmV0"}
SECONDS = {"E": "e", "F": "f", "G": "g", "DB_PASSWORD": "p", "PIPELINE_STAGES_PREDICTOR_2_HEALTH_TOKEN": "t"}
STAGES = {"SHARED": "s"}
ORDINARY = {"HOST": "127.0.0.1", "DRAIN": "5", "MODELS": "/models", "PARALLEL": "false", "REGION": "eu", "MY_KEY": "k"}
ALL = SERVERS | SECONDS | STAGES | ORDINARY


@pytest.fixture
def folder(tmp_path):
    folder = write_folder(tmp_path / "model", STAGE, STAGE)
    (folder / "config.yaml").write_text(CONFIG)
    (folder / "example.py").write_text(NOTING + "example = [1]\n")
    (folder / "extra_prometheus_metrics.py").write_text(NOTING + "def get_prometheus_metrics(): pass\n")
    return folder


def inherited(folder, module, names=ALL):
    """By each process that has imported the module."""
    lines = (folder / f"{module}.notes").read_text().splitlines()
    return [{name: value for name, value in json.loads(line).items() if name in names} for line in lines]


def check_stages(folder, loads=1):
    assert inherited(folder, "predictor_1") == inherited(folder, "example") == [STAGES | ORDINARY] * loads
    assert inherited(folder, "predictor_2") == [SECONDS | STAGES | ORDINARY] * loads


@pytest.mark.slow
def test_under_serve_and_after_a_reload_and_for_a_worker_that_dials_in(serve, standalone, folder):
    server = serve(folder=folder, env=ALL)
    assert run_command("reload", folder).returncode == 0
    check_stages(folder, loads=2)
    server.http.get("/prometheus_metrics", headers={"Authorization": "Bearer api-key"})
    until((folder / "extra_prometheus_metrics.notes").exists)
    assert until(lambda: inherited(folder, "extra_prometheus_metrics")) == [ORDINARY]

    far = standalone.copy(server, "predictor_1")
    variables = ALL | {"PIPELINE_WORKER_KEY": KEY}
    standalone.on_index(far, "predictor_1", "--connect", server.url, env=variables).wait_for_log("serving")
    assert inherited(far, "predictor_1", variables) == [STAGES | ORDINARY]


def test_under_pipeline_which_reads_none_of_the_servers_keys(folder):
    code = "import pipeline, sys\nwith pipeline.Pipeline(sys.argv[1]) as model: model.predict([1])"
    subprocess.run([sys.executable, "-c", code, folder], env=environment(**ALL), check=True, timeout=PATIENCE)
    check_stages(folder)


@pytest.mark.parametrize(
    ("index", "secrets"),
    [
        ("postgresql://${WHO}:${P}@${HOST}/db", {"P"}),
        pytest.param("${URL}", {"URL"}, marks=pytest.mark.slow),
        pytest.param("postgresql:///db?password=${P}", {"P"}, marks=pytest.mark.slow),
    ],
)
def test_of_the_index_url_only_the_password_is_secret(tmp_path, index, secrets):
    folder = write_folder(tmp_path, STAGE, config={"index": index})
    variables = {"WHO": "app", "P": "app", "HOST": "127.0.0.1", "URL": "postgresql://app:app@127.0.0.1/db"}
    variables["PIPELINE_INDEX"] = variables["URL"]
    assert run_command("check", folder, env=environment(**variables)).returncode == 0
    assert variables.keys() - inherited(folder, "predictor_1", variables)[0].keys() == {*secrets, "PIPELINE_INDEX"}
