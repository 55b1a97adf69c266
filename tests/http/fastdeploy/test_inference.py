import asyncio
import base64
import gzip
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import msgpack
import pytest
import zstandard
from fdclient import FDClient, FDClientAsync

from tests.served import PATIENCE, until

FIRST = """
import os, probe

def predictor(inputs, batch_size=1):
    outputs = []
    for value in inputs:
        if value == "fail first":
            raise ValueError("no good")
        if isinstance(value, str) and value.startswith("hold"):
            probe.hold(value)
        if type(value) is str and os.path.isabs(value):
            with open(value) as file:
                value = f"{os.path.basename(value)} has {file.read()}"
        outputs.append(value)
    return outputs
"""
SECOND = """
def predictor(inputs, batch_size=1):
    assert "fail second" not in inputs
    return inputs
"""
LIMITS = {"body": 3_000_000, "inputs": 100, "nesting": 5}
PACKED = {"input_type": "msgpack", "compressed": "True"}


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(FIRST, SECOND, example=["an example"], config={"limits": LIMITS, "queue_timeout": 480})


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


def encoded(**files):
    return {name: base64.b64encode(text.encode()).decode() for name, text in files.items()}


def nested(levels):
    return [nested(levels - 1)] if levels else 0


def drafts(server):
    return {path for path in (server.folder / ".pipeline" / "spool").rglob("*") if path.is_file()}


def result(server, id):
    reply = server.http.post("/result", json={"unique_id": id})
    assert reply.status_code == 200
    return reply.json()


def ended(server, id):
    until(lambda: result(server, id)["success"] is not None)
    return result(server, id)


@pytest.mark.parametrize("ending", ["", "/"])
def test_fdclient_gets_its_predictions(server, ending):
    client = FDClient(server.url + ending, PATIENCE)

    reply = client.infer(["a", b"\xff", {"b": (1, 2.5, None)}], unique_id="mine")

    assert client.input_type == "msgpack"
    assert reply == {
        "success": True,
        "unique_id": "mine",
        "prediction": ("a", b"\xff", {"b": (1, 2.5, None)}),
        "reason": None,
    }
    assert client.infer_async(["a"])["prediction"] == ("a",)
    assert client.infer([])["prediction"] == ()


@pytest.mark.both_indexes
def test_fifty_bodies_with_one_unique_id_each_get_their_own_result(server):
    async def ask():
        async with FDClientAsync(server.url, PATIENCE) as client:
            return await asyncio.gather(*(client.infer([number], unique_id="same") for number in range(50)))

    assert [(reply["unique_id"], reply["prediction"]) for reply in asyncio.run(ask())] == [
        ("same", (number,)) for number in range(50)
    ]


@pytest.mark.both_indexes
def test_fdclient_reads_large_replies_and_refusals(server):
    client, large = FDClient(server.url, PATIENCE), bytes(range(256)) * 8000

    assert client.infer([large])["prediction"] == (large,)
    assert "limits.inputs" in client.infer([1] * 101)["reason"]


def test_fdclient_can_read_an_output_whose_keys_are_numbers(server):
    reply = FDClient(server.url, PATIENCE).infer([{7: {0.5: b"x"}}, float("inf")])

    assert reply["prediction"] == ({"7": {"0.5": b"x"}}, float("inf"))


def test_json_may_be_compressed(server):
    reply = server.http.post("/infer?compressed=true", content=zstandard.compress(b"[1]"))

    assert json.loads(zstandard.decompress(reply.content))["prediction"] == [1]


@pytest.mark.parametrize("path", ["/infer", "/sync"])
@pytest.mark.parametrize(
    ("body", "headers"),
    [
        ('["é", 1]'.encode(), {}),
        ('{"data": ["é", 1], "priority": 8, "webhook": "ignored here"}'.encode(), {"Content-Type": "text/plain"}),
        ('\r\n {"Data": ["é", 1]}\r\n'.encode("utf-8-sig"), {"Content-Type": "application/octet-stream"}),
        ('["é", 1]'.encode("utf-16"), {"Content-Type": "application/json"}),
        ('["é", 1]'.encode("cp1252"), {"Content-Type": "application/json; charset=windows-1252"}),
        (gzip.compress('["é", 1]'.encode(), mtime=0), {"Content-Encoding": "gzip"}),
    ],
)
def test_json_is_a_list_or_data(server, path, body, headers):
    reply = server.http.post(path, content=body, headers=headers)

    assert (reply.status_code, reply.headers["content-type"]) == (200, "application/json")
    assert reply.json()["prediction"] == ["é", 1]
    assert reply.headers["location"] == f"/jobs/{reply.json()['unique_id']}"


