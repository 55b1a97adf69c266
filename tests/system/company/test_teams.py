"""What a team's key can reach."""

import itertools
import re
from unittest import mock

import httpx
import pytest

from pipeline.core.config import Config
from pipeline.http.route_table import NO_KEY, routes_of
from tests.command import run_here
from tests.http.harness import FIRST, ONE_AT_A_TIME, ORDINARY, connect, post, read_reply, refusal
from tests.served import ECHO, until, write_folder

SECRET = "what-red-sent"
WITH_FILES = """
import pathlib
from pipeline import End

def predictor(inputs):
    for at, value in enumerate(inputs):
        if value == "fail":
            raise ValueError("what-red-sent")
        yield at, value if isinstance(value, str) else "a file"
        if isinstance(value, pathlib.Path):
            yield at, End(value)
"""
TEAMS = {"red": {"keys": ["red"]}, "blue": {"keys": ["blue"]}}


def key(name):
    return {"Authorization": f"Bearer {name}"}


def every_route():
    service = mock.MagicMock(config=Config(), start=lambda work: work.close())
    return sorted((method, route.path) for route in routes_of(service) for method in route.methods - {"HEAD"})


@pytest.mark.both_indexes
def test_no_route_shows_or_changes_the_job_of_another_team(serve):
    """Each route is given the job's id in every way that any route takes one."""
    server = serve(WITH_FILES, config={"api_keys": ["plain"], "teams": TEAMS})
    done = server.http.post("/jobs?wait=30", files={"inputs": ("a.txt", SECRET)}, headers=key("red")).json()
    failed = server.http.post("/jobs?wait=30", json={"inputs": ["fail", SECRET]}, headers=key("red")).json()
    assert (done["status"], failed["status"]) == ("succeeded", "failed")
    file_key = re.search("/files/(.*?)/", done["outputs"][0]["url"])[1]
    worker = server.http.get("/stages", headers=key("plain")).json()["stages"][0]["workers"][0]["id"]

    def ask(who, method, path, job):
        id = worker if path.startswith("/workers") else job["id"]
        url = (
            "http://" + httpx.URL(server.url).netloc.decode() + path.format(id=id, index=0, key=file_key, name="a.txt")
        )
        query = {"ids": job["id"]} if path == "/_dashboard/jobs" else {}
        return server.http.request(method, url, params=query, json={"unique_id": job["id"]}, headers=key(who))

    def tells_of(job, reply):
        # fastDeploy's answer repeats the id that it was asked for, whether or not there is such a job.
        return SECRET in reply.text or (job["id"] in reply.text and "There is no job with" not in reply.text)

    telling = set()
    for method, path in every_route():
        for job in (done, failed):
            reply = ask("blue", method, path, job)
            assert not tells_of(job, reply), (method, path)
            if "{id}" in path:
                assert reply.status_code == (403 if path.startswith("/workers") else 404), (method, path)
            if path not in NO_KEY:
                assert ask("wrong", method, path, job).status_code == 401, (method, path)
            if method == "GET" or path.endswith("result"):
                telling |= {(who, path) for who in ("red", "plain") if tells_of(job, ask(who, method, path, job))}
    own = {path for who, path in telling if who == "red"}
    assert own == {path for who, path in telling if who == "plain"}
    assert own >= {"/jobs", "/jobs/{id}", "/jobs/{id}/events", "/jobs/{id}/files/{key}/{name}", "/result"}
    assert own >= {"/jobs/{id}/outputs/{index}", "/_dashboard/jobs", "/_dashboard/failures"}
    for job in (done, failed):
        assert server.http.get(f"/jobs/{job['id']}", headers=key("red")).json() == job
    assert "cannot stop workers or read notices" in refusal(server.http.get("/notices", headers=key("red")), 403)
    assert "red" not in re.findall(r'team="(\w+)"', server.http.get("/metrics", headers=key("blue")).text)
    assert run_here("status", "--url", server.url, "--key", "blue").returncode == 0


