"""Devices, variables, other environments, a service behind a stage, and the probe of memory."""

import base64
import contextlib
import importlib.metadata
import sys
import threading
import venv
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.served import ECHO, environment, run_command, until, write_folder
from tests.system.test_webhooks import receive  # noqa: F401 - a fixture
from tests.workers import states, wait_for_workers

TELLING = """
import os, probe
NAMES = ["CUDA_VISIBLE_DEVICES", "GREETING", "OMP_NUM_THREADS", "RANK"]
probe.note(__name__, [os.environ.get(name) for name in NAMES])
probe.note("variables", list(os.environ))
def predictor(inputs):
    return inputs
"""


def test_workers_are_spread_over_the_visible_devices_before_they_import_and_get_no_secret(serve, request):
    stages = {
        "default": {"env": {"GREETING": "hello", "OMP_NUM_THREADS": 3}},
        "predictor_1": {"workers": 2, "devices": [1, 2], "env": {"GREETING": "hi"}},
        "predictor_2": {"devices": []},
    }
    secrets = {
        "PIPELINE_WORKER_KEY": "secret",
        "PIPELINE_WORKER_KEYS": "a-long-secret",
        "PIPELINE_WEBHOOK_SECRET": "whsec_c2VjcmV0",
        "PIPELINE_NOTICE_WEBHOOK": request.getfixturevalue("receive")().url,
    }
    given = {"CUDA_VISIBLE_DEVICES": "4,GPU-abc,7", "RANK": "5"} | secrets
    server = serve(TELLING, TELLING, config={"stages": stages}, env=given)
    assert sorted(server.notes("predictor_1")) == [[device, "hi", "3", None] for device in ("7", "GPU-abc")]
    assert server.notes("predictor_2") == [["", "hello", "3", None]]
    assert [secrets.keys() & names for names in server.notes("variables")] == [set()] * 3
    assert {worker["hardware"].split("=")[1] for worker in wait_for_workers(server, 0, 2)} == {"7", "GPU-abc"}
    refused = run_command("check", server.folder, env=environment(CUDA_VISIBLE_DEVICES="2,3"))
    assert "names GPU 2, but CUDA_VISIBLE_DEVICES is '2,3'" in refused.stderr and "loading" not in refused.stdout


def link_into(packages, *names):
    for name in names:
        distribution = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            (packages / top).symlink_to(distribution.locate_file(top))


def test_a_stage_runs_in_its_own_environment_and_is_told_what_that_lacks(serve, tmp_path):
    own = "import clash, importlib.util, pipeline\ndef predictor(inputs):\n"
    own += "    return [pipeline.Done([clash.VERSION, bool(importlib.util.find_spec('starlette'))]) for _ in inputs]"
    folder = write_folder(tmp_path / "model", ECHO, own, ECHO, config={"stages": {"predictor_2": {"python": "env"}}})
    assert "stages.predictor_2.python names" in run_command("check", folder).stderr
    venv.create(folder / "env", symlinks=True)
    [packages] = folder.glob("env/lib/*/site-packages")
    (packages / "clash.py").write_text("VERSION = 2")
    link_into(packages, "msgspec", "psutil")
    refused = run_command("check", folder)
    assert refused.returncode == 1 and "loading" not in refused.stdout
    assert "env/bin/python -m pip install 'threadpoolctl>=3.5' 'apsw>=" in refused.stderr
    link_into(packages, "threadpoolctl", "apsw", "psycopg", "psycopg-binary", "typing-extensions")
    assert serve(folder=folder).predict([1])["outputs"] == [[2, False]]


@pytest.mark.slow
def test_an_interpreter_that_is_none_or_too_old_is_named(tmp_path):
    folder = write_folder(tmp_path, ECHO, config={"stages": {"default": {"python": "./old"}}})
    pretence = "import platform, runpy, sys; platform.python_version = lambda: '3.9.2'; del sys.argv[0]"
    (folder / "old").write_text(
        f'#!/bin/sh\nexec {sys.executable} -c "{pretence}; runpy.run_path(sys.argv[0], None, \'__main__\')" "$@"\n'
    )
    (folder / "old").chmod(0o700)
    assert "is Python 3.9.2; a worker needs 3.11 or later" in run_command("check", folder).stderr
    (folder / "old").write_text("#!/bin/sh\necho hello\n")
    assert "does not run as Python 3" in run_command("check", folder).stderr


FRONTING = """
import os, probe
probe.note("loads", os.getpid())
def predictor(inputs):
    if (probe.HERE / "down").exists():
        raise ConnectionError("refused")
    return [ValueError("bad") if x == "bad" else x for x in inputs]
"""


@contextlib.contextmanager
def service(down, authorization):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            is_known = (self.path, self.headers["Authorization"]) == ("/health?deep=1", authorization)
            self.send_response(401 if not is_known else 503 if down.exists() else 200)
            self.end_headers()

        def log_message(self, *words):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}/health?deep=1"
        server.shutdown()


@pytest.mark.parametrize("is_remote", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_stage_takes_work_only_while_its_service_is_healthy(serve, standalone, tmp_path, is_remote):
    (down := tmp_path / "model" / "down").parent.mkdir()
    down.touch()
    with service(down, "Bearer s3cret" if is_remote else f"Basic {base64.b64encode(b'me:s3cret@').decode()}") as place:
        own = {"health_url": f"http://me:s3cret%40@{place}"}
        if is_remote:
            own = {"health_url": f"http://{place}", "health_token": "s3cret", "workers": 0}
        config = {"worker_keys": ["worker-key"], "stages": {"default": own}}
        worker = server = serve(FRONTING, example=["a"], config=config, ready=False)
        if is_remote:
            worker = standalone.remote(server, "predictor_1", folder=server.folder)
        worker.wait_for_log(r"waiting for 127.0.0.1:\d+/health: it answered 503")
        assert server.notes("loads") == []
        down.unlink()
        assert server.wait_until_ready().predict(["a", "bad"])["outputs"] == ["a", None]
        down.touch()
        id = server.submit(["a", "b"])
        until(lambda: states(server, 0) == ["loading"])
        assert server.http.get("/health/ready").status_code == 503 and server.stages()[0]["depth"] == 2
        down.unlink()
        assert server.result(id)["outputs"] == ["a", "b"]
    assert len(server.notes("loads")) == 1 and "s3cret" not in worker.log


@pytest.mark.slow
def test_tune_finds_the_largest_batch_that_fits_and_it_is_kept(serve, tmp_path):
    raising = "def predictor(inputs):\n    if len(inputs) > 37: raise MemoryError\n    return inputs\n"
    dying = "import os\ndef predictor(inputs):\n    if len(inputs) > 20: os._exit(137)\n    return inputs\n"
    folder = write_folder(tmp_path / "model", raising, dying, ECHO, example=["a"])
    tuned = run_command("tune", folder, "--memory")
    verdicts = [line.split()[0] for line in tuned.stdout.splitlines() if "fit in memory" in line]
    assert (tuned.returncode, verdicts) == (0, ["37", "16", "256"]), tuned.stdout
    server = serve(folder=folder)
    assert server.predict(list(range(100)))["outputs"] == list(range(100))
    assert "memory" not in server.log
