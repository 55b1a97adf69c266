"""Servers that share a PostgreSQL database and nothing else."""

import contextlib
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from benchmarks.postgres import PASSWORD
from tests import postgres
from tests.served import PATIENCE, until
from tests.system.test_webhooks import CONFIG, receive  # noqa: F401 - a fixture

STAGE = """
    import tempfile
    from pathlib import Path

    import probe
    from pipeline import End

    def predictor(inputs):
        for i, value in enumerate(inputs):
            if isinstance(value, Path):
                reversed_file = Path(tempfile.mkdtemp(dir=probe.HERE), "reversed.bin")
                reversed_file.write_bytes(value.read_bytes()[::-1])
                yield i, End(reversed_file)
                continue
            if value.startswith("hold"):
                yield i, "before"
                probe.hold(value)
                yield i, "after"
            yield i, End(value.upper())
"""


def start(serve, folder, state, url, **env):
    return serve(STAGE, config=CONFIG, folder=folder, env={"PIPELINE_INDEX": url, "PIPELINE_STATE": str(state), **env})


@pytest.fixture(scope="module")
def database():
    """Of their own, since these tests stop it."""
    with contextlib.closing(postgres.new()) as database:
        yield database.start()


@pytest.fixture(scope="module")
def pair(database, serve_for_module, tmp_path_factory):
    root = tmp_path_factory.mktemp("pair")
    servers = [start(serve_for_module, root / "model", root / name, database.url) for name in "ab"]
    until(lambda: [worker["state"] for worker in servers[0].stages()[0]["workers"]] == ["idle"] * 2, "both workers")
    return servers


def test_a_job_is_polled_streamed_and_listed_on_the_other_server(pair):
    a, b = pair
    id = a.submit(["hold-stream"])
    with b.events(id) as events:
        assert next(events)[1]["data"] == "before"
        assert b.job(id)["status"] == "running"
        a.release("hold-stream")
        assert [kind for kind, _, _ in events] == ["chunk", "end"]
    assert b.result(id) == a.result(id)
    assert b.http.get("/jobs", params={"limit": 1}).json()["jobs"][0]["id"] == id
    assert a.metric("pipeline_jobs_total") == b.metric("pipeline_jobs_total") > 0


def test_a_cancel_on_one_server_answers_the_caller_who_waits_on_the_other(pair):
    a, b = pair
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(a.predict, ["hold-cancel"])
        a.wait_until_held("hold-cancel")
        id = b.http.get("/jobs", params={"limit": 1}).json()["jobs"][0]["id"]
        assert b.http.post(f"/jobs/{id}/cancel").json()["status"] == "cancelled"
        assert waiting.result()["status"] == "cancelled"
    a.release("hold-cancel")


def test_files_and_large_values_go_in_at_one_server_and_come_out_at_either(pair):
    a, b = pair
    content, text = random.Random(1).randbytes(2_500_000), "é" * 700_000
    id = a.http.post("/jobs", files={"inputs": ("in.bin", content)}).json()["id"]
    url = b.result(id)["outputs"][0]["url"]
    assert [server.http.get(url).content == content[::-1] for server in pair] == [True, True]
    assert b.http.get(url, headers={"Range": "bytes=0-9"}).content == content[:-11:-1]
    assert b.result(a.submit([text]))["outputs"] == [text.upper()]
    assert b.http.delete(f"/jobs/{id}").status_code == 204
    assert a.http.get(url).status_code == 404


def test_one_key_makes_one_job_whichever_servers_are_asked(pair):
    def submit(server):
        return server.http.post("/jobs", json={"inputs": ["x"]}, headers={"Idempotency-Key": "once"}).json()["id"]

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(submit, pair * 8))) == 1


def test_each_webhook_is_sent_by_one_server(pair, database, receive):  # noqa: F811
    receiver = receive()
    ids = [server.submit(["x"], webhook=receiver.url) for server in pair * 15]
    until(lambda: len(receiver.calls) >= len(ids) and not postgres.query(database.url, "SELECT id FROM webhooks"))
    assert sorted(payload["id"] for _, payload in receiver.await_calls(len(ids))) == sorted(ids)


def insist(server, path, text):
    """As a caller should: the same request with the same key, for as long as the answer is 503."""

    def ask():
        reply = server.http.post(path, json={"inputs": [text]}, headers={"Idempotency-Key": text[:30]})
        assert reply.status_code in (200, 202, 503), reply.text
        return reply.status_code != 503 and reply.json()

    return until(ask, "an answer")