@pytest.mark.parametrize("body", [b'  [1, "two"]', b'{"data": [1, "two"]}'])
def test_a_body_may_come_a_byte_at_a_time(server, body):
    assert server.http.post("/infer", content=(bytes([byte]) for byte in body)).json()["prediction"] == [1, "two"]


@pytest.mark.parametrize("body", [[1], {"data": [1]}])
def test_msgpack_need_not_be_compressed(server, body):
    reply = server.http.post("/infer?input_type=msgpack&compressed=false&async=TRUE", content=msgpack.packb(body))

    assert reply.headers["content-type"] == "application/msgpack"
    assert msgpack.unpackb(reply.content)["prediction"] == [1]


@pytest.mark.parametrize(("bad", "stage"), [("fail first", 0), ("fail second", 1)])
def test_a_failure_names_the_predictor_from_zero_and_leads_to_the_job(server, bad, stage):
    reply = server.http.post("/infer?unique_id=x", json=["good", bad])

    assert reply.status_code == 500
    reason = f"prediction failed predictor {stage}"
    assert reply.json() == {"success": False, "unique_id": "x", "prediction": None, "reason": reason}
    assert server.http.get(reply.headers["location"]).json()["outputs"] == ["good", None]


@pytest.mark.parametrize(
    ("query", "body", "cause"),
    [
        ("", b"", "empty"),
        ("", b"  ", "not valid JSON"),
        ("", b"null", "have to be a list"),
        ("", b'"a"', "have to be a list"),
        ("", b'{"data": "a"}', "have to be a list"),
        ("", b'{"inputs": [1]}', "`data` is missing"),
        ("", b'{"data": [1], "data": [2]}', "more than once"),
        ("", b"[1,]", "trailing comma"),
        ("", b'[1], "data": [2]', "not valid JSON"),
        ("", b'{"data": [1]}\n{"data": [2]}', 'send one object, {"data"'),
        ("", b"```json\n[1]\n```", "Markdown fence"),
        ("", b"// inputs\n[1]", "no comments"),
        ("", b"[1, NaN]", "no NaN"),
        ("", b"[1, 1e999]", "Input 1"),
        ("", b'["\xe9"]', "not valid utf-8"),
        ("", b'{"data": {"a": "YQ==", "b": 1}}', "names of files"),
        ("", b'{"data": {"a": "YQ==", "b": "no base64!"}}', "`b` is not base64"),
        ("", b'{"data": {"a": "YQ==", "a": "Yg=="}}', "`a` more than once"),
        ("", msgpack.packb([1]), "input_type=msgpack"),
        ("", zstandard.compress(b"[1]"), "compressed=true"),
        ("", pickle.dumps([1]), "Pickle is never accepted"),
        ("input_type=xml", b"[1]", "json or msgpack"),
        ("compressed=perhaps", b"[1]", "true or false"),
        ("timeout=soon", b"[1]", "`timeout`"),
        ("timeout=nan", b"[1]", "`timeout`"),
        ("timeout=-1", b"[1]", "`timeout`"),
        ("timout=1", b"[1]", "did you mean `timeout`"),
    ],
)
@pytest.mark.both_indexes
def test_bad_input_gets_400_with_the_cause_and_leaves_no_file(server, query, body, cause):
    before = drafts(server)

    reply = server.http.post(f"/infer?{query}", content=body)

    assert reply.status_code == 400
    assert (reply.json()["success"], reply.json()["prediction"]) == (False, None)
    assert cause in reply.json()["reason"]
    assert drafts(server) <= before


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"not zstd", 400, "not valid zstd"),
        (zstandard.compress(msgpack.packb(["a" * 99]))[:-3], 400, "truncated"),
        (zstandard.compress(b"[1]"), 400, "input_type=json"),
        (zstandard.compress(b"\x92\x01"), 400, "truncated"),
        (zstandard.compress(b"\x91\x01\x01"), 400, "More bytes follow"),
        (zstandard.compress(b"\x91\xa1\xff"), 400, "Input 0"),
        (zstandard.compress(b"\x81\x01\x90"), 400, "have to be a list"),
        (zstandard.compress(b"\xdd\xff\xff\xff\xff"), 413, "limits.inputs"),
        (zstandard.compress(b"\x91" * 100_000 + b"\x01"), 413, "limits.nesting"),
        (zstandard.compress(msgpack.packb([bytes(20_000_000)])), 413, "decompressed"),
    ],
    ids=range(10),
)
def test_a_refusal_is_in_the_requests_encoding(server, body, status, cause):
    reply = server.http.post("/infer", params=PACKED | {"unique_id": "x"}, content=body)

    answer = msgpack.unpackb(zstandard.decompress(reply.content))
    assert (reply.status_code, answer["success"], answer["unique_id"]) == (status, False, "x")
    assert cause in answer["reason"]


