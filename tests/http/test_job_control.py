from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from tests.http.harness import FIRST, ONE_AT_A_TIME, SECOND, connect, held, listed, post, read_reply, refusal, unique
from tests.served import until

pytestmark = pytest.mark.both_indexes


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(FIRST, SECOND, config=ONE_AT_A_TIME)


def cancel(server, id):
    return server.http.post(f"/jobs/{id}/cancel").json()


def settle(server):
    """Returns when everything submitted before has left both stages."""
    assert server.predict([0], priority=-1000)["outputs"] == [0]


def test_cancelled_work_never_runs(server):
    note = unique()
    with held(server):
        job = cancel(server, server.submit([{"note": note}] * 2))
    settle(server)
    assert (job["status"], [error["code"] for error in job["errors"]]) == ("cancelled", ["cancelled"] * 2)
    assert server.notes(note) == []


def test_a_cancel_before_the_finish_stands_and_what_succeeded_is_kept(server):
    name = unique()
    id = server.submit(["a", {"hold": name, "at": 2}])
    server.wait_until_held(name)
    until(lambda: server.job(id)["progress"]["done"] == 1)
    assert server.job(id)["status"] == "running"
    job = cancel(server, id)
    server.release(name)
    settle(server)
    assert (job["status"], job["outputs"]) == ("cancelled", ["a", None])
    assert server.job(id) == job


def test_a_cancel_after_the_finish_changes_nothing(server):
    job = server.result(server.submit(["a"]))
    assert job["status"] == "succeeded" and cancel(server, job["id"]) == job


def test_a_cancel_that_races_a_finish_has_one_outcome(server):
    settle(server)
    before = server.metric("pipeline_jobs_total")
    with ThreadPoolExecutor(4) as pool:
        jobs = list(pool.map(lambda number: cancel(server, server.submit([number])), range(100)))
    settle(server)
    for number, job in enumerate(jobs):
        assert (job["status"], job["outputs"]) in [("succeeded", [number]), ("cancelled", [None])]
        assert server.job(job["id"]) == job
    assert server.metric("pipeline_jobs_total") == before + 101


def test_predict_gives_409_when_its_job_is_cancelled(server):
    with held(server), connect(server, post("/predict", [1])) as peer:
        [id] = until(lambda: listed(server, status="queued"))
        cancel(server, id)
        reply = read_reply(peer)
    assert (reply.status_code, reply.json()["status"]) == (409, "cancelled")


def test_a_retry_resumes_at_the_stage_that_failed(server):
    good, bad = {"note": unique()}, {"note": unique(), "fail": "not yet", "at": 2}
    id = server.submit([good, bad])
    assert server.result(id)["status"] == "failed"
    server.release("mended")
    assert server.http.post(f"/jobs/{id}/retry").status_code == 200
    job = server.result(id)
    (server.folder / "mended.open").unlink()
    assert (job["status"], job["outputs"], job["errors"]) == ("succeeded", [good, bad], [])
    assert server.notes(good["note"]) == [1, 2]
    assert server.notes(bad["note"]) == [1, 2, 2]


def test_only_a_job_that_has_ended_can_be_retried(server):
    with held(server):
        id = server.submit([1])
        assert "has not ended" in refusal(server.http.post(f"/jobs/{id}/retry"), 409)
        cancel(server, id)
        assert server.http.post(f"/jobs/{id}/retry").json()["status"] == "queued"
    assert server.result(id)["outputs"] == [1]


def test_a_deleted_job_is_gone_with_its_files_and_its_waiter_is_told(server):
    note = unique()
    with held(server), connect(server, post("/predict", [{"note": note, "padding": "x" * 100_000}])) as peer:
        [id] = until(lambda: listed(server, status="queued"))
        assert server.http.delete(f"/jobs/{id}").status_code == 204
        assert "deleted" in refusal(read_reply(peer), 404)
    settle(server)
    assert refusal(server.http.get(f"/jobs/{id}"), 404)
    assert server.notes(note) == []
    until(lambda: not server.spool())


@pytest.mark.parametrize("route", ["GET ", "GET ?wait=50", "DELETE ", "POST /cancel", "POST /retry"])
def test_an_id_must_be_right_in_full(server, route):
    method, ending = route.split(" ")
    id = server.submit([1])
    for wrong in ("0" * 32 + id[32:], id[:-1], "f" * len(id), "%00%ff", "é" * len(id)):
        assert "no such job" in refusal(server.http.request(method, f"/jobs/{wrong}{ending}"), 404)
    assert server.result(id)["status"] == "succeeded"


def test_priority_orders_the_queue_and_predict_goes_before_jobs(server):
    settle(server)
    with held(server):
        low, usual, later, high = (
            server.submit([0] * count, priority=priority) for count, priority in [(1, -1), (3, None), (1, 0), (2, 2)]
        )
        with connect(server, post("/predict", [0], f"Idempotency-Key: {unique()}")):
            [waited_for] = until(lambda: set(listed(server, status="queued")) - {low, usual, later, high})
        order = [high, waited_for, usual, later, low]
        assert [server.job(id)["queue_position"] for id in order] == [0, 2, 3, 6, 7]
    settle(server)


def test_a_higher_priority_runs_first(server):
    note, name = unique(), unique()
    with held(server):
        server.submit([{"note": note}])
        server.submit([{"hold": name}], priority=1)
    server.wait_until_held(name)
    ran_before = server.notes(note)
    server.release(name)
    settle(server)
    assert (ran_before, server.notes(note)) == ([], [1, 2])


def test_pages_give_each_job_once_while_more_arrive(server):
    settle(server)
    with held(server) as running:
        ids, seen, query = [server.submit([number]) for number in range(7)], [], {"status": "queued", "limit": 3}
        while query.get("cursor", "") is not None:
            page = server.http.get("/jobs", params=query).json()
            seen.append([job["id"] for job in page["jobs"]])
            query["cursor"] = page["next"]
            newest = server.submit([0])
        assert seen == [ids[:3:-1], ids[3:0:-1], ids[:1]]
        assert listed(server, status="RUNNING") == [running]
        page = server.http.get("/jobs?limit=1", headers={"Accept": "application/msgpack"})
        assert msgspec.msgpack.decode(page.content)["jobs"][0]["id"] == newest
    settle(server)


@pytest.mark.parametrize("query", ["status=done", "limit=0", "limit=1001", "cursor=x", "cursor=-1"])
def test_a_wrong_page_is_refused(server, query):
    assert query.partition("=")[0] in refusal(server.http.get(f"/jobs?{query}"), 400)
