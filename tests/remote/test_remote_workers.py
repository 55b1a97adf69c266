import contextlib
import hashlib
import random
import signal
import socket
import ssl
import subprocess

import psutil
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.command import run_here
from tests.served import COMMAND, ECHO, PATIENCE, environment, is_gone, run_command, until
from tests.workers import KEY, port_of, standalone_in, states, wait_for_workers

# As docs/protocol.md gives them.
SUBPROTOCOL = "pipeline.1"
LARGEST_FRAME = 1 + 1_048_576
SILENT_SECONDS = 15

FIRST = """
from pathlib import Path
import pipeline

def predictor(inputs):
    return [pipeline.Many(x["parts"]) if isinstance(x, dict) and "parts" in x else x for x in inputs]
"""
FAR = """
import ctypes, hashlib, os, tempfile
from pathlib import Path
import pipeline, probe

probe.note("loads", os.getpid())

def one(x):
    if isinstance(x, Path):
        made = Path(tempfile.mkdtemp(dir="."), "reversed-" + x.name)
        made.write_bytes(x.read_bytes()[::-1])
        return made
    if isinstance(x, dict):
        if "hold" in x:
            probe.hold(x["hold"])
        if "native" in x:
            probe.note("native", 1)
            ctypes.PyDLL(None).sleep(x["native"])
        if "array" in x:
            import numpy
            return numpy.arange(x["array"], dtype="int64")
        if "die" in x:
            os._exit(9)
        if "raise" in x:
            raise ValueError("no good")
        if "notice" in x:
            pipeline.notice(x["notice"])
        return os.getpid()
    return hashlib.sha256(x.encode()).hexdigest() if len(x) > 100 else x.upper()

def predictor(inputs):
    return list(map(one, inputs))

def predictor_words(inputs):
    for i, text in enumerate(inputs):
        for word in text.split():
            if word == "hold":
                probe.hold("words")
            yield i, word
        yield i, pipeline.End()

def predictor_endless(inputs):
    try:
        while True:
            yield 0, "again"
    finally:
        probe.note("closed", 1)
"""
LAST = "def predictor(inputs):\n    return [int(x.sum()) if hasattr(x, 'sum') else x for x in inputs]\n"


def settings(stage, **own):
    return {"worker_keys": [KEY], "stages": {stage: {"workers": 0, **own}}}


def start(serve, *later, **own):
    server = serve(FAR, *later, config=settings("predictor_1", **own), ready=False)
    server.wait_for_log("ready at")
    return server


@pytest.fixture(scope="module")
def pair(serve_for_module, tmp_path_factory):
    config = settings("predictor_2", attempts=1) | {"api_keys": ["api-key"], "root_path": "/ml/a"}
    server = serve_for_module(FIRST, FAR, LAST, example=["a"], config=config, ready=False)
    server.http.headers["Authorization"] = "Bearer api-key"
    server.wait_for_log("leaving predictor_2 to `pipeline worker")
    assert server.http.get("/health/ready").status_code == 503
    early = server.submit(["early"])
    with standalone_in(tmp_path_factory.mktemp("far")) as standalone:
        worker = standalone.remote(server, "predictor_2")
        assert server.wait_until_ready().result(early)["outputs"] == ["EARLY"]
        worker.wait_for_log(r"batch size \d+.*\(measured\)")
        yield server, worker


