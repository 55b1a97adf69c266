import asyncio
import contextlib
import gzip
import json
import re
import resource
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.http.harness import (
    FIRST,
    address,
    connect,
    head,
    held,
    http_process,
    on_both_paths,
    post,
    read_reply,
    refusal,
    unique,
)
from tests.served import PATIENCE, until

LIMITS = {"inputs": 3000, "queued": 2500, "nesting": 5}
MB = 1_000_000
CHUNKED = "Transfer-Encoding: chunked"


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(FIRST, config={"limits": LIMITS})


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def send_until_cut_off(peer, pieces):
    with contextlib.suppress(ConnectionError):
        for piece in pieces:
            peer.sendall(piece)


@on_both_paths
def test_a_body_past_a_limit_is_refused_with_the_setting(server):
    assert server.predict([[[[[[1]]]]]])["status"] == "succeeded"
    for setting, inputs in {"nesting": [[[[[[[1]]]]]]], "inputs": [0] * 3001, "queued": [0] * 2501}.items():
        for path in ("/jobs", "/predict"):
            assert f"limits.{setting}" in refusal(server.http.post(path, json={"inputs": inputs}), 413)
    with connect(server, head("POST /jobs", f"Content-Length: {1000 * MB}", "Expect: 100-continue")) as peer:
        assert "limits.body" in refusal(read_reply(peer), 413)


@on_both_paths
@pytest.mark.both_indexes
def test_a_full_queue_refuses_new_jobs_and_finishes_the_accepted(server):
    key = unique()

    def keyed():
        return server.http.post("/jobs", json={"inputs": list(range(2499))}, headers={"Idempotency-Key": key})

    with held(server):
        id = keyed().json()["id"]
        for path in ("/jobs", "/predict"):
            reply = server.http.post(path, json={"inputs": [1]})
            assert "limits.queued" in refusal(reply, 429) and 1 <= int(reply.headers["retry-after"]) <= 60
        assert keyed().json()["id"] == id
    assert server.result(id)["outputs"] == list(range(2499))
    assert server.predict([1])["outputs"] == [1]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can set the limits of another process")
@pytest.mark.parametrize("encoding", ["identity", "gzip"])
@pytest.mark.slow
def test_a_gigabyte_is_refused_under_a_memory_cap(server, encoding):
    pack = gzip.compress if encoding == "gzip" else bytes
    pieces = [chunk(pack(b'{"inputs": ["')), *[chunk(pack(b"x" * MB))] * 1000, chunk(pack(b'"]}')), chunk(b"")]
    process = http_process(server)
    usual = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 32 * MB, usual[1]))
    try:
        with connect(server, head("POST /jobs", CHUNKED, f"Content-Encoding: {encoding}")) as peer:
            send_until_cut_off(peer, pieces)
            assert "limits.body" in refusal(read_reply(peer), 413)
    finally:
        process.rlimit(psutil.RLIMIT_AS, usual)
    assert server.predict([1])["outputs"] == [1]
    assert http_process(server) == process


@pytest.mark.parametrize(
    "parts",
    [
        [head("GET /stages", "X: " + "x" * 100_000)],
        [head("GET /stages", *["X: x"] * 20_000)],
        [head("GET /" + "x" * 100_000)],
        [head("POST /jobs", CHUNKED), chunk(b"{"), b"0\r\nX: ", b"x" * MB],
    ],
    ids=["one", "many", "path", "trailer"],
)
def test_huge_headers_are_refused(server, parts):
    with connect(server) as peer:
        send_until_cut_off(peer, parts)
        assert "headers" in refusal(read_reply(peer), 431)


def test_the_limit_on_headers_is_for_each_request(server):
    with connect(server) as peer:
        for _ in range(3):
            peer.sendall(head("GET /health/live", "X: " + "x" * 60_000))
            assert read_reply(peer).status_code == 200


