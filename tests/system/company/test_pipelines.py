"""Several pipelines on one server."""

import contextlib
import itertools
import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from prometheus_client.parser import text_string_to_metric_families

from pipeline import Client
from tests import postgres
from tests.http.harness import FIRST, connect, head, http_process, post, read_reply, refusal
from tests.served import COMMAND, ECHO, PATIENCE, Running, environment, is_gone, run_command, until

HELPED = "import helper\n\ndef predictor(inputs):\n    return [f'{helper.NAME} {value}' for value in inputs]\n"
BROKEN = "import a_module_that_is_not_there\n"
ENVIRONMENT = "import os\n\ndef predictor(inputs):\n    return [os.environ.get(name) for name in inputs]\n"


def helped(company, name, **options):
    folder = company.write(name, HELPED, **options)
    (folder / "helper.py").write_text(f"NAME = {name!r}\n")


def states(server, **options):
    return {own["name"]: own["state"] for own in server.http.get("/pipelines", **options).json()["pipelines"]}


def outputs(server, name, *inputs, **options):
    reply = server.http.post(f"/pipelines/{name}/predict", json={"inputs": inputs}, **options)
    assert reply.status_code == 200, reply.text
    return reply.json()["outputs"]


@contextlib.contextmanager
def callers(server, name, pause=0):
    """Each of their requests must succeed."""

    def call():
        for count in itertools.count():
            assert outputs(server, name, count) == [f"{name} {count}"]
            if is_over.wait(pause):
                return

    is_over = threading.Event()
    with ThreadPoolExecutor(3) as pool:
        running = [pool.submit(call) for _ in range(3)]
        try:
            yield
        finally:
            is_over.set()
        for one in running:
            one.result()


@pytest.mark.both_indexes
def test_each_has_its_own_routes_modules_and_limits_behind_one_port(company):
    helped(company, "embed", config={"limits": {"inputs": 2}})
    helped(company, "Chat-1.5")
    company.list("embed", "Chat-1.5", root_path="/ml")
    server = company.serve()
    with Client(f"{server.url}/pipelines/embed") as client:
        assert client.predict(["a"]) == ["embed a"]
    assert outputs(server, "Chat-1.5", 1, 2, 3) == ["Chat-1.5 1", "Chat-1.5 2", "Chat-1.5 3"]
    assert server.http.post("/pipelines/embed/predict", json={"inputs": [1, 2, 3]}).status_code == 413
    for path in ("/pipelines/embed/predict", "/ml/pipelines/embed/predict"):
        with connect(server, post(path, [1])) as peer:
            assert read_reply(peer).json()["outputs"] == ["embed 1"]

    submitted = server.http.post("/pipelines/embed/jobs", json={"inputs": [1]})
    id = submitted.json()["id"]
    assert submitted.headers["location"] == f"/ml/pipelines/embed/jobs/{id}"
    assert server.http.get(f"/pipelines/embed/jobs/{id}?wait=30").json()["status"] == "succeeded"
    assert server.http.get(f"/pipelines/Chat-1.5/jobs/{id}").status_code == 404
    assert server.http.get("/pipelines/embed/openapi.json").json()["servers"] == [{"url": "/ml/pipelines/embed"}]
    listed = server.http.get("/pipelines").json()["pipelines"]
    assert [(own["name"], own["state"], own["task"]) for own in listed] == [
        ("embed", "ready", None),
        ("Chat-1.5", "ready", None),
    ]
    assert "/ml/pipelines lists them" in refusal(server.http.get("/pipelines/other/stages"), 404)
    assert "/ml/pipelines/NAME" in refusal(server.http.post("/predict", json={"inputs": [1]}), 404)
    with connect(server, head("GET /ml/pipelines/embed", "Accept: text/html")) as peer:
        assert 'id="home" href="../../"' in read_reply(peer).text

    families = list(text_string_to_metric_families(server.http.get("/metrics").text))
    assert len({family.name for family in families}) == len(families)
    assert {sample.labels["pipeline"] for family in families for sample in family.samples} == {"embed", "Chat-1.5"}
    assert [server.metric("pipeline_jobs_total", pipeline=name) for name in states(server)] == [4, 1]

    assert [line.split()[:2] for line in company.command("status").stdout.splitlines()[1:]] == [
        ["embed", "ready"],
        ["Chat-1.5", "ready"],
    ]
    assert id in company.command("jobs", "list", "--pipeline", "embed").stdout
    assert "serves the pipelines embed, Chat-1.5; name one with --pipeline" in company.command("jobs", "list").stderr
    assert "correct --pipeline" in company.command("status", "--pipeline", "other").stderr
    assert server.stop() == 0


