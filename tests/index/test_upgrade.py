"""Today's code beside the release that wrote format 1, which runs from the repository's history."""

import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psycopg
import pytest

from pipeline.core.config import Config
from pipeline.processes.open_index import prepare_index
from tests import postgres
from tests.index.upgrading import contents
from tests.served import ECHO, PATIENCE, Running, environment, run_command, until, write_folder
from tests.system.test_webhooks import receive  # noqa: F401
from tests.workers import KEY

RELEASE = "4060e5e"
REPOSITORY = Path(__file__).parents[2]
OLD = (sys.executable, "-P", "-m", "pipeline")
LARGE = "x" * 17_000

SPLITTING = """
    from pipeline import Done, Many

    def split(value):
        return Many(list(map(split, value))) if type(value) is list else Done(value) if value == "done" else value

    def predictor(inputs):
        return [split(value) for value in inputs]
"""
STREAMING = """
    import probe
    from pipeline import End

    def predictor(inputs):
        for i, text in enumerate(inputs):
            if hasattr(text, "read_text"):
                text.write_text(text.read_text().upper())
                yield i, End(text)
                continue
            probe.note("ran", text[:9])
            yield i, text[:9]
            if text == "hold":
                probe.hold("gate")
            yield i, End(text.upper())
"""
CONFIG = {
    "webhook_hosts": ["127.0.0.1"],
    "stages": {"predictor_2": {"workers": 3, "batch_size": 1}, "predictor_3": {"gather": True}},
}
JOBS = {
    "finished": ("f", ["F"]),
    "split": ([LARGE, "done", "hold"], [LARGE.upper(), "done", "HOLD"]),
    "nested": ([["a", "b"], "c", ["d", "hold"]], [["A", "B"], ["C"], ["D", "HOLD"]]),
    "streaming": ("hold", ["HOLD"]),
    "queued": (LARGE + "q", [LARGE.upper() + "Q"]),
    "queued parts": (["r", ["s"]], [["R"], ["S"]]),
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The variable with which OLD runs the release."""
    archive = subprocess.run(["git", "archive", RELEASE, "pipeline"], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return {"PYTHONPATH": str(folder)}


def index_named(kind, tmp_path):
    return {"PIPELINE_INDEX": postgres.shared().url_for(tmp_path) if kind == "postgres" else kind}


def refusal_of_the_release(folder, env):
    words = [*OLD, "serve", folder, "--port", "0"]
    return subprocess.run(words, env=environment(**env), capture_output=True, text=True, timeout=PATIENCE).stderr


@pytest.mark.slow_on_postgres
@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_jobs_in_every_state_outlive_an_upgrade_that_is_killed_at_each_step(kind, serve, release, receive, tmp_path):  # noqa: F811
    index, receiver, ids = index_named(kind, tmp_path), receive(), {}
    receiver.status = 503
    old = serve(SPLITTING, STREAMING, ECHO, config=CONFIG, command=OLD, env=index | release)

    def from_fastdeploy(path):
        return old.http.post("/async", json={"data": ["v"], "webhook": receiver.url + path}).json()["unique_id"]

    old.result(from_fastdeploy("/owed"))
    old.result(old.submit(["w"], webhook=receiver.url))
    for name, (value, _) in JOBS.items():
        ids[name] = old.submit([value])
        if name == "finished":
            old.result(ids[name])
        elif "queued" not in name:
            until(lambda: len(old.notes("gate-held")) == len(ids) - 1, f"the {name} job to be held")
    from_fastdeploy("/queued")
    with old.events(ids["streaming"]) as events:
        assert next(events)[1]["data"] == "hold"
    until(lambda: [stage["running"] for stage in old.stages()] == [0, 3, 0] and not old.stages()[2]["depth"])
    old.kill()

    words = [sys.executable, "-m", "tests.index.upgrading", old.folder / ".pipeline", index["PIPELINE_INDEX"]]
    assert int(subprocess.check_output(words, cwd=REPOSITORY)) > 20
    assert kind == "postgres" or not (old.folder / ".pipeline" / "bells").exists()
    assert "is in format 2" in refusal_of_the_release(old.folder, index | release)
    receiver.calls, receiver.status = [], 204
    old.release("gate")
    new = serve(env=index)

    assert {name: new.result(id)["outputs"] for name, id in ids.items()} == {n: [job[1]] for n, job in JOBS.items()}
    assert [new.notes("ran").count(text) for text in ("a", "b", "c", "d", "hold")] == [1, 1, 1, 1, 6]
    with new.events(ids["streaming"]) as events:
        assert [event[0] for event in events][:3] == ["chunk", "reset", "chunk"]
    until(lambda: len({path for path, _, _ in receiver.calls}) == 3, "the webhooks")
    payloads = {path: json.loads(body) for path, _, body in receiver.calls}
    assert [payloads[f"/hook/{path}"]["prediction"] for path in ("owed", "queued")] == [[["V"]]] * 2
    assert (payloads["/hook"]["type"], payloads["/hook"]["outputs"]) == ("job.succeeded", [["W"]])
    assert [(stage["depth"], stage["running"]) for stage in new.stages()] == [(0, 0)] * 3


@pytest.mark.slow
def test_sqlite_is_not_upgraded_under_the_release_and_a_backup_is_the_way_back(serve, release, tmp_path):
    index = index_named("sqlite", tmp_path)
    old = serve(ECHO, command=OLD, env=index | release)
    id = old.result(old.submit([LARGE]))["id"]

    refused = run_command("worker", old.folder, "--stage", "predictor_1", env=environment())
    assert (refused.returncode, "Stop the older server" in refused.stderr) == (1, True), refused.stderr
    assert old.predict(["still"])["outputs"] == ["still"]

    run_command("backup", old.folder, tmp_path / "before", env=environment()).check_returncode()
    old.stop()
    new = serve(env=index)
    assert new.job(id)["outputs"] == [LARGE]
    new.stop()
    back = serve(command=OLD, env=index | release | {"PIPELINE_STATE": str(tmp_path / "before")})
    assert back.job(id)["outputs"] == [LARGE]


@pytest.mark.slow
def test_the_release_cannot_write_to_a_database_that_was_upgraded_under_it(serve, release, tmp_path):
    index = index_named("postgres", tmp_path)
    url, accepted = index["PIPELINE_INDEX"], {}
    old = serve(ECHO, ECHO, command=OLD, env=index | release)

    def call(caller):
        with contextlib.suppress(httpx.TransportError):
            while (
                reply := old.http.post("/jobs", json={"inputs": [text := f"{caller}{len(accepted)}{LARGE}"]})
            ).is_success:
                accepted[reply.json()["id"]] = text

    with ThreadPoolExecutor(4) as pool, psycopg.connect(url) as writer:
        callers = [pool.submit(call, caller) for caller in "abc"]
        until(lambda: len(accepted) > 30, "some jobs")
        # As one of the release's transactions does, which is open when the upgrade begins.
        writer.execute("SELECT FROM ledger FOR UPDATE")
        upgrade = pool.submit(prepare_index, Config(state=str(tmp_path / "other"), index=url))
        waiting = "SELECT FROM pg_locks WHERE NOT granted AND mode = 'AccessExclusiveLock' AND locktype = 'relation'"
        until(lambda: postgres.query(url, waiting), "the upgrade to wait")
        writer.execute("INSERT INTO seats VALUES ('late', 0)")
        writer.commit()
        upgrade.result()
        upgraded = contents(None, url)
        for caller in callers:
            caller.result()
    old.stop()

    assert contents(None, url) == upgraded
    assert ("late",) in postgres.query(url, "SELECT name FROM supervisors")
    new = serve(env=index)
    assert {id: new.result(id)["outputs"][0] for id in accepted} == accepted


@pytest.mark.parametrize("path", ["", "/pipelines/listed"], ids=["alone", "listed"])
def test_the_releases_client_commands_and_remote_workers_use_todays_server(path, serve, release, tmp_path):
    stages = {"predictor_1": {"workers": 0}, "predictor_2": {"workers": 0}, "predictor_3": {"gather": True}}
    top = {"worker_keys": [KEY], "api_keys": ["operator-key"]}
    if path:
        write_folder(tmp_path / "model" / "listed", SPLITTING, STREAMING, ECHO, config={"stages": stages})
        shared = {"pipelines": {"listed": "./listed"}, "teams": {"search": {"keys": ["team-key"]}}}
        write_folder(tmp_path / "model", config=top | shared)
    else:
        write_folder(tmp_path / "model", SPLITTING, STREAMING, ECHO, config=top | {"stages": stages})
    server, far = serve(ready=False), write_folder(tmp_path / "far", SPLITTING, STREAMING, ECHO)
    server.http.base_url = url = server.url + path
    server.http.headers["Authorization"] = "Bearer operator-key"
    key = {"PIPELINE_CLIENT_KEY": "team-key" if path else "operator-key"}
    with contextlib.ExitStack() as stack:
        for stage in ("predictor_1", "predictor_2"):
            words = [*OLD, "worker", far, "--stage", stage, "--connect", url]
            stack.callback(Running(far, tmp_path / f"{stage}.log", words, release | {"PIPELINE_WORKER_KEY": KEY}).kill)
        server.wait_until_ready()
        words = [sys.executable, "-P", Path(__file__).with_name("release_caller.py"), url, server.folder]
        subprocess.run(words, cwd=tmp_path, env=environment(**release, **key), timeout=PATIENCE, check=True)

        # Today's command goes on with the release's output, as if that run had been killed in its second line.
        first, second = (output := tmp_path / "rows.jsonl").read_text().splitlines(keepends=True)
        output.write_text(first + second[:12])
        words = ["run", "--url", url, "--input", tmp_path / "rows.txt", "--output", output]
        run_command(*words, env=environment(**key)).check_returncode()
    lines = output.read_text().splitlines(keepends=True)
    assert (lines[0], [json.loads(line)["output"] for line in lines]) == (first, [["I"], ["J"]])


def test_a_remote_worker_of_the_release_is_refused_for_a_graph(serve, release, tmp_path):
    stages = {"predictor_1": {"workers": 0}, "predictor_2": {"after": ["input", "predictor_1"]}}
    server = serve(ECHO, ECHO, config={"worker_keys": [KEY], "stages": stages}, ready=False)
    id, far = server.submit(["a"]), write_folder(tmp_path / "far", ECHO, ECHO)
    words = [*OLD, "worker", far, "--stage", "predictor_1", "--connect", server.url]
    with contextlib.ExitStack() as stack:
        worker = Running(far, tmp_path / "worker.log", words, release | {"PIPELINE_WORKER_KEY": KEY})
        stack.callback(worker.kill)
        worker.wait_for_log("its stages set after, which this worker would ignore; upgrade predictor-pipeline")
        assert (server.job(id)["status"], server.stages()[0]["workers"]) == ("queued", [])
