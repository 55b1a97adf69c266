"""Workers that follow the load, as real processes. `tests/supervisor/test_scaling.py` tests the decision itself."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.command import run_here
from tests.http.harness import FIRST, SECOND, connect, post, read_reply
from tests.served import until, write_folder
from tests.workers import wait_for_workers

WAITING = """
import os, time
import probe

probe.note("loads", os.getpid())
if (probe.HERE / "broken").exists():
    raise MemoryError("the device is full")

def predictor(inputs):
    probe.note("calls", inputs)
    time.sleep(0.05 * (not (probe.HERE / "quick.open").exists()))
    return inputs
"""
UNLOADING = {"stages": {"default": {"unload_after": "0.5s", "max_batch_size": 4}}}


def growing(**settings):
    return {"stages": {"default": {"max_workers": 4, "batch_size": 2, **settings}}}


def wait_until_unloaded(server):
    until(lambda: not any(stage["workers"] for stage in server.stages()), "the stages to be unloaded")


@pytest.mark.both_indexes
def test_a_stage_grows_for_a_burst_says_why_and_runs_each_input_once(serve):
    server = serve(WAITING, config=growing())
    id = server.submit(list(range(4000)))
    until(lambda: server.metric("pipeline_workers", state="busy") == 4, "four busy workers")
    assert (server.metric("pipeline_workers_wanted"), server.stages()[0]["workers_wanted"]) == (4, 4)
    assert server.wait_for_log(r"scaling from 1 to 2 workers: \d+ s of work is waiting")
    assert run_here("reload", server.folder).returncode == 0
    until(lambda: len(server.stages()[0]["workers"]) == 4, "as many new workers")
    server.release("quick")
    assert server.result(id)["outputs"] == list(range(4000))
    assert sorted(value for call in server.notes("calls") for value in call) == list(range(4000))


@pytest.mark.slow
def test_it_shrinks_under_a_trickle_and_drops_no_input(serve):
    server = serve(WAITING, config=growing())
    id = server.submit(list(range(4000)))
    wait_for_workers(server, 0, 4)
    server.http.post(f"/jobs/{id}/cancel")
    until(lambda: server.predict(["x"])["outputs"] != ["x"] or len(server.stages()[0]["workers"]) < 4, seconds=90)
    assert "would have been enough" in server.log
    assert (server.metric("pipeline_jobs_total", status="failed"), server.metric("pipeline_worker_restarts_total")) == (
        0,
        0,
    )


@pytest.mark.slow
def test_a_new_worker_that_cannot_load_leaves_the_stage_as_it_was(serve):
    server = serve(WAITING, config=growing())
    (server.folder / "broken").touch()
    id = server.submit(list(range(2000)))
    server.wait_for_log("the stage could not grow: .*the device is full")
    server.wait_for_log("scaling from 2 to 1 workers: a new worker could not load")
    server.release("quick")
    assert (server.result(id)["status"], len(server.notes("loads"))) == ("succeeded", 2)


@pytest.mark.slow
@pytest.mark.both_indexes
def test_a_stage_on_other_machines_only_asks_for_workers(serve, standalone):
    server = serve(WAITING, config=growing(workers=0, unload_after="1s"), ready=False)
    server.wait_for_log("ready at")
    until(lambda: server.metric("pipeline_workers_wanted") == 0, "it to want none")
    assert server.http.get("/health/ready").status_code == 200
    server.submit(list(range(4000)))
    until(lambda: server.metric("pipeline_workers_wanted") == 1, "it to want one")
    standalone.on_index(server.folder, "predictor_1")
    until(lambda: server.metric("pipeline_workers_wanted") == 2, "it to want two")
    assert len(server.notes("loads")) == 1


@pytest.mark.both_indexes
def test_an_unloaded_stage_stays_ready_and_loads_once_for_many_callers(serve):
    server = serve(WAITING, SECOND, config=UNLOADING, example=["example"])
    until(
        lambda: (
            server.http.get("/health/ready").status_code != 200 or not any(own["workers"] for own in server.stages())
        )
    )
    assert [server.http.get(path).status_code for path in ("/health/ready", "/health")] == [200, 200]
    until(lambda: len(server.tree()) == 3, "only the supervisor, and the HTTP process with its guard")
    until(lambda: server.metric("pipeline_workers_wanted") == 0, "the HTTP process to hear that none is wanted")
    assert server.http.get("/stages").json()["bottleneck"]["kind"] == "idle"
    before = len(server.notes("calls"))
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(lambda value: server.predict([value])["outputs"], range(12))) == [
            [value] for value in range(12)
        ]
    assert len(server.notes("loads")) == 2
    assert sorted(value for call in server.notes("calls")[before:] for value in call) == list(range(12))
    wait_until_unloaded(server)
    assert server.metric("pipeline_worker_restarts_total") == 0


@pytest.mark.slow
def test_a_stage_that_no_longer_loads_is_not_ready_and_a_reload_mends_it(serve):
    server = serve(WAITING, config=UNLOADING)
    wait_until_unloaded(server)
    (server.folder / "broken").touch()
    id = server.submit([1])
    until(lambda: server.http.get("/health/ready").status_code == 503, "readiness to fall")
    write_folder(server.folder, FIRST)
    assert run_here("reload", server.folder).returncode == 0
    assert server.result(id)["outputs"] == [1]
    wait_until_unloaded(server)
    assert server.http.get("/health/ready").status_code == 200


def test_a_reload_of_an_unloaded_stage_still_has_to_pass_the_example(serve):
    server = serve(WAITING, config=UNLOADING, example=["example"])
    wait_until_unloaded(server)
    (server.folder / "predictor_1.py").write_text("def predictor(inputs):\n    raise ValueError('a slip')\n")
    assert "the old code still serves" in run_here("reload", server.folder).stderr
    assert server.predict([1])["outputs"] == [1]


@pytest.mark.slow
def test_a_stop_loads_the_stage_that_a_waiting_caller_still_needs(serve):
    server = serve(FIRST, SECOND, config={"stages": {"predictor_2": {"unload_after": "0.1s"}}})
    until(lambda: not server.stages()[1]["workers"], "the second stage to be unloaded")
    with connect(server, post("/predict", [{"hold": "call"}])) as waiting:
        server.wait_until_held("call")
        server.process.send_signal(signal.SIGTERM)
        server.wait_for_log("draining")
        server.release("call")
        assert read_reply(waiting).status_code == 200
    assert server.process.wait(60) == 0
