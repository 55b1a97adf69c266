"""SIGTERM and Ctrl-C."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.served import ECHO, PATIENCE, is_gone, until

GATED = """
import probe

def predictor(inputs):
    if "hold" in inputs:
        probe.hold("gate")
    return inputs
"""


def to_the_supervisor(server):
    server.process.terminate()


def ctrl_c(server):
    os.killpg(server.process.pid, signal.SIGINT)


def to_every_process(server):
    for process in server.tree():
        process.terminate()


@pytest.mark.both_indexes
@pytest.mark.parametrize("ask_to_stop", [to_the_supervisor, ctrl_c, to_every_process])
def test_a_drain_answers_those_who_wait_and_takes_nothing_new(serve, ask_to_stop):
    server = serve(GATED, ECHO, config={"drain": 60})
    ended = server.submit(["ended"])
    server.result(ended)
    tree = server.tree()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.http.post, "/predict", json={"inputs": ["hold"]})
        server.wait_until_held("gate")

        ask_to_stop(server)

        until(lambda: server.http.get("/health/ready").status_code == 503, "ready to fail")
        assert server.http.get("/health/live").status_code == 200
        assert server.job(ended)["outputs"] == ["ended"]
        refused = server.http.post("/jobs", json={"inputs": ["late"]})
        assert (refused.status_code, "retry-after" in refused.headers) == (503, True)
        server.release("gate")
        assert (waiting.result().status_code, waiting.result().json()["outputs"]) == (200, ["hold"])
    assert server.process.wait(30) == 0
    assert all(map(is_gone, tree))
    assert "Traceback" not in server.log


@pytest.mark.both_indexes
@pytest.mark.slow
def test_what_outlasts_the_drain_is_kept_and_uses_no_attempt(serve):
    server = serve(GATED, config={"drain": 3, "stages": {"default": {"attempts": 1}}})
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.http.post, "/predict", json={"inputs": ["hold"]})
        server.wait_until_held("gate")
        queued = server.submit(["queued"])

        assert server.stop() == 0

        reply = waiting.result()
    assert (reply.status_code, reply.headers["location"]) == (202, f"/jobs/{reply.json()['id']}")
    server.release("gate")
    server = serve()
    assert server.result(reply.json()["id"])["outputs"] == ["hold"]
    assert server.result(queued)["outputs"] == ["queued"]
    assert server.metric("pipeline_worker_restarts_total") == 0


def test_a_second_signal_cuts_the_drain_short(serve):
    server = serve(GATED, config={"drain": "1h"})
    server.submit(["hold"])
    server.wait_until_held("gate")
    server.process.terminate()
    server.wait_for_log("draining")

    assert server.stop(signal.SIGINT) == 0


@pytest.mark.slow
def test_a_drain_does_not_wait_for_a_model_to_load_or_for_its_threads(serve):
    threaded = "import threading, time\nthreading.Thread(target=time.sleep, args=[600]).start()\n" + ECHO
    server = serve(threaded, "import probe\nprobe.hold('gate')\n" + ECHO, config={"drain": "1h"}, ready=False)
    server.wait_until_held("gate")
    server.wait_for_log("predictor_1 .* ready")
    tree = server.tree()

    server.process.terminate()

    assert server.process.wait(PATIENCE) == 0
    assert all(map(is_gone, tree))