@pytest.mark.both_indexes
def test_one_that_cannot_load_harms_no_other_and_comes_back_with_its_jobs(company):
    helped(company, "good")
    bad = company.write("bad", "import probe\nprobe.hold('loading')\n" + BROKEN)
    company.write("misplaced", ECHO, config={"stages": {"default": {"python": "nowhere"}}})
    company.list("bad", "good", "misplaced")
    server = company.serve(ready=False)
    until(
        lambda: (
            states(server) == {"bad": "loading", "good": "ready", "misplaced": "failed"}
            and (bad / "loading-held.notes").exists()
        )
    )
    assert server.http.get("/health/ready").status_code == 200
    with callers(server, "good", pause=0.02), connect(server, post("/pipelines/bad/predict", ["kept"])) as waiting:
        until(lambda: server.http.get("/pipelines/bad/jobs").json()["jobs"])
        (bad / "loading.open").touch()
        told = read_reply(waiting)
        assert told.status_code == 202
        until(lambda: states(server)["bad"] == "failed")
        assert "could not be loaded" in refusal(server.http.post("/pipelines/bad/jobs", json={"inputs": [1]}), 503)
        assert "a_module_that_is_not_there" in server.http.get("/pipelines").json()["pipelines"][0]["detail"]
        assert [server.metric("pipeline_up", pipeline=name) for name in states(server)] == [0, 1, 0]
        assert company.command("status").returncode == 5
        refused = company.command("reload", "--pipeline", "bad")
        assert (refused.returncode, "bad could not be loaded" in refused.stderr) == (1, True)
        company.write("bad", ECHO)
        assert company.command("reload", "--pipeline", "bad").stdout == "added bad\n"
        assert server.http.get(told.headers["location"], params={"wait": 30}).json()["outputs"] == ["kept"]


@pytest.mark.both_indexes
def test_a_reload_adds_removes_and_renames_with_no_request_dropped(company):
    for name in ("stays", "comes"):
        helped(company, name)
    goes = company.write("goes", FIRST)
    company.list("stays", "goes")
    server = company.serve()
    http = http_process(server)
    with callers(server, "stays"), connect(server, post("/pipelines/goes/predict", [{"hold": "call"}])) as waiting:
        until((goes / "call-held.notes").exists)
        stored = server.http.post("/pipelines/goes/jobs", json={"inputs": ["stored"]}).json()["id"]
        company.list("stays", "comes")
        with ThreadPoolExecutor() as pool:
            reloading = pool.submit(company.command, "reload")
            until(lambda: states(server) == {"stays": "ready", "goes": "draining", "comes": "ready"})
            assert server.http.post("/pipelines/goes/jobs", json={"inputs": [1]}).status_code == 503
            (goes / "call.open").touch()
            assert read_reply(waiting).json()["status"] == "succeeded"
        assert reloading.result().stdout == "removed goes\nadded comes\n"
        assert (states(server), outputs(server, "comes", 1)) == ({"stays": "ready", "comes": "ready"}, ["comes 1"])
        assert company.command("reload").stdout == "no pipeline's code has changed\n"

        company.list("stays", "missing")
        assert "pipelines.missing cannot be served" in company.command("reload").stderr
        company.list("stays", pipelines={"stays": "./stays", "goes": "./goes", "renamed": "./comes"})
        with (company.top / "stays" / "helper.py").open("a") as file:
            file.write("# changed\n")
        lines = company.command("reload").stdout.splitlines()
        assert lines == ["removed comes", "stays: reloaded predictor_1", "added goes", "added renamed"]
        assert server.http.get(f"/pipelines/goes/jobs/{stored}?wait=30").json()["outputs"] == ["stored"]
        assert outputs(server, "renamed", 2) == ["comes 2"]
    assert http_process(server) == http