@pytest.mark.both_indexes
def test_each_way_in_gives_the_job_to_its_team_and_keeps_to_its_pipelines(company):
    company.write("open", ECHO)
    company.write("closed", ECHO)
    company.list("open", "closed", api_keys=["plain"], teams=TEAMS | {"red": {"keys": ["red"], "pipelines": ["open"]}})
    server, ids = company.serve(), []
    for headers, (name, status) in itertools.product(([], [ORDINARY]), (("open", 200), ("closed", 404))):
        with connect(server, post(f"/pipelines/{name}/predict", [1], "Authorization: Bearer red", *headers)) as peer:
            reply = read_reply(peer)
            assert reply.status_code == status
            ids += [reply.json()["id"]] if status == 200 else []
    ids.append(server.http.post("/pipelines/open/infer", json=[1], headers=key("red")).json()["unique_id"])
    same = [
        server.http.post(
            "/pipelines/open/jobs", json={"inputs": [who]}, headers=key(who) | {"Idempotency-Key": "k"}
        ).json()["id"]
        for who in ("red", "blue", "plain")
    ]

    def listed(who):
        return {job["id"] for job in server.http.get("/pipelines/open/jobs", headers=key(who)).json()["jobs"]}

    assert (listed("red"), listed("blue"), listed("plain")) == ({*ids, same[0]}, {same[1]}, {*ids, *same})
    assert [own["name"] for own in server.http.get("/pipelines", headers=key("red")).json()["pipelines"]] == ["open"]
    assert "closed" not in server.http.get("/metrics", headers=key("red")).text
    assert [server.http.get(path).status_code for path in ("/pipelines", "/metrics", "/pipelines/none/jobs")] == [
        401
    ] * 3
    server.http.headers.update(key("plain"))
    until(lambda: server.metric("pipeline_team_jobs_total", pipeline="open") == 6)
    for name in ("pipeline_team_inputs_total", "pipeline_team_jobs_total"):
        assert [server.metric(name, pipeline="open", team=team) for team in ("red", "blue", "default")] == [4, 1, 1]


@pytest.mark.both_indexes
def test_quotas_refuse_with_retry_after_and_the_name_of_the_setting(serve):
    teams = {"red": {"keys": ["red"], "queued": 2}, "blue": {"keys": ["blue"], "rate_limit": "3/h"}}
    server = serve(ECHO, config={"teams": teams}, flags=["--no-workers"], ready=False)

    def submit(who, count):
        return server.http.post("/jobs", json={"inputs": [0] * count}, headers=key(who))

    assert server.http.post("/jobs", json={"inputs": [0]}).status_code == 401
    assert "more inputs than teams.red.queued" in refusal(submit("red", 3), 413)
    for who, setting in (("red", "teams.red.queued"), ("blue", "teams.blue.rate_limit")):
        id = submit(who, 2).json()["id"]
        assert server.http.post(f"/jobs/{id}/cancel", headers=key(who)).json()["status"] == "cancelled"
        assert submit(who, 1).status_code == 202
        for reply in (submit(who, 2), server.http.post(f"/jobs/{id}/retry", headers=key(who))):
            assert (setting in refusal(reply, 429), int(reply.headers["retry-after"]) >= 1) == (True, True)
    server.http.headers.update(key("blue"))
    assert server.metric("pipeline_team_refusals_total", team="blue", quota="rate_limit") == 2


@pytest.mark.both_indexes
def test_a_lone_job_goes_before_the_bulk_of_another_team(serve):
    server = serve(FIRST, config={"teams": TEAMS} | ONE_AT_A_TIME)
    bulk = [{"hold": "first"}, *[{"note": "order"}] * 200]
    server.http.post("/jobs", json={"inputs": bulk, "priority": 1000}, headers=key("red"))
    server.wait_until_held("first")
    server.http.headers.update(key("blue"))
    server.submit([{"hold": "lone"}])
    server.release("first")
    server.wait_until_held("lone")
    assert len(server.notes("order")) <= 1


def test_a_reload_rotates_keys_and_old_jobs_belong_to_the_plain_keys(serve, tmp_path):
    folder = write_folder(tmp_path / "model", ECHO, config={"api_keys": ["plain"]})
    server = serve(folder=folder)

    def status(who, path="/jobs"):
        return server.http.get(path, headers=key(who)).status_code

    def reload(keys=None, **config):
        if keys is not None:
            (folder / "keys").write_text(keys)
        if config:
            write_folder(folder, config=config)
        return run_here("reload", folder)

    old = server.http.post("/jobs", json={"inputs": [1]}, headers=key("plain")).headers["location"]
    done = reload("first\n", api_keys=["plain"], teams={"red": {"key_file": "keys"}})
    assert done.stdout == "reloaded the teams\nreloaded predictor_1\n"
    own = server.http.post("/jobs", json={"inputs": [1]}, headers=key("first")).headers["location"]
    assert [status("first", old), status("plain", old), status("second")] == [404, 200, 401]
    assert reload("second\n").returncode == 0
    assert [status("first"), status("second", own)] == [401, 200]
    assert "keys, line 2" in reload("third\nnot a key\n").stderr
    assert [status("second"), status("third")] == [200, 401]
    assert reload("").returncode == 0
    assert [status("second"), status("plain", own)] == [401, 200]


def test_a_reload_never_opens_a_server_that_had_keys(serve):
    server = serve(ECHO, config={"teams": TEAMS})
    write_folder(server.folder, config={})
    assert "does not open a server that has keys" in run_here("reload", server.folder).stderr
    assert server.http.get("/jobs").status_code == 401
