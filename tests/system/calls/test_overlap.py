"""A busy worker, whose next batch is claimed and whose last is committed while its model runs."""

import itertools

import pytest

from tests.served import until
from tests.system.calls.places import LOCAL_ON_BOTH_INDEXES, SLOW_REMOTE, start_stage
from tests.workers import standalone_in

BUSY = """
import ctypes, os, time, probe
import numpy as np
probe.note("loads", os.getpid())
BUFFER = np.zeros(8, int)

def predictor(inputs):
    probe.note("calls", inputs)
    [x] = inputs
    time.sleep(0.003)
    if x == "die":
        os._exit(3)
    if x == "oom":
        raise MemoryError
    if x == "keep the GIL":
        ctypes.PyDLL(None).sleep(600)
    if x == "hold":
        probe.hold("gate")
    BUFFER[0] = x if isinstance(x, int) else -1
    return [BUFFER[:1]]
"""


def companions(server):
    return [process for process in server.tree() if "companion_process" in process.cmdline()]


@pytest.fixture(scope="module", params=[LOCAL_ON_BOTH_INDEXES, SLOW_REMOTE])
def stage(request, serve_for_module, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    with standalone_in(root) as standalone:
        server, worker = start_stage(
            request.param, serve_for_module, standalone, BUSY, folder=root / "model", batch_size=1, attempts=1
        )
        assert server.predict([1])["outputs"] == [[1]]
        assert not companions(server)
        yield server, worker


@pytest.fixture
def busy(stage):
    """Gives a worker that claims ahead, and a function that submits inputs to run just after a long run of others."""
    server, worker = stage
    assert server.predict([1])["outputs"] == [[1]]  # The test before may have ended the worker.
    if worker is server and not companions(server):
        for _ in itertools.takewhile(lambda _: not companions(server), range(20)):
            server.predict(list(range(200)))
        assert companions(server)
        server.predict(list(range(200)))

    def submit(*inputs, **fields):
        first = server.submit([*range(100), inputs[0]])
        return first, *[server.submit([x], **fields) for x in inputs[1:]]

    return server, worker, submit


def test_a_batch_held_ahead_honours_cancel_priority_and_queue_timeout(busy):
    server, worker, submit = busy
    first, cancelled, low = submit("hold", "cancelled", "low")
    late = server.submit(["late"], queue_timeout=2)
    worker.wait_until_held("gate")
    server.http.post(f"/jobs/{cancelled}/cancel")
    high = server.submit(["high"], priority=1)
    assert server.result(late)["status"] == "timed_out"
    assert server.job(low)["status"] == "queued"
    worker.release("gate")
    assert server.result(first)["outputs"] == [*([x] for x in range(100)), [-1]]
    assert [server.result(id)["status"] for id in (high, low)] == ["succeeded"] * 2
    assert worker.notes("calls")[-3:] == [["hold"], ["high"], ["low"]]


@pytest.mark.parametrize(
    ("bad", "code"), [("die", "worker_crashed"), pytest.param("oom", "out_of_memory", marks=pytest.mark.slow)]
)
def test_a_crash_costs_neither_the_batch_before_nor_the_one_held_ahead(busy, bad, code):
    server, worker, submit = busy
    calls = len(worker.notes("calls"))
    first, after = submit(bad, "after")
    job = server.result(first)
    assert [(error["index"], error["code"]) for error in job["errors"]] == [(100, code)]
    assert server.result(after)["status"] == "succeeded"
    assert [x for [x] in worker.notes("calls")[calls:]] == [*range(100), bad, "after"]


@pytest.mark.slow
def test_a_model_that_keeps_the_gil_leaves_the_index_free(busy):
    server, worker, submit = busy
    first, after = submit("keep the GIL", "after")
    until(lambda: ["keep the GIL"] in worker.notes("calls"))
    stuck = server.worker(0)
    try:
        until(lambda: server.stages()[0]["running"] == 1 and server.job(after)["status"] == "queued")
        assert server.http.post(f"/jobs/{first}/cancel").json()["outputs"][:100] == [[x] for x in range(100)]
    finally:
        stuck.kill()


@pytest.mark.both_indexes
def test_a_worker_goes_with_its_companion_and_no_input_is_blamed(serve):
    source = "import probe\ndef predictor(inputs):\n    probe.hold('gate')\n    yield from enumerate(inputs)\n"
    server = serve(source, config={"stages": {"default": {"attempts": 1}}})
    [companion], id = companions(server), server.submit(["a"])
    server.wait_until_held("gate")
    companion.kill()
    server.wait_for_log("lost its companion")
    server.release("gate")
    assert server.result(id)["outputs"] == [["a"]]


def test_a_function_that_turns_out_to_stream_gets_a_companion(serve):
    server = serve("def predictor(inputs):\n    return (pair for pair in enumerate(inputs))\n")
    assert not companions(server)
    assert [server.predict([x])["outputs"] for x in "ab"] == [[["a"]], [["b"]]]
    assert len(companions(server)) == 1
