"""`serve --no-workers`, with `pipeline worker` on the index."""

import signal

import pytest

from tests.served import ECHO, PATIENCE, until
from tests.workers import states, wait_for_workers

HOLDING = """
import os, probe
probe.note("loads", os.getpid())
def predictor(inputs):
    if "hold" in inputs:
        probe.hold("call")
    return [[x, os.getpid()] for x in inputs]
"""


def start(serve, **config):
    server = serve(ECHO, HOLDING, example=["a"], config=config, flags=["--no-workers"], ready=False)
    server.wait_for_log("leaving predictor_1, predictor_2 to")
    return server


@pytest.mark.both_indexes
def test_each_stage_runs_by_itself_and_outlives_the_server(serve, standalone, tmp_path):
    server = start(serve, api_keys=[], stages={"default": {"attempts": 1}})
    early, ready_file = server.submit(["a"]), tmp_path / "ready"
    second = standalone.on_index(server.folder, "predictor_2.py", "--ready-file", ready_file)
    second.wait_for_log("no example, so it learns from traffic")
    until(ready_file.exists)
    assert server.http.get("/health/ready").status_code == 503
    standalone.on_index(server.folder, "predictor_1", "--workers", "2")
    [[_, pid]] = server.result(early)["outputs"]
    wait_for_workers(server, 0, 2)

    id = server.submit(["hold"])
    server.wait_until_held("call")
    server.kill()
    server = serve(flags=["--no-workers"])
    second.process.send_signal(signal.SIGTERM)
    until(lambda: not ready_file.exists())
    server.release("call")
    assert server.result(id)["outputs"] == [["hold", pid]] and server.notes("call-held") == [pid]
    assert second.process.wait(PATIENCE) == 0 and states(server, 1) == []


@pytest.mark.both_indexes
@pytest.mark.slow
def test_the_next_in_a_seat_frees_at_once_what_a_killed_one_held(serve, standalone, cli):
    server = start(serve)
    standalone.on_index(server.folder, "predictor_1")
    killed = standalone.on_index(server.folder, "predictor_2")
    id = server.submit(["hold"])
    server.wait_until_held("call")
    killed.kill()
    server.release("call")
    successor = standalone.on_index(server.folder, "predictor_2")
    successor.wait_for_log("serving predictor_2")
    [worker] = server.stages()[1]["workers"]
    assert server.result(id)["outputs"] == [["hold", worker["pid"]]]
    cli("workers", "stop", worker["id"], server.folder)
    assert successor.process.wait(PATIENCE) == 0


@pytest.mark.slow
def test_each_process_needs_only_its_own_secrets_but_the_same_stages(serve, standalone):
    config = {"api_keys": ["${API_KEY}"], "stages": {"predictor_1": {"env": {"TOKEN": "${MODEL_TOKEN}"}}}}
    server = serve(ECHO, config=config, flags=["--no-workers"], env={"API_KEY": "k"}, ready=False)
    server.wait_for_log("ready at")
    standalone.on_index(server.folder, "predictor_1", env={"MODEL_TOKEN": "t"})
    server.wait_until_ready()
    (server.folder / "predictor_2.py").write_text(ECHO)
    other = standalone.on_index(server.folder, "predictor_2")
    assert other.process.wait(PATIENCE) == 1
    assert "run the stages predictor_1, but here they are predictor_1, predictor_2" in other.log


@pytest.mark.slow
def test_a_silent_supervisors_batch_goes_to_another_and_its_worker_joins_again(serve, standalone):
    server = start(serve, stages={"default": {"attempts": 1}})
    standalone.on_index(server.folder, "predictor_1")
    frozen = standalone.on_index(server.folder, "predictor_2")
    id = server.submit(["hold"])
    [first] = server.wait_until_held("call")
    with server.write_lock():  # Or it might be frozen while it holds that.
        frozen.process.send_signal(signal.SIGSTOP)
        until(lambda: frozen.tree()[0].status() == "stopped")
    standalone.on_index(server.folder, "predictor_2")
    _, second = until(lambda: len(held := server.notes("call-held")) == 2 and held)
    server.release("call")
    assert server.result(id)["outputs"] == [["hold", second]]
    frozen.process.send_signal(signal.SIGCONT)
    assert {worker["pid"] for worker in wait_for_workers(server, 1, 2)} == {first, second}
