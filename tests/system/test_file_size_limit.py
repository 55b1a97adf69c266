"""Under `ulimit -f`, what is too large for a file fails alone, and everything else is served."""

import shutil

import pytest

from tests.served import COMMAND, ECHO, until

LIMIT = 4_000_000
MAKES = """
from pathlib import Path
from pipeline import End

def make(kind, size):
    if kind == "file":
        return Path(__file__).with_name("large.bin")
    return "x" * size

def predictor(inputs):
    return [make(*given) for given in inputs]

def predictor_chunks(inputs):
    for i, (count, size) in enumerate(inputs):
        for _ in range(count):
            yield i, "x" * size
        yield i, End("ok")
"""
MEASURES = "def predictor(inputs):\n    return [len(value) for value in inputs]\n"


def limited():
    return [shutil.which("prlimit") or pytest.skip("prlimit is not installed"), f"--fsize={LIMIT}", *COMMAND]


@pytest.fixture(scope="module")
def server(serve_for_module):
    config = {"keep_results": 1, "stages": {"predictor_1": {"batch_size": 8}}}
    server = serve_for_module(MAKES, MEASURES, config=config, command=limited())
    (server.folder / "large.bin").write_bytes(bytes(5_000_000))
    return server


@pytest.mark.sqlite_only
@pytest.mark.parametrize("kind", ["text", "file"])
def test_an_output_past_the_limit_fails_only_its_input(server, kind):
    job = server.predict([["text", 1], [kind, 5_000_000], ["text", 100_000]])
    assert job["outputs"] == [1, None, 100_000]
    [error] = job["errors"]
    assert (error["index"], error["code"]) == (1, "bad_output")
    assert f"limit of {LIMIT} bytes" in error["message"]


@pytest.mark.both_indexes
def test_outputs_that_pass_the_limit_only_together_are_all_kept(server):
    assert server.predict([["text", 1_500_000]] * 8)["outputs"] == [1_500_000] * 8


@pytest.mark.sqlite_only
@pytest.mark.parametrize("chunks", [[1, 5_000_000], [50, 100_000]])
def test_chunks_past_the_limit_fail_only_their_input(server, chunks):
    job = server.predict([[2, 10], chunks, [2, 10]], function="chunks")
    assert job["outputs"] == [2, None, 2]
    assert "file size limit" in job["errors"][0]["message"]


@pytest.mark.both_indexes
@pytest.mark.parametrize(
    "body", [{"json": {"inputs": ["x" * 5_000_000]}}, {"files": {"inputs": ("large.bin", bytes(5_000_000))}}]
)
def test_a_request_past_the_limit_gets_507_and_the_server_stays_ready(server, body):
    reply = server.http.post("/jobs", **body)
    assert (reply.status_code, reply.headers.get("retry-after")) == (507, None)
    assert f"limit of {LIMIT} bytes" in reply.json()["detail"]
    assert server.http.get("/health/ready").status_code == 200
    assert server.predict([["text", 3]])["outputs"] == [3]


@pytest.mark.slow
def test_the_wal_is_reused_before_it_reaches_the_limit(server):
    for _ in range(300):
        assert server.predict([["text", 3]])["outputs"] == [3]


@pytest.mark.slow
@pytest.mark.sqlite_only
def test_an_index_near_the_limit_refuses_jobs_until_some_are_forgotten(serve):
    server = serve(ECHO, command=limited())
    ids = []
    while (reply := server.http.post("/jobs", json={"inputs": ["x" * 15_000] * 4})).status_code == 202:
        ids.append(reply.json()["id"])

    assert reply.status_code == 507
    assert "index.db" in reply.json()["detail"]
    assert len(ids) > 20
    for id in ids:
        assert server.result(id)["status"] == "succeeded"
        assert server.http.delete(f"/jobs/{id}").status_code == 204
    until(lambda: server.predict(["again"]).get("outputs") == ["again"], "jobs to be taken again")