@pytest.mark.parametrize("encoding", ["json", "msgpack"])
@pytest.mark.parametrize("wrap", [lambda inputs: inputs, lambda inputs: {"data": inputs}], ids=["bare", "data"])
def test_the_limits_are_exact_in_every_shape(server, encoding, wrap):
    def status(inputs):
        body = json.dumps(wrap(inputs)) if encoding == "json" else msgpack.packb(wrap(inputs))
        return server.http.post("/sync", params={"input_type": encoding}, content=body).status_code

    assert [status([0] * 100), status([0] * 101)] == [200, 413]
    assert [status([nested(5)]), status([nested(6)])] == [200, 413]
    assert status(["a" * 3_000_000]) == 413


@pytest.mark.parametrize("path", ["/infer", "/async", "/result"])
def test_a_body_of_unannounced_length_is_limited_too(server, path):
    reply = server.http.post(path, content=iter([b"[" + b" " * 3_000_000, b"]"]))

    assert reply.status_code == 413
    assert "limits.body" in reply.json()["reason"]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_client_that_still_pickles_can_read_why_it_is_refused(server, tmp_path):
    client = FDClient(server.url, PATIENCE)
    client.input_type = "pickle"  # As it is in a client that was made while fastDeploy ran.

    reply = client.infer([Trap(tmp_path / "sprung")], unique_id="é")

    assert (reply["success"], reply["unique_id"], reply["prediction"]) == (False, "é", None)
    assert "Pickle is never accepted" in reply["reason"]
    assert server.http.post("/infer?input_type=pickle", content=pickle.dumps([1])).status_code == 400
    assert not (tmp_path / "sprung").exists()


@pytest.mark.both_indexes
def test_files_in_base64_reach_the_predictor_as_str_and_come_back_by_name(server):
    files = encoded(**{"b.txt": "bee", "../up/a.txt": "x" * 200_000, "a.txt": ""})
    wanted = {"b.txt": "b.txt has bee", "../up/a.txt": "a.txt has " + "x" * 200_000, "a.txt": "a.txt has "}

    assert server.http.post("/sync", json={"data": files}).json()["prediction"] == wanted
    id = server.http.post("/async", json={"data": files}).json()["unique_id"]
    assert ended(server, id)["prediction"] == wanted
    assert server.http.post("/sync", json={"data": {}}).json()["prediction"] == []
    assert server.http.post("/sync", json={"data": {str(n): "" for n in range(101)}}).status_code == 413


@pytest.mark.both_indexes
def test_files_in_a_form_may_have_any_names_and_come_back_as_a_list(server):
    reply = server.http.post("/infer", files={"f1": ("a; name=b.txt", b"one"), "webhook": ("c.txt", b"two")})

    assert reply.json()["prediction"] == ["a; name=b.txt has one", "c.txt has two"]


@pytest.mark.both_indexes
def test_async_gives_an_id_whose_result_is_processing_until_it_is_there(server):
    accepted = server.http.post("/async?unique_id=mine", json={"data": ["hold-async"], "webhook": None})
    id = accepted.json()["unique_id"]

    assert (accepted.status_code, accepted.json()["success"]) == (200, True)
    assert result(server, id) == {"success": None, "unique_id": id, "prediction": None, "reason": "processing"}
    server.release("hold-async")
    assert ended(server, id) == {"success": True, "unique_id": id, "prediction": ["hold-async"], "reason": None}
    assert server.job(id)["outputs"] == ["hold-async"]