def test_a_command_for_all_undoes_no_rollback_and_one_pipelines_folder_stops_no_server(company, tmp_path):
    helped(company, "a")
    company.list("a")
    server = company.serve()
    command = [*COMMAND, "worker", company.top, "--pipeline", "a", "--stage", "predictor_1"]
    with contextlib.ExitStack() as stack:
        stack.callback((worker := Running(company.top, tmp_path / "worker.log", command)).kill)
        worker.wait_for_log("serving predictor_1")
        (company.top / "a" / "helper.py").write_text("NAME = 'bad'")
        assert company.command("reload").stdout == "a: reloaded predictor_1\nreloaded predictor_1\n"
        assert company.command("rollback", "--pipeline", "a").returncode == 0
        assert "reloaded" not in (again := company.command("reload")).stdout and again.returncode == 0
        assert outputs(server, "a", 1) == ["a 1"]
    assert company.command("reload", "--pipeline", "a").returncode == 0
    refused = run_command("stop", company.top / "a")
    assert (refused.returncode, "name the folder that lists it" in refused.stderr) == (1, True)
    assert outputs(server, "a", 1) == ["bad 1"]


@pytest.mark.slow
@pytest.mark.both_indexes
def test_adding_and_removing_leaves_no_descriptor_or_thread_behind(company):
    for name in ("stays", "visits"):
        helped(company, name)
    company.list("stays")
    server, held = company.serve(), []
    for _ in range(3):
        for names in (["stays", "visits"], ["stays"]):
            company.list(*names)
            assert company.command("reload").returncode == 0
            assert outputs(server, names[-1], 1)
        for process in server.tree()[0], http_process(server):
            until(lambda process=process: not [file for file in process.open_files() if "visits" in file.path])
        held.append(server.tree()[0].num_threads())
    assert held[-1] <= held[0] + 1


@pytest.mark.slow
@pytest.mark.both_indexes
def test_every_job_ends_after_the_whole_server_is_killed(company):
    folders = [company.write(name, FIRST) for name in "ab"]
    company.list("a", "b")
    server = company.serve()
    server.http.headers["Connection"] = "close"  # A connection can outlast the process that is killed by a moment.
    places = [
        server.http.post(f"/pipelines/{name}/jobs", json={"inputs": [{"hold": name}]}).headers["location"]
        for name in "ab"
    ]
    (http := http_process(server)).send_signal(signal.SIGKILL)
    until(lambda: is_gone(http))
    until(lambda: all((folder / f"{folder.name}-held.notes").exists() for folder in folders))
    assert states(server) == {"a": "ready", "b": "ready"}
    server.kill()
    for folder in folders:
        (folder / f"{folder.name}.open").touch()
    server = company.serve()
    assert [server.http.get(place, params={"wait": 30}).json()["status"] for place in places] == ["succeeded"] * 2


@pytest.mark.sqlite_only
@pytest.mark.parametrize("state", [None, "./kept", "absolute"])
@pytest.mark.slow
def test_a_folder_that_was_served_alone_keeps_its_jobs_and_no_two_share_a_state(company, serve, tmp_path, state):
    env = {"PIPELINE_STATE": str(tmp_path / "kept") if state == "absolute" else state or ""}
    helped(company, "old")
    helped(company, "new")
    alone = serve(folder=company.top / "old", flags=["--no-workers"], env=env, ready=False)
    id = alone.submit([1])
    assert alone.stop() == 0
    company.list("old", "new")
    if state == "absolute":
        refused = subprocess.run(
            [*COMMAND, "serve", company.top], env=environment(**env), capture_output=True, text=True, timeout=PATIENCE
        )
        assert f"write `state: {tmp_path / 'kept'}` in that pipeline's own config.yaml" in refused.stderr
        helped(company, "old", config={"state": str(tmp_path / "kept")})
    server = company.serve(env=env)
    assert server.http.get(f"/pipelines/old/jobs/{id}?wait=30").json()["outputs"] == ["old 1"]
    assert server.http.get("/pipelines/new/jobs").json()["jobs"] == []


@pytest.mark.both_indexes
def test_no_pipeline_inherits_the_secrets_of_the_server_or_of_another(company):
    company.write("a", ENVIRONMENT, config={"stages": {"default": {"env": {"TOKEN": "${A_TOKEN}"}}}})
    company.write("b", ENVIRONMENT)
    company.list("a", "b", api_keys=["${PLAIN}"], teams={"Red": {"keys": ["${RED}"]}})
    env = {
        "A_TOKEN": "a",
        "PLAIN": "plain",
        "RED": "red",
        "ORDINARY": "yes",
        "PIPELINE_STAGES_PREDICTOR_7_HEALTH_TOKEN": "t",
    }
    server, key = company.serve(env=env), {"headers": {"Authorization": "Bearer red"}}
    assert outputs(server, "a", *env, **key) == ["a", None, None, "yes", None]
    assert outputs(server, "b", *env, **key) == [None, None, None, "yes", None]


