import gzip
import json
import math
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from tests.http.harness import (
    FIRST,
    SECOND,
    connect,
    head,
    held,
    listed,
    on_both_paths,
    post,
    read_reply,
    refusal,
    unique,
)
from tests.served import until

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

pytestmark = pytest.mark.both_indexes

JSON, MSGPACK = "application/json", "application/msgpack"
CODECS = {JSON: msgspec.json, MSGPACK: msgspec.msgpack}
COMPRESSIONS = {"identity": bytes, "gzip": gzip.compress, "zstd": zstd.compress}


@pytest.fixture(scope="module")
def server(serve_for_module):
    server = serve_for_module(FIRST, SECOND)
    yield server
    assert "pipeline/http/" not in server.log


def send(server, inputs, kind=JSON, path="/predict", compression="identity", **headers):
    body = COMPRESSIONS[compression](CODECS[kind].encode({"inputs": inputs}))
    return server.http.post(
        path, content=body, headers={"Content-Type": kind, "Content-Encoding": compression} | headers
    )


def keyed(server, key, path="/jobs", **body):
    return server.http.post(path, json=body, headers={"Idempotency-Key": key})


def test_a_job_is_accepted_and_can_be_read_again_and_again(server):
    with held(server):
        reply = server.http.post("/jobs", json={"inputs": ["a", "b"]})
    job = reply.json()
    assert (reply.status_code, reply.headers["location"]) == (202, f"/jobs/{job['id']}")
    assert (job["status"], job["queue_position"], job["outputs"], job["finished_at"]) == ("queued", 0, None, None)
    ended = server.result(job["id"])
    assert ended["outputs"] == ["a", "b"]
    assert [server.http.get(reply.headers["location"]).json() for _ in range(3)] == [ended] * 3