@pytest.mark.both_indexes
def test_result_tells_of_every_other_ending(server):
    failing = server.http.post("/async", json={"data": ["fail second"], "webhook": ""}).json()["unique_id"]
    cancelled = server.submit(["hold-cancel"])
    server.wait_until_held("hold-cancel")
    late = server.submit(["late"], queue_timeout=0.001)
    server.http.post(f"/jobs/{cancelled}/cancel")

    assert ended(server, late)["reason"] == "timeout"
    server.release("hold-cancel")
    assert ended(server, cancelled)["reason"] == "cancelled"
    assert ended(server, failing)["reason"] == "prediction failed predictor 1"
    assert result(server, "nothing")["success"] is False
    for body in ({}, [], {"unique_id": 5}):
        assert server.http.post("/result", json=body).status_code == 400


def test_a_webhook_needs_webhook_hosts(server):
    before = drafts(server)

    reply = server.http.post("/async", json={"data": encoded(a="a"), "webhook": server.url})

    assert reply.status_code == 400
    assert "webhook_hosts" in reply.json()["reason"]
    assert drafts(server) <= before
    assert "`webhook`" in server.http.post("/async", json={"data": [1], "webhook": 5}).json()["reason"]


@pytest.mark.parametrize("timeout", [0, 0.05])
@pytest.mark.both_indexes
def test_the_callers_timeout_gives_the_job_up(server, timeout):
    reply = server.http.post("/infer", params={"timeout": timeout}, json=[f"hold-{timeout}"])
    server.release(f"hold-{timeout}")

    assert (reply.status_code, reply.json()["reason"]) == (500, "client_timeout")
    assert server.http.get(reply.headers["location"]).json()["status"] == "cancelled"


@pytest.mark.both_indexes
def test_a_caller_who_leaves_cancels_the_job(server):
    before = server.metric("pipeline_jobs_total", status="cancelled")

    async def leave():
        async with httpx.AsyncClient(verify=False, timeout=PATIENCE) as client:
            asking = asyncio.create_task(client.post(f"{server.url}/infer", json=["hold-left"]))
            await asyncio.to_thread(server.wait_until_held, "hold-left")
            asking.cancel()

    asyncio.run(leave())
    until(lambda: server.metric("pipeline_jobs_total", status="cancelled") == before + 1)
    server.release("hold-left")


def test_meta(server):
    whole = {"name": "model", "example": ["an example"], "is_pickle_allowed": False, "timeout": 480}

    assert server.http.get("/meta").json() == whole
    assert server.http.get("/meta?is_pickle_allowed=").json() == {"is_pickle_allowed": False}


def test_the_guards_against_web_pages_hold(server):
    assert server.http.post("/infer", json=[1], headers={"Origin": "https://example.com"}).status_code == 403
    assert server.http.get("/health", headers={"Host": "example.com"}).status_code == 403
    assert "Traceback" not in "".join(line for line in server.log.splitlines() if line.lstrip().startswith("http"))


def test_keys_a_prefix_and_a_stop(serve):
    server = serve(FIRST, config={"api_keys": ["secret"], "root_path": "/ml", "drain": 0})
    client = FDClient(server.url, PATIENCE, use_requests_session=True)

    assert server.http.get("/health").json() == {"status": "ok"}
    assert {server.http.get(path).status_code for path in ("/meta", "/prometheus_metrics")} == {401}
    assert {server.http.post(path, json=[1]).status_code for path in ("/infer", "/sync", "/async", "/result")} == {401}
    with client.requests_session, ThreadPoolExecutor() as pool:
        client.requests_session.headers["Authorization"] = "Bearer secret"
        assert client.infer([1])["prediction"] == (1,)
        asking = pool.submit(client.infer, ["hold-stop"])
        server.wait_until_held("hold-stop")
        assert server.stop() == 0
        reply = asking.result()

    assert reply["success"] is False
    server.release("hold-stop")
    again = serve()
    again.http.headers["Authorization"] = "Bearer secret"
    assert ended(again, reply["reason"].split()[-1].rstrip("."))["prediction"] == ["hold-stop"]