def test_a_pipeline_may_have_a_python_of_its_own(company):
    where = "import sys\n\ndef predictor(inputs):\n    return [sys.prefix for _ in inputs]\n"
    own = company.write("own", where, config={"stages": {"default": {"python": "env"}}})
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", own / "env"], check=True)
    next(own.glob("env/lib/*/site-packages")).joinpath("ours.pth").write_text(
        "\n".join(path for path in sys.path if path.endswith("site-packages"))
    )
    company.write("usual", where)
    company.list("own", "usual")
    server = company.serve()
    assert [outputs(server, name, 1) for name in ("own", "usual")] == [[str(own / "env")], [sys.prefix]]


@pytest.mark.slow
def test_workers_that_run_apart_serve_the_pipeline_that_they_name(company, tmp_path):
    for name in ("a", "b", "c"):
        helped(company, name, config={"stages": {"default": {"workers": 0}}})
    company.list("a", "b", "c", worker_keys=["worker-key"])
    server = company.serve(ready=False)
    server.wait_for_log("ready at")
    address, env = server.url.replace("http", "ws"), {"PIPELINE_WORKER_KEY": "worker-key"}
    ways = {
        "a": [company.top / "a", "--connect", f"{address}/pipelines/a"],
        "b": [company.top, "--pipeline", "b", "--connect", f"unix:{company.top}/.pipeline/server/workers.sock"],
        "c": [company.top, "--pipeline", "c"],
        "none": [company.top / "a", "--connect", address],
    }
    with contextlib.ExitStack() as stack:
        workers = {}
        for name, words in ways.items():
            command = [*COMMAND, "worker", "--stage", "predictor_1", *words]
            workers[name] = Running(company.top, tmp_path / f"{name}.log", command, env)
            stack.callback(workers[name].kill)
        assert [outputs(server, name, 1) for name in "abc"] == [["a 1"], ["b 1"], ["c 1"]]
        assert workers["none"].process.wait(PATIENCE) == 2
        assert "its pipelines are a, b, c; end the address with /pipelines/NAME" in workers["none"].log
        company.list("b", worker_keys=["worker-key"])
        assert company.command("reload").stdout.startswith("removed a\nremoved c\n")
        assert workers["a"].process.wait(PATIENCE) == 2
        assert outputs(server, "b", 2) == ["b 2"]


def test_check_tries_every_pipeline_and_other_commands_take_one(company, tmp_path):
    helped(company, "good", example=["x"])
    company.write("bad", BROKEN)
    company.list("bad", "good")
    checked = run_command("check", company.top)
    assert (checked.returncode, "bad: predictor_1.py failed to load" in checked.stderr) == (1, True)
    assert "good x" in checked.stdout
    assert run_command("check", "--pipeline", "good", company.top).returncode == 0
    assert "lists the pipelines bad, good; name one with --pipeline" in company.command("tune").stderr
    (rows := tmp_path / "rows.jsonl").write_text('"y"\n')
    assert (
        company.command("run", "--pipeline", "good", "-i", str(rows), "-o", str(tmp_path / "out.jsonl")).returncode == 0
    )
    assert json.loads((tmp_path / "out.jsonl").read_text())["output"] == "good y"
    (company.top / "good" / "requirements.txt").write_text("numpy\n")
    assert company.command("dockerfile").returncode == 0
    assert "-r /app/good/requirements.txt" in (company.top / "Dockerfile").read_text()


@pytest.mark.slow
def test_thirty_pipelines_on_one_database_take_a_connection_for_each_worker_and_few_more(company):
    names, url = [f"p{number}" for number in range(30)], postgres.shared().url_for(company.top)
    for name in names:
        helped(company, name)
    company.list(*names)
    server = company.serve(env={"PIPELINE_INDEX": url + "&application_name=company"}, ready=False).wait_until_ready(300)
    with ThreadPoolExecutor(30) as pool:
        assert list(pool.map(lambda name: outputs(server, name, 1), names * 5)) == [[f"{name} 1"] for name in names * 5]
    assert [server.metric("pipeline_jobs_total", pipeline=name) for name in names[::7]] == [5] * 5
    with psycopg.connect(url) as connection:
        [(count,)] = connection.execute("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'company'")
    assert 30 < count <= 30 + 2 * 13
