import signal

import pytest

from tests.served import until
from tests.system.calls.places import in_places

COMMON = """
import asyncio, os, threading, time, pipeline, probe
from pathlib import Path
probe.note("loads", os.getpid())

def steps(x):
    probe.note("calls", x)
    kind, _, name = x.partition(" ")
    while kind in ("hold", "die") and not Path(f"{name}.open").exists():
        yield
    if kind == "die" and name:
        os._exit(3)
    if kind == "raise":
        raise ValueError(x)
    if kind == "stick":
        time.sleep(600)
    if kind == "retry" and not Path(name).exists():
        Path(name).touch()
        raise pipeline.Retry(0)
"""
THREADS = (
    COMMON
    + """
def predictor(inputs):
    for x in inputs:
        for _ in steps(x):
            time.sleep(0.05)
    return [x.upper() for x in inputs]
"""
)
TASKS = (
    COMMON
    + """
async def own_loop():
    return asyncio.get_running_loop()
LOOP = pipeline.run_async(own_loop())

async def predictor(inputs):
    assert asyncio.get_running_loop() is LOOP and threading.current_thread() is threading.main_thread()
    for x in inputs:
        for _ in steps(x):
            await asyncio.sleep(0.05)
    return [x.upper() for x in inputs]
"""
)
both_kinds = pytest.mark.parametrize("source", [THREADS, TASKS], ids=["threads", "tasks"])
both_kinds_and_places = pytest.mark.parametrize(
    ("start", "source"),
    [("local", THREADS), ("local", TASKS), pytest.param("remote", THREADS, marks=pytest.mark.slow)],
    ids=["local-threads", "local-tasks", "remote-threads"],
    indirect=["start"],
)


def codes(job):
    return [error["code"] for error in job["errors"]]


@both_kinds_and_places
def test_calls_overlap_up_to_the_limit_and_each_has_its_own_outcome(start, source):
    server, worker = start(source, concurrency=4, batch_size=1, rate_limit="500/s")
    slow = server.submit(["hold a"] * 3)
    until(lambda: len(worker.notes("calls")) == 3)
    quick = server.predict(["x", "raise y", "retry once", "z"])
    assert (quick["outputs"], codes(quick)) == (["X", None, "RETRY ONCE", "Z"], ["predictor_error"])

    full = server.submit(["hold b", "later"])
    until(lambda: "hold b" in worker.notes("calls"))
    assert (server.job(full, 0.3)["status"], "later" in worker.notes("calls")) == ("running", False)
    worker.release("b")
    assert server.result(full)["outputs"] == ["HOLD B", "LATER"]

    worker.process.send_signal(signal.SIGTERM)
    worker.wait_for_log("draining")
    worker.release("a")
    assert worker.process.wait(30) == 0
    assert worker.notes("calls").count("hold a") == 3
    if worker is not server:
        assert server.result(slow)["status"] == "succeeded"


@pytest.mark.slow
def test_a_poison_input_among_200_calls_is_found_and_fails_alone(start):
    server, worker = start(TASKS, concurrency=200, batch_size=1, attempts=1)
    inputs = ["hold a"] * 120 + ["die b"] + ["hold a"] * 79
    id = server.submit(inputs)
    until(lambda: len(worker.notes("calls")) == 200)
    worker.release("b")
    until(lambda: len(worker.notes("loads")) == 2)
    worker.release("a")
    job = server.result(id)
    assert job["outputs"] == [None if x == "die b" else x.upper() for x in inputs]
    assert codes(job) == ["worker_crashed"]


@pytest.mark.slow
def test_a_task_past_its_timeout_is_cancelled_and_the_worker_stays(start):
    server, worker = start(TASKS, concurrency=2, batch_size=2, timeout=0.5)
    job = server.predict(["x", "hold never"])
    assert (job["outputs"], codes(job)) == (["X", None], ["stage_timeout"])
    assert "timeout of 0.5 s" in job["errors"][0]["message"]
    assert len(worker.notes("loads")) == 1


@pytest.mark.slow
@both_kinds_and_places
def test_a_call_that_hangs_costs_the_worker_but_no_other_input(start, source):
    server, worker = start(source, concurrency=3, batch_size=1, timeout=1, attempts=1)
    stuck = server.submit(["stick"])
    until(lambda: worker.notes("calls"))
    others = server.submit(["a", "b", "c"])
    assert codes(server.result(stuck)) == ["stage_timeout"]
    assert server.result(others)["outputs"] == ["A", "B", "C"]
    assert server.predict(["after"])["outputs"] == ["AFTER"]
    until(lambda: server.metric("pipeline_worker_restarts_total", reason="timeout"))


FILES = """
import probe, tempfile
from pathlib import Path

def predictor(inputs):
    for i, x in enumerate(inputs):
        yield i, x
        path = Path(tempfile.mkdtemp(dir=probe.HERE), "out.txt")
        path.write_text(x)
        yield i, path

def finalize(inputs, outputs):
    probe.note("finalized", inputs)
"""


@pytest.mark.both_indexes
@in_places("local", "remote")
def test_streams_files_and_finalize_work_in_calls_that_overlap(start):
    server, worker = start(FILES, concurrency=8)
    inputs = [str(number) for number in range(30)]
    outputs = server.predict(inputs)["outputs"]
    assert [(text, server.http.get(file["url"]).text) for text, file in outputs] == list(
        zip(inputs, inputs, strict=True)
    )
    until(lambda: sorted(x for call in worker.notes("finalized") for x in call) == sorted(inputs))


SHARED_BUFFER = """
import asyncio
import numpy as np
BUFFER, ALL_CAME = np.zeros(10_000, int), asyncio.Barrier(8)

async def predictor(inputs):
    await ALL_CAME.wait()
    BUFFER[:] = inputs[0]
    return [BUFFER]
"""


def test_tasks_may_write_their_outputs_to_one_buffer(serve):
    last = "def predictor(inputs):\n    return [int(x.mean()) for x in inputs]\n"
    server = serve(SHARED_BUFFER, last, config={"stages": {"predictor_1": {"concurrency": 8, "batch_size": 1}}})
    assert server.predict(list(range(8)))["outputs"] == list(range(8))


@pytest.mark.slow
@both_kinds
def test_time_in_which_a_call_could_not_run_does_not_count_against_it(serve, source):
    source = source.replace('if kind == "stick":\n        time.sleep(600)', 'if kind == "block":\n        block(3)')
    source += "import ctypes\nblock = ctypes.PyDLL(None).sleep if 'LOOP' not in dir() else time.sleep\n"
    server = serve(source, config={"stages": {"default": {"concurrency": 2, "batch_size": 1, "timeout": 2}}})
    waiting = server.submit(["hold a"])
    until(lambda: server.notes("calls"))
    assert server.predict(["block"])["outputs"] == ["BLOCK"]
    (worker := server.worker(0)).suspend()
    assert server.job(waiting, 2.5)["status"] == "running"
    worker.resume()
    assert server.predict(["x"])["outputs"] == ["X"]
    server.release("a")
    assert server.result(waiting)["outputs"] == ["HOLD A"]
    assert server.notes("calls").count("hold a") == 1
