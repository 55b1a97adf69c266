import contextlib
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.served import ECHO, run_command, until
from tests.workers import wait_for_workers

VERSIONED = """
import os, probe
from helper import SUFFIX
probe.note("loads", os.getpid())
{loading}
def predictor(inputs):
    if "hold" in inputs:
        probe.hold("call")
    return [f"{{x}}-{version}{{SUFFIX}}" for x in inputs]
"""


def write(folder, version, loading=""):
    draft = folder / "draft"
    draft.write_text(VERSIONED.format(version=version, loading=loading))
    draft.rename(folder / "predictor_2.py")


@pytest.fixture
def start(serve, tmp_path):
    def start(**options):
        (folder := tmp_path / "model").mkdir()
        (folder / "helper.py").write_text("SUFFIX = ''\n")
        return serve(ECHO, VERSIONED.format(version=1, loading=""), example=["a"], **options)

    return start


@contextlib.contextmanager
def under_load(server):
    """Fails unless every request succeeds, and ready never fails."""
    is_over = threading.Event()

    def call():
        for number in itertools.count():
            assert server.predict([number])["outputs"][0].startswith(f"{number}-")
            assert server.http.get("/health/ready").status_code == 200
            if is_over.wait(0.01):
                return

    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(call) for _ in range(2)]
        try:
            yield
        finally:
            is_over.set()
    for caller in callers:
        caller.result()


def test_a_reload_does_not_wait_for_the_example_of_a_stage_that_runs_elsewhere(serve):
    server = serve(ECHO, ECHO, ECHO, config={"stages": {"predictor_2": {"workers": 0}}}, example=["a"], ready=False)
    server.wait_for_log("ready at")
    (server.folder / "predictor_3.py").write_text("def predictor(inputs):\n    return list(inputs)\n")
    assert run_command("reload", server.folder).stdout == "reloaded predictor_1, predictor_3\n"


def test_a_reload_drops_no_request_and_bad_code_leaves_the_old_serving(start, cli):
    server = start()
    with under_load(server):
        write(server.folder, 2)
        done = run_command("reload", server.folder)
        assert (done.returncode, done.stdout) == (0, "reloaded predictor_1, predictor_2\n")
        assert server.predict(["a"])["outputs"] == ["a-2"]
        (server.folder / "predictor_1.py").write_text("def predictor(inputs):\n    return ['new'] * len(inputs)\n")
        for loading, why in [
            ("1 / 0", "ZeroDivisionError"),
            ("os.abort()", "signal 6"),
            ("del SUFFIX", "on the example"),
        ]:
            write(server.folder, 3, loading)
            failed = cli("reload", server.folder, status=1)
            assert why in failed.stderr and "the old code still serves" in failed.stderr
            assert server.predict(["a"])["outputs"] == ["a-2"]
    assert 'predictor_2.py", line' in failed.stderr
    until(lambda: [len(stage["workers"]) for stage in server.stages()] == [1, 1])
    assert server.metric("pipeline_worker_restarts_total") == 0


@pytest.mark.both_indexes
def test_a_running_batch_ends_with_the_old_code_and_other_stages_can_be_left(start, cli):
    server = start()
    id, first = server.submit(["hold"]), server.worker(0).pid
    server.wait_until_held("call")
    write(server.folder, 2)
    (server.folder / "config.yaml").write_text("drain: 5s\n")
    done = cli("reload", server.folder, "--stage", "predictor_2")
    assert done.stdout == "reloaded predictor_2; config.yaml has changed, which takes a restart\n"
    assert (server.predict(["a"])["outputs"], server.worker(0).pid) == (["a-2"], first)
    server.release("call")
    assert server.result(id)["outputs"] == ["hold-1"]

    (server.folder / "predictor_3.py").write_text(ECHO)
    assert "the stages are now predictor_1, predictor_2, predictor_3" in cli("reload", server.folder, status=1).stderr
    cli("reload", server.folder, "--stage", "predictor_7", status=2)
    server.kill()
    assert "no such workers are running" in cli("reload", server.folder, status=1).stderr


def test_watching_brings_in_each_change(start):
    server = start(flags=["--watch"])
    first = server.worker(0).pid
    write(server.folder, 2, "oops(")
    server.wait_for_log("notice: the reload failed.*SyntaxError")
    write(server.folder, 2, "probe.hold('for good')")
    server.wait_until_held("for good")
    write(server.folder, 2)
    until(lambda: server.predict(["a"])["outputs"] == ["a-2"])
    assert server.worker(0).pid == first
    (server.folder / "helper.py").write_text("SUFFIX = '!'\n")
    until(lambda: server.predict(["a"])["outputs"] == ["a-2!"])
    assert len(server.notes("loads")) == 4


@pytest.mark.slow
def test_workers_that_run_apart_are_reloaded_too_and_can_log_json(start, standalone, cli):
    server = start(config={"stages": {"predictor_2": {"workers": 0}}}, ready=False)
    worker = standalone.on_index(server.folder, "predictor_2", "--log-format", "json")
    wait_for_workers(server, 1)
    server.wait_for_log("ready at")
    write(server.folder, 2, "print('caf\\xe9 \\x1b[31m\"red\"\\nnext'); import pipeline; pipeline.notice('hello')")
    assert cli("reload", server.folder).stdout == "reloaded predictor_1\nreloaded predictor_2\n"
    assert server.predict(["a"])["outputs"] == ["a-2"]
    assert worker.stop() == 0
    lines = [json.loads(line) for line in worker.log.splitlines()]
    said = [(line["level"], line["message"]) for line in lines if line["source"] == "predictor_2"]
    assert {("info", 'café "red"'), ("info", "next"), ("warning", "hello")} <= set(said)
    assert all(line["time"].endswith("Z") for line in lines)
