"""A signal to every process at once, as a service manager sends it, is never an input's fault."""

import contextlib
import signal
import time
from signal import SIGHUP, SIGINT, SIGTERM

import psutil
import pytest

from tests.served import PATIENCE, is_gone, until
from tests.workers import KEY

# Each function is one way to depend on a child. There is no example, which would tell a broken model from a bad input.
WITH_CHILDREN = """
import os, probe, signal, subprocess, sys
from concurrent.futures import ProcessPoolExecutor

def wait():
    if not (probe.HERE / "gate.open").exists():
        child = subprocess.Popen(["sleep", "600"])
        probe.note("gate-held", child.pid)
        return child.wait()

def predictor(inputs):
    if inputs == ["bad"] or wait():
        raise RuntimeError("it failed")
    return inputs

def predictor_returns(inputs):
    return [RuntimeError("it failed")] if wait() else inputs

def predictor_miscounts(inputs):
    return [] if wait() else inputs

def predictor_exits(inputs):
    return sys.exit(3) if wait() else inputs

def predictor_yields(inputs):
    from pipeline import End
    yield 0, RuntimeError("it failed") if wait() else End(inputs[0])

def predictor_forks(inputs):
    with ProcessPoolExecutor(1) as pool:
        pool.submit(probe.hold, "gate").result()
    return inputs

def predictor_handles(inputs):
    signal.signal(signal.SIGTERM, lambda *_: None)
    return predictor(inputs)

def predictor_dies(inputs):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    probe.hold("gate")
    return inputs

def predictor_signals_itself(inputs):
    os.kill(os.getpid(), signal.SIGTERM)
    raise RuntimeError("it failed")
"""
WAYS = [None, "returns", "miscounts", "exits", "yields", "forks", "handles", "dies"]
ONE_TRY = {"attempts": 1, "batch_size": 1}


def signal_all(running, number, *, children_first):
    """With the children first, those who decide hear of the stop only after it has had its effect."""
    tree = running.tree()
    held = [psutil.Process(pid) for pid in running.notes("gate-held")]
    for process in held if children_first else ():
        process.send_signal(number)
    time.sleep(0.03 * children_first)  # This is the gap under test, and waits for nothing.
    for process in reversed(tree) if children_first else tree:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    assert running.process.wait(PATIENCE) == 0
    until(lambda: all(map(is_gone, tree)))


@pytest.mark.parametrize(
    ("number", "children_first", "ways"),
    [
        (SIGTERM, True, WAYS),
        pytest.param(SIGTERM, False, WAYS, marks=pytest.mark.slow),
        pytest.param(SIGINT, True, WAYS[:2], marks=pytest.mark.slow),
        pytest.param(SIGHUP, True, [None, "forks"], marks=pytest.mark.slow),
    ],
)
def test_a_good_input_runs_again_after_the_restart(serve, number, children_first, ways):
    config = {"drain": 60, "stages": {"default": ONE_TRY | {"workers": len(ways)}}}
    server = serve(WITH_CHILDREN, config=config)
    ids = [server.submit([way], **{"function": way} if way else {}) for way in ways]
    until(lambda: len(server.notes("gate-held")) == len(ways))

    signal_all(server, number, children_first=children_first)

    server.release("gate")
    server = serve(env={"PIPELINE_STAGES_DEFAULT_WORKERS": "1"})
    assert [server.result(id)["outputs"] for id in ids] == [[way] for way in ways]
    assert server.metric("pipeline_worker_restarts_total") == 0


@pytest.mark.slow
def test_the_same_holds_for_ranks_that_have_dialled_in(serve, standalone):
    config = {"worker_keys": [KEY], "stages": {"default": ONE_TRY | {"ranks": 2}}}
    server = serve(WITH_CHILDREN, config=config, flags=["--no-workers"], ready=False)
    server.wait_for_log("ready at")
    worker = standalone.remote(server, "predictor_1")
    id = server.submit(["good"])
    until(lambda: len(worker.notes("gate-held")) == 2)

    signal_all(worker, signal.SIGTERM, children_first=True)

    worker.release("gate")
    standalone.remote(server, "predictor_1", folder=worker.folder)
    assert server.result(id)["outputs"] == ["good"]


@pytest.mark.slow
def test_without_a_stop_an_input_still_fails(serve):
    server = serve(WITH_CHILDREN, config={"stages": {"default": ONE_TRY}})
    assert server.predict(["a"], function="signals_itself")["errors"][0]["code"] == "worker_crashed"
    id = server.submit(["a"])
    psutil.Process(server.wait_until_held("gate")[0]).terminate()
    assert server.result(id)["errors"][0]["code"] == "predictor_error"