def test_values_larger_than_any_frame_cross_both_ways(pair):
    text, count = "é" * 9_000_000, 3_000_000
    outputs = pair[0].predict([text, {"array": count}, {"parts": ["a", "b"]}])["outputs"]
    assert outputs == [hashlib.sha256(text.encode()).hexdigest(), count * (count - 1) // 2, ["A", "B"]]


def test_files_cross_both_ways_and_leave_nothing_behind(pair):
    server, worker = pair
    contents = [b"", b"small", random.Random(1).randbytes(33_000_000)]
    job = server.http.post("/predict", files=[("inputs", ("é.bin", data)) for data in contents]).json()
    for index, data in enumerate(contents):
        reply = server.http.get(f"/jobs/{job['id']}/outputs/{index}")
        assert reply.content == data[::-1] and "reversed-" in reply.headers["content-disposition"]
    until(lambda: not [path for path in worker.folder.glob(".pipeline/seats/*/passing/**/*") if path.is_file()])


def test_chunks_come_as_they_are_made_from_a_part_too(pair):
    server, worker = pair
    id = server.submit([{"parts": ["one hold two"]}], function="words")
    with server.events(id) as events:
        assert next(events)[:2] == ("chunk", {"index": 0, "part": [0], "stage": "predictor_2", "data": "one"})
        worker.release("words")
        assert [data.get("data") or data["outputs"] for _, data, _ in events] == [
            "hold",
            "two",
            [[["one", "hold", "two"]]],
        ]


def test_a_cancel_closes_a_generator(pair):
    server, worker = pair
    id = server.submit(["x"], function="endless")
    with server.events(id) as events:
        next(events)
    server.http.post(f"/jobs/{id}/cancel")
    until(lambda: worker.notes("closed"))
    assert server.predict(["a"])["outputs"] == ["A"]


def test_a_crash_and_an_exception_fail_only_their_inputs(pair):
    server, _ = pair
    job = server.predict(["a", {"die": 1}, "b", {"raise": 1}, "c"])
    assert job["outputs"] == ["A", None, "B", None, "C"]
    assert [error["code"] for error in job["errors"]] == ["worker_crashed", "predictor_error"]
    assert "status 9" in job["errors"][0]["message"]
    assert server.metric("pipeline_worker_restarts_total", stage="predictor_2", reason="crashed") >= 1


def test_the_server_shows_its_load_and_passes_on_its_notices(pair):
    server, _ = pair
    [pid] = server.predict([{"notice": "the cache is cold"}])["outputs"]
    server.wait_for_log(r"predictor_2 +\| notice: the cache is cold")
    shown = until(lambda: (one := server.stages()[1]["workers"][0])["memory"] and one)
    assert (shown["pid"], shown["remote"]) == (pid, True) and shown["load"] >= 0
    assert "other code" not in server.log


@pytest.mark.parametrize(
    ("key", "stage", "status", "why"),
    [
        ("wrong", "predictor_2", 1, "none of the server's worker_keys"),
        ("api-key", "predictor_2", 1, "an API key is not a worker key"),
        ("", "predictor_2", 1, "set PIPELINE_WORKER_KEY"),
        (KEY, "predictor_9", 2, "no stage 'predictor_9'; its stages are predictor_1, predictor_2, predictor_3"),
        (KEY, "predictor_8", 2, "'predictor_8' is none of predictor_9"),
    ],
)
def test_a_worker_that_is_refused_says_why_before_it_loads(pair, tmp_path, key, stage, status, why):
    (tmp_path / f"{'predictor_2' if stage == 'predictor_2' else 'predictor_9'}.py").write_text("raise SystemExit(77)")
    ended = run_command(
        "worker", tmp_path, "--stage", stage, "--connect", pair[0].url, env=environment(PIPELINE_WORKER_KEY=key)
    )
    assert (ended.returncode, why in ended.stderr, "loading" in ended.stdout) == (status, True, False), ended.stderr


def test_an_outdated_protocol_exits_with_2(pair):
    older = "import pipeline.remote.protocol.handshake as h; h.VERSION = 'pipeline.0'\n"
    older += "from pipeline.cli.main import main; main()"
    words = [COMMAND[0], "-c", older, "worker", pair[0].folder, "--stage", "predictor_2", "--connect", pair[0].url]
    ended = subprocess.run(
        words, env=environment(PIPELINE_WORKER_KEY=KEY), capture_output=True, text=True, timeout=PATIENCE
    )
    assert ended.returncode == 2 and "the worker 'pipeline.0'; install the same version" in ended.stderr


def test_a_worker_key_is_no_api_key(pair):
    assert pair[0].http.get("/stages", headers={"Authorization": f"Bearer {KEY}"}).status_code == 401


def opened(server):
    url, headers = f"ws{server.url.removeprefix('http')}/workers", {"Authorization": f"Bearer {KEY}"}
    return connect(url, additional_headers=headers, subprotocols=[SUBPROTOCOL], proxy=None)


@pytest.mark.parametrize("frame", ["text", b"", b"\xff", b"\x02junk", b"\x05\x90", bytes(LARGEST_FRAME + 1)], ids=len)
def test_a_broken_frame_costs_only_its_connection(pair, frame):
    with opened(pair[0]) as connection, pytest.raises(ConnectionClosed):
        connection.send(frame)
        connection.recv(PATIENCE)
    assert pair[0].predict(["a"])["outputs"] == ["A"]


def test_with_no_worker_keys_the_door_is_shut(serve):
    server = serve(ECHO)
    with pytest.raises(InvalidStatus, match="403"):
        opened(server)
    assert not (server.folder / ".pipeline/workers.sock").exists()


def test_it_reconnects_with_its_model_loaded_and_a_late_finish_does_not_count(serve, standalone, tcp_proxy):
    server = start(serve, attempts=1)
    wire, folder = tcp_proxy(server), standalone.copy(server, "predictor_1")
    (folder / "config.yaml").write_text("drain: 1h")
    worker = standalone.remote(server, "predictor_1", url=f"ws://127.0.0.1:{wire.port}", folder=folder)
    id = server.submit([{"hold": "gate"}])
    [pid] = worker.wait_until_held("gate")
    wire.cut()
    until(lambda: server.stages()[0]["depth"] == 1)
    other = standalone.remote(
        server, "predictor_1", "--no-reconnect", url=f"unix:{server.folder}/.pipeline/workers.sock"
    )
    [other_pid] = other.wait_until_held("gate")
    worker.release("gate")
    wait_for_workers(server, 0, 2)
    assert server.job(id)["status"] == "running"
    other.release("gate")
    assert server.result(id)["outputs"] == [other_pid]

    server.kill()
    assert other.process.wait(PATIENCE) == 3 and "no connection to unix:" in other.log
    server = serve(ready=False)
    wire.lead_to(port_of(server))
    assert server.result(server.submit([{}]))["outputs"] == worker.notes("loads") == [pid]

    before, wire.is_silent = wire.calls, True
    wire.cut()
    until(lambda: wire.calls > before)
    assert worker.stop() == 0  # Long before the drain's end.


@pytest.mark.slow
def test_other_settings_on_the_server_start_the_workers_again(serve, standalone):
    server = start(serve)
    worker = standalone.remote(server, "predictor_1", url=f"unix:{server.folder}/.pipeline/workers.sock")
    assert server.result(server.submit(["a"]))["outputs"] == ["A"]
    assert server.stop() == 0
    server = start(serve, LAST)
    assert server.result(server.submit([{"array": 4}]))["outputs"] == [6]
    assert "settings for predictor_1 have changed" in worker.log


@pytest.mark.slow
def test_workers_run_in_parallel_and_finish_their_batches_when_told_to_stop(serve, standalone):
    server = start(serve, batch_size=1)
    folder = standalone.copy(server, "predictor_1")
    (folder / "predictor_1.py").write_text(FAR + "# changed\n")
    worker = standalone.remote(server, "predictor_1", "--workers", "2", "--ahead", "0", folder=folder)
    server.wait_for_log("notice: worker .* has other code than the server in predictor_1.py")
    first = wait_for_workers(server, 0, 2)[0]
    id = server.submit([{"hold": "gate"}] * 2)
    until(lambda: len(set(worker.notes("gate-held"))) == 2)
    assert run_here("workers", "stop", first["id"], server.folder).returncode == 0
    worker.release("gate")
    assert worker.process.wait(PATIENCE) == 0
    assert sorted(server.result(id)["outputs"]) == sorted(worker.notes("gate-held"))
    until(lambda: states(server, 0) == [])


@pytest.mark.slow
def test_a_draining_server_waits_for_a_remote_batch_and_a_new_gateway_takes_over(serve, standalone):
    server = start(serve)
    worker = standalone.remote(server, "predictor_1")
    wait_for_workers(server, 0)
    [gateway] = [process for process in server.tree() if "gateway_process" in process.cmdline()]
    gateway.kill()
    id = server.submit([{"hold": "gate"}])
    worker.wait_until_held("gate")
    server.process.send_signal(signal.SIGTERM)
    server.wait_for_log("draining")
    worker.release("gate")
    assert server.process.wait(PATIENCE) == 0
    assert serve(ready=False).job(id)["outputs"] == worker.notes("loads")


def test_over_tls_it_trusts_only_a_known_certificate(serve, standalone, tcp_proxy, program, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    words = [program("openssl"), "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
    words += ["-keyout", key, "-out", certificate, "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(words, check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    server = start(serve)
    url = f"wss://127.0.0.1:{tcp_proxy(server, tls=tls).port}"
    doubting = standalone.remote(server, "predictor_1", url=url)
    standalone.remote(server, "predictor_1", "--ca-file", certificate, url=url)
    assert doubting.process.wait(PATIENCE) == 1 and "is not trusted" in doubting.log
    assert server.result(server.submit(["a"]))["outputs"] == ["A"]


def test_it_waits_for_a_server_that_is_not_there_yet(standalone, tmp_path):
    (tmp_path / "predictor.py").write_text(ECHO)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"ws://127.0.0.1:{unheard.getsockname()[1]}"
        worker = standalone.on_index(tmp_path, "predictor", "--connect", url, env={"PIPELINE_WORKER_KEY": KEY})
        worker.wait_for_log("no connection to .*; trying again")
        assert worker.stop() == 0


@pytest.mark.slow
def test_a_killed_worker_leaves_no_process_and_its_successor_clears_up(serve, standalone):
    server = start(serve)
    worker = standalone.remote(server, "predictor_1")
    id = server.submit([{"hold": "gate"}])
    worker.wait_until_held("gate")
    tree = worker.tree()
    worker.process.kill()
    until(lambda: all(map(is_gone, tree)))
    seat = worker.folder / ".pipeline/seats/predictor_1.1"
    assert (seat / "relay.sock").is_socket()
    with contextlib.ExitStack() as stack:  # A stranger has the pid that the lock file names.
        stranger = stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
        (seat / "server.lock").write_text(str(stranger.pid))
        worker.release("gate")
        successor = standalone.remote(server, "predictor_1", folder=worker.folder)
        assert server.result(id)["status"] == "succeeded"
        assert successor.stop() == 0 and not is_gone(psutil.Process(stranger.pid))
    assert [path.name for path in seat.parent.glob("*/*.sock")] == []


@pytest.mark.slow
def test_silence_loses_the_batch_but_a_busy_model_does_not(serve, standalone, tcp_proxy):
    server = start(serve, batch_size=1, attempts=1)
    busy = standalone.remote(server, "predictor_1")
    long = server.submit([{"native": SILENT_SECONDS + 10}])
    until(lambda: busy.notes("native"))
    wire = tcp_proxy(server)
    silent = standalone.remote(server, "predictor_1", url=f"ws://127.0.0.1:{wire.port}")
    id = server.submit([{"hold": "gate"}])
    silent.wait_until_held("gate")
    wire.is_silent = True
    silent.release("gate")
    server.wait_for_log("it was silent for")
    busy.wait_until_held("gate")
    wire.is_silent = False
    wait_for_workers(server, 0, 2)
    assert server.job(id)["status"] == "running"
    busy.release("gate")
    assert server.result(id)["outputs"] == server.result(long)["outputs"] == busy.notes("loads")
    assert len(busy.notes("native")) == len(silent.notes("loads")) == 1
