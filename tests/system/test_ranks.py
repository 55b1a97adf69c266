import os
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.served import PATIENCE, is_gone, run_command, until, write_folder
from tests.workers import KEY, states, wait_for_workers

RANKED = """
import ctypes, os, probe
from pathlib import Path
RANK = int(os.environ["RANK"])
NAMES = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES"]
probe.note("loads", [os.getpid(), *map(os.environ.get, NAMES)])

def predictor(inputs, params):
    inputs = [x.read_text() if isinstance(x, Path) else x for x in inputs]
    probe.note(f"calls-{RANK}", [inputs, params])
    if "all raise" in inputs or f"{RANK} raises" in inputs:
        raise ValueError("no good")
    if f"{RANK} dies" in inputs:
        os._exit(9)
    if f"{RANK} sticks" in inputs:
        ctypes.PyDLL(None).sleep(600)
    return [f"{x} by {RANK}" for x in inputs]

async def predictor_count(inputs):
    steps = 0
    try:
        while steps < inputs[0]:
            steps += 1
            yield 0, steps
    finally:
        probe.note(f"steps-{RANK}", steps)

def finalize(inputs, outputs):
    probe.note("finalized", RANK)
"""


@pytest.fixture(scope="module")
def server(serve_for_module):
    own = {"ranks": 3, "devices": [0, 1, 2], "attempts": 1}
    return serve_for_module(
        RANKED, example=["a"], config={"stages": {"default": own}}, env={"CUDA_VISIBLE_DEVICES": "5,6,7"}
    )


def test_all_ranks_make_each_call_and_rank_0_counts(server):
    loads = sorted(load[1:] for load in server.notes("loads")[:3])
    assert loads == [[rank, rank, "3", "127.0.0.1", loads[0][4], "5,6,7"] for rank in "012"] and int(loads[0][4])
    before = len(server.notes("loads"))
    job = server.predict(["a", "all raise", "b"], params={"p": 1})
    assert (job["outputs"], job["errors"][0]["code"]) == (["a by 0", None, "b by 0"], "predictor_error")
    assert server.http.post("/predict", files=[("inputs", ("a.txt", b"text"))]).json()["outputs"] == ["text by 0"]
    assert server.notes("calls-0") == server.notes("calls-1") == server.notes("calls-2")
    assert set(until(lambda: server.notes("finalized"))) == {0}
    assert len(server.notes("loads")) == before and len(server.stages()[0]["workers"]) == 1


def test_the_ranks_step_and_close_a_generator_together(server):
    assert server.predict([3], function="count")["outputs"] == [[1, 2, 3]]
    id = server.submit([10**9], function="count")
    with server.events(id) as events:
        next(events)
    server.http.post(f"/jobs/{id}/cancel")
    until(lambda: all(len(server.notes(f"steps-{rank}")) == 2 for rank in range(3)))
    assert server.notes("steps-0") == server.notes("steps-1") == server.notes("steps-2")


@pytest.mark.parametrize(
    ("fault", "why"),
    [("2 raises", "raise in rank 2 but not in all"), ("0 raises", "rank 0"), ("1 dies", "status 9|lost rank 1")],
)
def test_a_fault_in_some_ranks_replaces_the_group_and_fails_only_its_input(server, fault, why):
    server.predict(["a"])
    before = [psutil.Process(load[0]) for load in server.notes("loads")[-3:]]
    job = server.predict([fault])
    assert job["errors"][0]["code"] == "worker_crashed"
    assert any(part in job["errors"][0]["message"] for part in why.split("|"))
    assert server.predict(["a"])["outputs"] == ["a by 0"]
    assert all(map(is_gone, before))


@pytest.mark.slow
def test_a_stuck_rank_meets_the_timeout(serve):
    server = serve(RANKED, config={"stages": {"default": {"ranks": 2, "timeout": 2}}})
    assert server.predict(["1 sticks"])["errors"][0]["code"] == "stage_timeout"
    assert server.predict(["a"])["outputs"] == ["a by 0"]
    assert server.stop() == 0