def is_back(server):
    return server.http.get("/health/ready").status_code == 200


@pytest.mark.parametrize("mode", [pytest.param("fast", marks=pytest.mark.slow), "immediate"])
def test_a_database_restart_under_load_loses_nothing(pair, database, mode):
    a, b = pair
    accepted, enough, gate = {}, threading.Event(), f"hold-{mode}"
    pids = {worker["pid"] for worker in a.stages()[0]["workers"]}

    def load(caller, server):
        for number in itertools.takewhile(lambda _: not enough.is_set(), itertools.count()):
            text = f"{mode} {caller} {number} " + "x" * (20_000 if number % 5 == 0 else 0) + "."
            accepted[text] = insist(server, "/predict" if caller % 2 else "/jobs", text)["id"]

    with ThreadPoolExecutor(5) as pool, contextlib.ExitStack() as stack:
        stack.callback(a.release, gate)
        stack.callback(enough.set)
        waiting = pool.submit(a.predict, [gate])
        a.wait_until_held(gate)
        events = stack.enter_context(b.events(b.http.get("/jobs", params={"limit": 1}).json()["jobs"][0]["id"]))
        assert next(events)[1]["data"] == "before"
        loads = [pool.submit(load, caller, server) for caller, server in enumerate([a, a, b, b])]
        until(lambda: len(accepted) > 30, "the load")

        database.stop(mode)
        try:
            a.release(gate)
            for server in pair:
                replies = [
                    server.http.get(path) for path in ("/jobs", "/health/ready", "/metrics", f"/jobs/{'0' * 44}")
                ]
                replies.append(server.http.post("/predict", json={"inputs": ["x"]}))
                assert {(reply.status_code, reply.headers["retry-after"]) for reply in replies} == {(503, "1")}
                assert server.http.get("/health/live").status_code == 200
        finally:
            database.start()

        assert waiting.result(PATIENCE)["outputs"] == [gate.upper()]
        assert list(events)[-1][1]["outputs"] == [gate.upper()]
        before = len(accepted)
        until(lambda: len(accepted) > before + 30 and all(map(is_back, pair)), "the load to go on")
    for future in loads:
        future.result()

    assert [text for text, id in accepted.items() if b.result(id)["outputs"] != [text.upper()]] == []
    assert {worker["pid"] for worker in a.stages()[0]["workers"]} == pids
    for server in pair:
        assert "Traceback" not in server.log
        assert PASSWORD not in server.log


@pytest.mark.slow
def test_the_work_and_the_webhooks_of_a_server_that_dies_go_to_the_other(serve, tmp_path, receive):  # noqa: F811
    url, receiver = postgres.shared().url_for(tmp_path), receive()
    receiver.is_awake.clear()
    a = start(serve, tmp_path / "model", tmp_path / "a", url)
    a.submit(["x"], webhook=receiver.url)
    [(message, _)] = receiver.await_calls(1)
    id = a.submit(["hold"])
    a.wait_until_held("hold")
    b = start(serve, tmp_path / "model", tmp_path / "b", url)

    a.kill()
    a.release("hold")
    receiver.is_awake.set()

    assert b.result(id)["outputs"] == ["HOLD"]
    assert [again for again, _ in receiver.await_calls(2)] == [message, message]
    assert len(b.stages()[0]["workers"]) == 1


def test_a_batch_whose_large_input_cannot_be_fetched_after_its_claim_is_given_back(pair, database):
    """The connection that is reading the value is cut, and the claim's own is not."""
    a, _ = pair

    def joinings():
        return sum(server.log.count("joining again") for server in pair)

    before = joinings()
    reading = "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE relation = 'file_pieces'::regclass AND NOT granted"
    with psycopg.connect(database.url) as other:
        with contextlib.ExitStack() as busy:
            for gate in ("hold-a", "hold-b"):
                a.submit([gate])
                a.wait_until_held(gate)
                busy.callback(a.release, gate)
            id = a.submit(["x" * 20_000])
            other.execute("LOCK file_pieces")
        until(lambda: not postgres.query(database.url, reading) and joinings() > before, "a worker to give it back")
    assert a.result(id)["outputs"] == ["X" * 20_000]