def test_what_is_not_http_gets_a_problem_document(server):
    with connect(server, b"\x16\x03\x01 hello\r\n\r\n") as peer:
        assert "HTTP" in refusal(read_reply(peer), 400)


@pytest.mark.slow
def test_callers_who_stall_are_cut_off_and_patient_ones_are_not(server):
    """They run together, because each takes 20 s."""
    size, finished, name = 20 * MB, threading.Event(), unique()
    large = server.result(server.submit([{"grow": size}]))["id"]
    process = http_process(server)

    def is_connected(peer):
        return peer.getsockname() in [connection.raddr for connection in process.net_connections()]

    def drip(peer):
        with contextlib.suppress(OSError):
            while not finished.wait(0.5):
                peer.sendall(b"x")

    def read_steadily(peer):
        data = bytearray()
        while piece := peer.recv(MB if finished.wait(0.2) else 4096):
            data += piece
        return data

    def reader():
        peer = stack.enter_context(socket.socket())
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16_384)
        peer.settimeout(PATIENCE)
        peer.connect(address(server))
        peer.sendall(head(f"GET /jobs/{large}", "Connection: close"))
        assert peer.recv(1, socket.MSG_PEEK)
        return peer

    def caller(data):
        return stack.enter_context(connect(server, data))

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        try:
            # The patient come first, so that they would also be the first to be cut off.
            waiting, resting = caller(post("/predict", [{"hold": name}])), caller(head("GET /health/live"))
            read_reply(resting)
            steady = pool.submit(read_steadily, reader())
            time.sleep(2)
            upload = head("POST /jobs", "Content-Length: 100000") + b'{"inputs": ["'
            stalled = {
                "silent": caller(b""),
                "half a head": caller(b"GET / HT"),
                "endless head": caller(b"GET / HTTP/1.1\r\nX: "),
                "half a body": caller(upload),
                "slow body": caller(upload),
                "refused body": caller(head("POST /jobs", f"Content-Length: {1000 * MB}")),
                "no reader": reader(),
            }
            for kind in ("endless head", "slow body", "refused body"):
                pool.submit(drip, stalled[kind])
            assert "Content-Length" in refusal(read_reply(stalled["half a body"]), 408)
            for kind, peer in stalled.items():
                until(lambda peer=peer: not is_connected(peer), f"the end of {kind!r}")
        finally:
            finished.set()
            server.release(name)
        assert read_reply(waiting).status_code == 200
        resting.sendall(head("GET /health/live"))
        assert read_reply(resting).status_code == 200
        received = steady.result().partition(b"\r\n\r\n")[2]
        assert len(received) > size
        assert len(json.loads(received)["outputs"][0]) == size


@pytest.mark.slow
@pytest.mark.both_indexes
def test_two_thousand_callers_wait_at_once(server):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))

    async def call(number):
        reader, writer = await asyncio.open_connection(*address(server))
        with contextlib.closing(writer):
            writer.write(post("/predict", [number]))
            length = re.search(rb"content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))[1]
            return json.loads(await reader.readexactly(int(length)))["outputs"]

    async def call_all():
        with held(server):
            calls = asyncio.gather(*map(call, range(2000)))
            await asyncio.to_thread(until, lambda: server.stages()[0]["depth"] == 2000)
        return await calls

    assert asyncio.run(call_all()) == [[number] for number in range(2000)]


@pytest.mark.both_indexes
def test_a_killed_http_process_is_replaced_and_jobs_survive(server):
    with held(server) as running:
        queued, process = server.submit(["a"]), http_process(server)
        process.kill()
        until(lambda: not process.is_running())
        # The supervisor holds the port, so a caller who comes meanwhile only waits.
        with connect(server, head(f"GET /jobs/{queued}")) as peer:
            assert read_reply(peer).json()["status"] == "queued"
    assert [server.result(id)["status"] for id in (running, queued)] == ["succeeded"] * 2