@on_both_paths
def test_the_shape_of_a_failed_job(server):
    reply = send(server, ["a", {"fail": "no text", "at": 2}])
    job = reply.json()
    assert reply.status_code == 500
    assert re.fullmatch("[0-9a-f]{32,}", job.pop("id"))
    times = [job.pop("created_at"), job.pop("finished_at")]
    assert times == sorted(times) and all(re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", at) for at in times)
    stages = job.pop("stages")
    assert [stage["name"] for stage in stages] == ["predictor_1", "predictor_2"]
    assert all(
        stage.keys() - {"load_seconds"} == {"name", "waited", "ran", "batch_size", "cold", "versions"}
        for stage in stages
    )
    assert job == {
        "status": "failed",
        "outputs": ["a", None],
        "errors": [{"index": 1, "stage": "predictor_2", "code": "predictor_error", "message": "ValueError: no text"}],
        "progress": {"done": 2, "total": 2},
    }


@pytest.mark.parametrize(
    ("query", "prefer"), [("?wait={}", ""), ("?WAIT={}s", ""), ("", "wait={}"), ("", "respond-async, Wait={}")]
)
def test_a_wait_gives_200_only_if_the_job_ends_in_time(server, query, prefer):
    def ask(seconds):
        reply = send(server, [1], path="/jobs" + query.format(seconds), Prefer=prefer.format(seconds))
        return reply.status_code, reply.json()["outputs"]

    assert ask(50) == (200, [1])
    with held(server):
        assert ask(0.05) == (202, None)


@pytest.mark.parametrize(
    "query", ["wait=-1", "wait=nan", "wait=soon", "wait=1&wait=2", "wiat=1", "a=1&" * 200], ids=lambda q: q[:16]
)
def test_a_query_that_makes_no_sense_is_refused(server, query):
    assert re.search("wait|parameters", refusal(send(server, [1], path=f"/jobs?{query}"), 400))


def test_predict_refuses_a_wait_that_it_would_not_keep_to(server):
    assert "/jobs?wait=" in refusal(send(server, [1], path="/predict?wait=1"), 400)
    assert send(server, [1], path="/predict?cache_buster=1").status_code == 200


@pytest.mark.parametrize(("path", "status"), [("/predict", 200), ("/jobs", 202), ("/jobs?wait=50", 200)])
@on_both_paths
def test_an_empty_job_succeeds_at_once(server, path, status):
    with held(server):
        reply = send(server, [], path=path)
    assert (reply.status_code, reply.json()["status"], reply.json()["outputs"]) == (status, "succeeded", [])


@on_both_paths
def test_predict_gives_504_for_a_job_that_timed_out_in_the_queue(server):
    with held(server):
        reply = server.http.post("/predict", json={"inputs": [1], "queue_timeout": 0.05})
    job = reply.json()
    assert (reply.status_code, job["status"], job["errors"][0]["code"]) == (504, "timed_out", "queue_timeout")


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("wanted", [None, JSON, MSGPACK])
@pytest.mark.parametrize("sent", CODECS)
@on_both_paths
def test_every_format_and_compression(server, sent, wanted, compression):
    inputs = ["é😀", {"a": [1, 2.5, None, True]}]
    reply = send(server, inputs, sent, compression=compression, Accept=wanted or "*/*")
    assert reply.headers["content-type"] == (wanted or sent)
    assert CODECS[wanted or sent].decode(reply.content)["outputs"] == inputs


@on_both_paths
def test_values_that_only_one_format_has(server):
    assert send(server, [b"\0\1", math.nan, {1: 2}], MSGPACK, Accept=JSON).json()["outputs"] == ["AAE=", None, {"1": 2}]
    assert msgspec.msgpack.decode(send(server, [b"\0\1"], MSGPACK).content)["outputs"] == [b"\0\1"]
    assert send(server, [2**70]).json()["outputs"] == [2**70]
    assert msgspec.msgpack.decode(send(server, [2**70, 1], Accept=MSGPACK).content)["outputs"] == [str(2**70), 1]


@pytest.mark.parametrize("wanted", CODECS)
@pytest.mark.parametrize("odd", [{None: 1}, {True: 1}, {(1, 2): 1}, {b"k": 1}, {1.5: 1}, msgspec.msgpack.Ext(1, b"x")])
@on_both_paths
def test_an_output_that_json_cannot_spell_costs_its_neighbour_nothing(server, odd, wanted):
    reply = send(server, [odd, "fine"], MSGPACK, Accept=wanted)
    assert CODECS[wanted].decode(reply.content)["outputs"][1] == "fine"


@pytest.mark.parametrize("flags", [[], ["--http2"], ["--http1.0"], ["-H", "Expect: 100-continue"]], ids=str)
def test_curl_needs_no_content_type(server, program, flags):
    command = [program("curl"), "-sS", "--noproxy", "*", *flags, "-d", '{"inputs": ["a&b=c"]}', f"{server.url}/predict"]
    assert json.loads(subprocess.check_output(command)).get("outputs") == ["a&b=c"]


def test_an_offer_to_upgrade_is_declined_and_the_connection_goes_on(server):
    with connect(server) as peer:
        for text in ("a", "b" * 300_000):
            peer.sendall(post("/predict", [text], "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c"))
            assert read_reply(peer).json().get("outputs") == [text]


@pytest.mark.parametrize("kind", CODECS)
@on_both_paths
def test_large_inputs_and_outputs_come_back_whole(server, kind):
    for inputs in (["a" * 5_000_000, "b", "c" * 20_000], list(range(3000))):
        assert CODECS[kind].decode(send(server, inputs, kind).content)["outputs"] == inputs


@on_both_paths
def test_bodies_that_share_a_request_id_get_their_own_results(server):
    with ThreadPoolExecutor(25) as pool:
        replies = pool.map(lambda number: send(server, [number], **{"X-Request-ID": "one"}), range(50))
        assert [reply.json()["outputs"] for reply in replies] == [[number] for number in range(50)]


def test_one_key_is_one_job_in_any_format_and_on_either_route(server):
    key, value = {"Idempotency-Key": unique()}, {"note": unique(), "b": 1}
    first = send(server, [value], **key).json()
    again = send(server, [dict(reversed(value.items()))], MSGPACK, "/jobs", "zstd", Accept=JSON, **key).json()
    assert again == first == send(server, [value], **key).json()
    assert server.notes(value["note"]) == [1, 2]


@pytest.mark.parametrize("padding", [0, 300_000])
def test_duplicates_that_come_together_are_one_job(server, padding):
    key, value = unique(), {"note": unique(), "padding": "x" * padding}
    with ThreadPoolExecutor(12) as pool:
        jobs = list(pool.map(lambda _: keyed(server, key, "/predict", inputs=[value]).json(), range(12)))
    assert jobs == [jobs[0]] * 12 and jobs[0]["outputs"] == [value]
    assert server.notes(value["note"]) == [1, 2]


@pytest.mark.parametrize("change", [{"inputs": [2]}, {"priority": 3}, {"queue_timeout": 9}])
def test_a_key_with_other_content_is_refused_until_its_job_is_gone(server, change):
    key, other = unique(), {"inputs": [1]} | change
    id = keyed(server, key, inputs=[1]).json()["id"]
    assert "Idempotency-Key" in refusal(keyed(server, key, **other), 422)
    server.http.delete(f"/jobs/{id}")
    assert keyed(server, key, **other).json()["id"] != id


@pytest.mark.parametrize("key", ["", "k" * 256])
def test_a_key_has_a_bounded_length(server, key):
    assert "Idempotency-Key" in refusal(keyed(server, key, inputs=[1]), 400)


@on_both_paths
def test_only_a_caller_of_predict_without_a_key_cancels_by_leaving(server):
    ways, ids = [("/predict", f"Idempotency-Key: {unique()}"), ("/jobs?wait=50",), ("/predict",)], []
    notes = [unique() for _ in ways]
    with held(server):
        for (path, *headers), note in zip(ways, notes, strict=True):
            with connect(server, post(path, [{"note": note}], *headers)):
                ids.extend(until(lambda: set(listed(server, status="queued")) - set(ids)))
        assert server.result(ids[2])["status"] == "cancelled"
    assert [server.result(id)["status"] for id in ids] == ["succeeded", "succeeded", "cancelled"]
    assert list(map(server.notes, notes)) == [[1, 2], [1, 2], []]


@pytest.mark.parametrize("count", [1, 600], ids=["with others", "by itself"])
@on_both_paths
def test_a_caller_who_leaves_before_the_commit_leaves_no_work_behind(server, count):
    note = unique()
    with held(server) as blocker:
        with server.write_lock(), connect(server, head("GET /health/live")) as peer:
            read_reply(peer)
            peer.sendall(post("/predict", [{"note": note}, *[0] * (count - 1)]))
            assert [server.http.get("/health/live").status_code for _ in range(3)] == [200] * 3
            peer.shutdown(socket.SHUT_WR)
            assert peer.recv(1) == b""
        [id] = until(lambda: set(listed(server, limit=1)) - {blocker})
        assert server.result(id)["status"] == "cancelled"
    assert server.predict([1])["outputs"] == [1]
    assert server.notes(note) == []


@on_both_paths
def test_a_caller_who_leaves_with_pipelined_requests_cancels_too(server):
    with held(server):
        with connect(server, post("/predict", [1]) + post("/predict", [2])):
            [id] = until(lambda: listed(server, status="queued"))
        assert server.result(id)["status"] == "cancelled"


def test_callers_who_give_up_in_mid_upload_leave_nothing(server):
    before = listed(server, limit=1)
    for sent in (0, 10, 100_000, 2_000_000):
        connect(server, head("POST /predict", "Content-Length: 3000000") + b'{"inputs": ["' + b"x" * sent).close()
    id = server.predict([1])["id"]
    assert listed(server, limit=2)[: len(before) + 1] == [id, *before]
    until(lambda: server.metric("pipeline_queue_depth") == server.metric("pipeline_workers", state="busy") == 0)


def test_unknown_routes_and_methods(server):
    assert "/openapi.json" in refusal(server.http.get("/nothing"), 404)
    for method, path, allowed in [
        ("GET", "/predict", {"POST"}),
        ("OPTIONS", "/jobs", {"GET", "HEAD", "POST"}),
        ("PUT", "/jobs/1", {"GET", "HEAD", "DELETE"}),
        ("GET", "/jobs/1/cancel", {"POST"}),
    ]:
        reply = server.http.request(method, path)
        assert refusal(reply, 405) and set(reply.headers["allow"].split(", ")) == allowed


def test_head_is_get_without_the_body(server):
    id = server.submit([1])
    server.result(id)
    for path in (f"/jobs/{id}", "/health/live", "/health/ready", "/openapi.json", "/jobs/none"):
        bare, whole = server.http.head(path), server.http.get(path)
        assert (bare.status_code, int(bare.headers["content-length"])) == (whole.status_code, len(whole.content))
