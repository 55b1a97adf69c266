"""The server is killed, and nothing that it accepted is lost."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.served import ECHO, is_gone, run_command, until

SIGNING = """
import probe

def predictor(inputs):
    for text in inputs:
        probe.note("ran-{stage}", text)
        if text.startswith("stop-at-{stage}"):
            probe.hold("gate-{stage}")
    return [text + "|{stage}" for text in inputs]
"""
WITH_A_CHILD = """
import ctypes, os, subprocess, probe

child = subprocess.Popen(["sleep", "600"])
WHEN = os.environ.get(__name__)
if WHEN == "loading":
    probe.hold("loading")

def predictor(inputs):
    if WHEN == "running":
        probe.note("running-held", 0)
        ctypes.PyDLL(None).sleep(600)
    return inputs
"""


@pytest.mark.both_indexes
def test_a_sigkill_to_everything_loses_nothing_and_repeats_no_finished_stage(serve):
    server = serve(*(SIGNING.format(stage=stage) for stage in (1, 2, 3)))
    jobs = {"ended": server.submit(["ended"])}
    ended = server.result(jobs["ended"])
    for stage in (3, 2, 1):
        jobs[f"stop-at-{stage}"] = server.submit([f"stop-at-{stage}"])
        server.wait_until_held(f"gate-{stage}")
        for text in (f"before-{stage}", f"large-before-{stage}" + "x" * 50_000):
            jobs[text] = server.submit([text])
        until(lambda stage=stage: server.stages()[stage - 1]["depth"] == 2, "two records to queue")

    server.kill()
    for stage in (1, 2, 3):
        server.release(f"gate-{stage}")
    server = serve()

    assert server.job(jobs["ended"]) == ended
    for text, id in jobs.items():
        assert server.result(id)["outputs"] == [f"{text}|1|2|3"]
    for stage in (1, 2, 3):
        ran = [text.partition("|")[0] for text in server.notes(f"ran-{stage}")]
        assert sorted(ran) == sorted([*jobs, f"stop-at-{stage}"])
    assert server.metric("pipeline_jobs_total") == len(jobs)


def test_a_sigkill_to_the_supervisor_alone_leaves_no_process(serve):
    doing = {"predictor_1": "idle", "predictor_2": "running", "predictor_3": "loading"}
    server = serve(*[WITH_A_CHILD] * 3, env=doing, ready=False)
    id = server.submit(["a"])
    server.wait_until_held("running")
    server.wait_until_held("loading")
    tree = server.tree()
    assert [process.name() for process in tree].count("sleep") == 3

    server.process.kill()
    until(lambda: all(map(is_gone, tree)), "the children to follow", seconds=10)

    port = server.url.rpartition(":")[2]
    assert serve(flags=["--port", port]).result(id)["outputs"] == ["a"]


@pytest.mark.slow
def test_deadlines_and_retention_do_not_count_the_time_when_no_server_ran(serve):
    server = serve(SIGNING.format(stage=1), config={"keep_results": 8})
    ended = server.submit(["ended"])
    server.result(ended)
    server.submit(["stop-at-1"])
    server.wait_until_held("gate-1")
    waiting = server.submit(["waiting"], queue_timeout=8)
    server.kill()
    server.release("gate-1")
    time.sleep(8)  # The passing of time is what is being tested.

    server = serve()

    assert server.job(ended)["status"] == "succeeded"
    assert server.result(waiting)["status"] == "succeeded"


@pytest.mark.slow
@pytest.mark.sqlite_only
def test_another_process_that_holds_the_write_lock_only_delays_jobs(serve):
    server = serve(ECHO)
    other = sqlite3.connect(server.folder / ".pipeline" / "index.db", isolation_level=None, timeout=60)
    other.execute("BEGIN IMMEDIATE")
    with ThreadPoolExecutor(5) as pool:
        replies = [pool.submit(server.predict, [number]) for number in range(5)]
        release_at = time.monotonic() + 6
        while time.monotonic() < release_at:
            assert server.http.get("/health/live", timeout=4).status_code == 200
            assert server.http.get("/metrics", timeout=4).status_code == 200
            time.sleep(0.2)
        assert not any(reply.done() for reply in replies)
        other.close()

        assert [reply.result()["outputs"] for reply in replies] == [[number] for number in range(5)]
    assert "locked" not in server.log
    assert server.metric("pipeline_worker_restarts_total") == 0


@pytest.mark.both_indexes
@pytest.mark.slow
def test_twelve_workers_start_on_an_empty_folder_and_run_each_input_once(serve):
    stages = [SIGNING.format(stage=stage) for stage in (1, 2)]
    server = serve(*stages, config={"stages": {"default": {"workers": 6, "batch_size": 4}}})
    texts = [str(number) for number in range(600)]

    assert server.predict(texts)["outputs"] == [f"{text}|1|2" for text in texts]
    assert sorted(server.notes("ran-1")) == sorted(texts)
    assert len(server.notes("ran-2")) == len(texts)
    assert [len(stage["workers"]) for stage in server.stages()] == [6, 6]
    assert "locked" not in server.log


@pytest.mark.both_indexes
def test_a_changed_list_of_stages_is_refused_until_the_unfinished_jobs_are_dealt_with(serve):
    server = serve(SIGNING.format(stage=1))
    id = server.submit(["stop-at-1"])
    server.wait_until_held("gate-1")
    server.kill()
    (server.folder / "predictor_0.py").write_text(ECHO)

    refused = run_command("serve", server.folder, "--port", 0)

    assert refused.returncode == 1
    assert "now predictor_0, predictor_1" in refused.stderr
    assert "--cancel-unfinished" in refused.stderr
    server = serve(flags=["--cancel-unfinished"])
    assert [(error["stage"], error["code"]) for error in server.job(id)["errors"]] == [("predictor_1", "cancelled")]
    assert server.http.post(f"/jobs/{id}/retry").status_code == 409
    assert server.predict(["new"])["outputs"] == ["new|1"]


FIRST_WORKER_WAITS = """
import os, sys, time
if "worker_process" in sys.argv:
    open(f"{__file__}.{os.getpid()}", "w").close()
    while not os.path.exists(f"{__file__}.go"):
        time.sleep(0.01)
"""


def test_a_starting_worker_that_outlives_its_server_does_not_register_with_the_next(serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FIRST_WORKER_WAITS)
    first = serve(ECHO, env={"PYTHONPATH": str(tmp_path)}, ready=False)
    [mark] = until(lambda: list(tmp_path.glob("sitecustomize.py.*")), "the worker")
    orphan = psutil.Process(int(mark.suffix[1:]))
    try:
        others = [own for own in first.tree() if own != orphan]
        for process in sorted(others, key=lambda own: own.name() != "sh"):  # First those that would take it along.
            process.kill()
        first.process.wait()
        server = serve()
    finally:
        (tmp_path / "sitecustomize.py.go").touch()
    until(lambda: is_gone(orphan), "the orphan to end")

    assert [worker["pid"] == orphan.pid for worker in server.stages()[0]["workers"]] == [False]
