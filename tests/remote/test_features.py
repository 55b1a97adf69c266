"""What works on the index, on remote workers."""

import socket

import pytest

from tests.command import run_here
from tests.served import PATIENCE, until
from tests.workers import KEY, states, wait_for_workers

pytestmark = pytest.mark.slow

SPLITTING = """
import pipeline
def predictor(inputs):
    return [pipeline.Many(x.split("+")) for x in inputs]
"""
GATHERING = """
import ctypes, os, probe
RANK = os.environ["RANK"]
probe.note("loads", os.getpid())

def predictor(inputs):
    words = [word for parts in inputs for word in parts]
    if "huge" in words or words.count("large") > 2:
        raise MemoryError
    if f"stick{RANK}" in words:
        ctypes.PyDLL(None).sleep(600)
    if f"die{RANK}" in words:
        os._exit(9)
    return ["old " + " ".join(parts) for parts in inputs]

def finalize(inputs, outputs):
    probe.note("finalized", outputs)
"""


def start(serve, **own):
    stages = {"predictor_2": {"workers": 0, "gather": True, "attempts": 1, **own}}
    server = serve(SPLITTING, GATHERING, example=["a+b"], config={"worker_keys": [KEY], "stages": stages}, ready=False)
    server.wait_for_log("ready at")
    return server


def codes(job):
    return [error["code"] for error in job["errors"]]


def test_ranks_gather_finalize_faults_and_a_reload(serve, standalone):
    server = start(serve, ranks=2, timeout=5)
    worker = standalone.remote(server, "predictor_2")
    job = server.result(server.submit(["a+b", "huge", *["large"] * 5, "die1", "c"]))
    assert job["outputs"] == ["old a b", None, *["old large"] * 5, None, "old c"]
    assert codes(job) == ["out_of_memory", "worker_crashed"]
    assert codes(server.result(server.submit(["stick1"]))) == ["stage_timeout"]
    assert server.result(server.submit(["d"]))["outputs"] == ["old d"]
    until(lambda: ["old d"] in worker.notes("finalized"))
    (worker.folder / "predictor_2.py").write_text(GATHERING.replace("old", "new"))
    assert run_here("reload", worker.folder).returncode == 0
    assert server.result(server.submit(["e"]))["outputs"] == ["new e"]
    assert worker.stop() == 0
    until(lambda: states(server, 1) == [])


def test_a_key_that_is_withdrawn_ends_a_running_worker(serve, standalone):
    server = start(serve, ranks=2)
    worker = standalone.remote(server, "predictor_2", url=f"unix:{server.folder}/.pipeline/workers.sock")
    wait_for_workers(server, 1)
    assert server.stop() == 0
    serve(ready=False, env={"PIPELINE_WORKER_KEYS": "another-key"})
    assert worker.process.wait(PATIENCE) == 1 and "none of the server's worker_keys" in worker.log


def launch(server, standalone, source=GATHERING):
    """Two ranks, as Open MPI starts them on two machines."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"PIPELINE_WORKER_KEY": KEY, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port - 1)}
    shared |= {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "0", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}
    for rank in "01":
        folder, env = standalone.copy(server, "predictor_2"), shared | {"OMPI_COMM_WORLD_RANK": rank}
        (folder / "predictor_2.py").write_text(source)
        yield standalone.on_index(folder, "predictor_2", "--connect", server.url, env=env)


def test_ranks_under_a_launcher_may_take_long_over_their_first_call(serve, standalone):
    server = start(serve, timeout=10)
    compiling = "import functools, time\nonce = functools.cache(lambda: time.sleep(23))\n"
    leader, follower = launch(server, standalone, compiling + "def predictor(inputs):\n    return once() or inputs\n")
    leader.wait_for_log("serving predictor_2")
    assert server.result(server.submit(["a+b"]))["outputs"] == [["a", "b"]]
    assert follower.log.count("loading (pid") == 1


def test_ranks_on_several_machines_meet_over_tcp_and_again_after_a_fault(serve, standalone):
    server = start(serve)
    ranks = list(launch(server, standalone))
    for fault in ("die0", "die1"):
        assert codes(server.result(server.submit([fault]))) == ["worker_crashed"]
        assert server.result(server.submit(["a+b"]))["outputs"] == ["old a b"]
    assert ranks[0].stop() == 0 and ranks[1].process.wait(PATIENCE) == 0