@pytest.mark.slow
def test_a_rank_that_cannot_load_stops_the_start_while_rank_0_waits_for_it(tmp_path):
    source = "import ctypes, os\nassert os.environ['RANK'] == '0', 'no shard'\nctypes.PyDLL(None).sleep(600)"
    failed = run_command("check", write_folder(tmp_path, source, config={"stages": {"default": {"ranks": 2}}}))
    assert failed.returncode == 1 and "AssertionError: no shard" in failed.stderr


REDUCING = """
import os, probe, torch, torch.distributed as dist
dist.init_process_group("gloo")
RANK = dist.get_rank()
probe.note("loads", [os.getpid(), RANK, os.environ["LOCAL_RANK"]])

def predictor(inputs):
    if RANK == 1 and -1 in inputs:
        raise ValueError("only here")
    if RANK == 1 and -2 in inputs:
        os._exit(9)
    shares = torch.tensor(inputs) * (RANK + 1)
    dist.all_reduce(shares)
    return shares
"""
GLOO = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def check_reducing(server):
    assert server.result(server.submit([1, 2]))["outputs"] == [3, 6]
    for poison in (-1, -2):
        job = server.result(server.submit([poison]))
        assert job["errors"][0]["code"] == "worker_crashed"
    assert server.result(server.submit([5]))["outputs"] == [15]
    assert sorted(load[1:] for load in server.notes("loads")[-2:]) == [[0, "0"], [1, "1"]]


@pytest.mark.slow
def test_an_all_reduce_on_gloo(serve):
    pytest.importorskip("torch")
    check_reducing(serve(REDUCING, example=[1], config={"stages": {"default": {"ranks": 2, "attempts": 1}}}, env=GLOO))


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["mpirun", "torchrun"])
def test_a_launcher_gives_the_ranks_and_the_group_is_still_replaced(serve, standalone, program, launcher):
    pytest.importorskip("torch")
    config = {"worker_keys": [KEY], "stages": {"default": {"attempts": 1}}}
    server = serve(REDUCING, example=[1], config=config, flags=["--no-workers"], ready=False)
    server.wait_for_log("ready at")
    if launcher == "mpirun":
        words = [
            program("mpirun"),
            "-n",
            "2",
            "--oversubscribe",
            "--bind-to",
            "none",
            "--mca",
            "oob_tcp_if_include",
            "lo",
        ]
        words += ["--allow-run-as-root"] * (os.geteuid() == 0)
        flags = []
    else:
        words = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--no-python"]
        words += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
        flags = ["--connect", server.url]
    group = standalone.on_index(
        server.folder, "predictor_1", *flags, launcher=words, env=GLOO | {"PIPELINE_WORKER_KEY": KEY}
    )
    check_reducing(server)
    [worker] = wait_for_workers(server, 0)
    assert run_command("workers", "stop", worker["id"], server.folder).returncode == 0
    assert group.process.wait(PATIENCE) == 0
    until(lambda: states(server, 0) == [])


HELD = """
import os, probe

def predictor(inputs):
    probe.note("calls", len(os.sched_getaffinity(0)))
    probe.hold("call")
    return inputs
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_the_mpirun_line_of_the_docs_keeps_the_cores_and_a_stop_blames_no_input(serve, standalone, program, number):
    page = (Path(__file__).parents[2] / "docs/placement.md").read_text()
    words = [program("mpirun"), *re.search(r"(?m)^mpirun (-n .*) pipeline worker", page)[1].split()]
    words += ["--oversubscribe", "--mca", "oob_tcp_if_include", "lo", *["--allow-run-as-root"] * (os.geteuid() == 0)]
    server = serve(HELD, config={"stages": {"default": {"attempts": 1}}}, flags=["--no-workers"], ready=False)
    server.wait_for_log("ready at")
    group = standalone.on_index(server.folder, "predictor_1", launcher=words)
    job = server.submit(["a"])
    until(lambda: len(server.notes("calls")) == 2)
    assert server.notes("calls") == [len(os.sched_getaffinity(0))] * 2

    group.process.send_signal(number)
    if number == signal.SIGUSR1:
        until(lambda: group.log.count("draining") == 2)
        server.release("call")
        assert group.process.wait(PATIENCE) == 0
    else:
        group.process.wait(PATIENCE)
        server.release("call")
        standalone.on_index(server.folder, "predictor_1")
    assert server.result(job)["outputs"] == ["a"]
    assert len(server.notes("calls")) == (2 if number == signal.SIGUSR1 else 3)
