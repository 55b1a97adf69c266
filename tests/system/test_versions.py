"""Which code made each result, going back, and keeping two versions apart."""

import pytest

from tests import postgres
from tests.served import COMMAND, ECHO, Running, run_command, until, write_folder
from tests.workers import KEY, wait_for_workers

ONE_AT_A_TIME = {"stages": {"default": {"batch_size": 1}}}


def stage(mark, name="second"):
    """It adds its mark to each input, and holds one that begins with the stage's name."""
    return f"""
import probe

def predictor(inputs):
    for text in inputs:
        if text.startswith({name!r}):
            probe.hold({name!r})
    return [text + " {mark}" for text in inputs]
"""


def write(folder, mark, **config):
    return write_folder(folder, stage(mark, "first"), stage(mark), config=ONE_AT_A_TIME | config)


def check(folder):
    done = run_command("check", folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def shown_versions(server):
    return [own["version"] for own in server.stages()]


def versions(server):
    """Workers that a reload has ended are listed for a moment longer, and their stage has no version meanwhile."""
    return until(lambda: all(shown := shown_versions(server)) and shown, "each stage to have one version")


def answer(server):
    return server.predict(["x"])["outputs"][0]


def test_a_version_follows_the_label_and_the_code_that_the_stage_can_load(serve, tmp_path, cli):
    server = serve(folder=(folder := write(tmp_path / "m", "a", version="1.10")))
    first = versions(server)
    assert all(own.startswith("1.10-") and own in server.log for own in first)
    assert [own["versions"] for own in server.predict(["x"])["stages"]] == [[own] for own in first]
    assert server.metric("pipeline_workers_loaded", stage="predictor_2", version=first[1]) == 1
    assert first[1] in cli("status", folder).output

    (folder / "predictor_2.py").write_text("from lib.marks import MARK\n" + stage("b"))
    (folder / "predictor_1.py").write_bytes(stage("a", "first").replace("\n", "\r\n").encode())
    seen = []
    for mark in ("1", "2"):
        (folder / "lib").mkdir(exist_ok=True)
        (folder / "lib/marks.py").write_text(f"MARK = {mark}")
        cli("reload", folder)
        seen.append(versions(server)[1])
    assert len({first[1], *seen}) == 3

    (folder / "predictor_2.py").write_text(stage("c"))
    (folder / "example.py").write_text("example = ['x']")
    write_folder(folder, config=ONE_AT_A_TIME | {"version": "2"})
    assert "restart" not in cli("reload", folder).output
    assert versions(server)[0] == first[0].replace("1.10", "2")


@pytest.mark.both_indexes
def test_a_job_that_a_reload_crosses_says_which_input_had_which(serve, tmp_path, cli):
    server = serve(folder=(folder := write(tmp_path / "m", "a")))
    old, id = versions(server), server.submit(["x", "first", *["x"] * 300])
    server.wait_until_held("first")
    until(lambda: server.job(id)["progress"]["done"] == 1)
    write(folder, "b")
    cli("reload", folder, "--stage", "predictor_2")
    server.release("first")
    job, new = server.result(id), versions(server)
    assert job["stages"][1]["versions"] == sorted([old[1], new[1]]) and new[0] == old[0]
    marks = {"+".join(old): "a a", "+".join(new): "a b"}
    assert [marks[own] for own in job["versions"]] == [own[-3:] for own in job["outputs"]]
    assert "versions" not in server.predict(["x", "y"])


WHERE = """
import os, helper

def predictor(inputs):
    import late
    return [[helper.MARK, late.MARK, __file__, helper.__file__, os.getcwd(), 1 / text] for text in inputs]
"""


def test_a_replaced_worker_loads_the_code_that_was_serving(serve, tmp_path, cli):
    folder = write_folder(tmp_path / "m", WHERE, example=[1])
    for name in ("helper", "late"):
        (folder / f"{name}.py").write_text("MARK = 'good'")
    server = serve(folder=folder)
    before, version = server.predict([1])["outputs"], versions(server)
    assert before == [["good", "good", str(folder / "predictor_1.py"), str(folder / "helper.py"), str(folder), 1]]
    for name in ("predictor_1", "late", "example"):
        (folder / f"{name}.py").write_text("raise SystemError('broken')")
    (folder / "helper.py").unlink()
    assert "the old code still serves" in cli("reload", folder, status=1).output

    server.worker(0).kill()
    assert (server.predict([1])["outputs"], versions(server)) == (before, version)
    server.predict([0])
    server.wait_for_log(r"os.getcwd\(\), 1 / text")


@pytest.mark.slow
@pytest.mark.parametrize("listed", [False, True], ids=["alone", "listed"])
def test_a_moved_link_is_followed_and_a_rollback_returns_to_the_earlier_weights(serve, tmp_path, listed, cli):
    source = "weights = open('weights').read()\ndef predictor(inputs):\n    return [weights] * len(inputs)"
    for name in ("v1", "v2"):
        (write_folder(tmp_path / "releases" / name, source) / "weights").write_text(name)
    (top := tmp_path / "top").mkdir()
    (top / "config.yaml").write_text("pipelines: {m: ../current}")
    (link := tmp_path / "current").symlink_to("releases/v1")
    folder, prefix, flags = (top, "/pipelines/m", ["--pipeline", "m"]) if listed else (link, "", [])
    server = serve(folder=folder)

    def weights():
        return server.http.post(f"{prefix}/predict", json={"inputs": [1]}).json()["outputs"]

    link.unlink()
    link.symlink_to("releases/v2")
    assert "releases/v1/.pipeline, so keep that folder" in cli("reload", folder).output
    assert weights() == ["v2"]
    cli("status", folder)
    (tmp_path / "releases/v1/weights").rename(tmp_path / "away")
    assert "FileNotFoundError" in cli("rollback", folder, *flags, status=1).output
    (tmp_path / "away").rename(tmp_path / "releases/v1/weights")
    cli("rollback", folder, *flags)
    assert weights() == ["v1"]


@pytest.mark.slow
def test_rollbacks_go_back_step_by_step_and_outlast_a_restart(serve, tmp_path, cli):
    folder = write(tmp_path / "model", "a")
    (folder / "predictor_1.py").write_text("open('needed')\n" + stage("a", "first"))
    (folder / "needed").touch()
    server = serve()
    assert "no earlier code" in cli("rollback", folder, status=1).output
    write(folder, "b")
    cli("reload", folder)
    cli("reload", folder)
    server.stop()
    write(folder, "c")
    server = serve()

    assert "rolled back predictor_1, predictor_2" in cli("rollback", folder).output
    assert answer(server) == "x b b"
    (folder / "needed").unlink()
    assert "the rollback failed, and nothing has changed" in cli("rollback", folder, status=1).output
    server.kill()
    server = serve()
    assert answer(server) == "x b b" and "notice: serving the code of the last rollback" in server.log
    (folder / "needed").touch()
    (folder / "predictor_3.py").write_text("this is no Python")
    cli("rollback", folder)
    assert answer(server) == "x a a"
    (folder / "predictor_3.py").unlink()
    cli("reload", folder)
    assert answer(server) == "x c c"


def in_background(tmp_path, *words):
    return Running(tmp_path, tmp_path / f"{words[0]}.log", [*COMMAND, *words])


@pytest.mark.both_indexes
def test_together_no_input_passes_two_versions_and_none_is_dropped(serve, tmp_path, cli):
    server = serve(folder=(folder := write(tmp_path / "m", "a")))
    ids = [server.submit(["second", *["x"] * 50])]
    server.wait_until_held("second")
    until(lambda: not server.stages()[0]["depth"])
    write(folder, "b")
    reload = in_background(tmp_path, "reload", folder, "--together")

    def is_held():
        ids.append(server.submit(["x"]))
        return server.stages()[0]["oldest_seconds"] > 2

    until(is_held, "the first stage to be held")
    assert server.http.get("/health/ready").status_code == 200 and reload.process.poll() is None
    server.release("second")
    assert reload.process.wait(60) == 0, reload.log
    marks = [output[-3:] for id in ids for output in server.result(id)["outputs"]]
    assert marks == sorted(marks) and set(marks) == {"a a", "b b"}
    cli("rollback", folder, "--together")
    assert answer(server) == "x a a"


@pytest.mark.both_indexes
@pytest.mark.slow
def test_together_gives_a_remote_worker_no_work_until_it_is_reloaded_too(serve, standalone, tmp_path, cli):
    config = {"worker_keys": [KEY], "stages": {"predictor_2": {"workers": 0}}, "version": "r"}
    server = serve(folder=(folder := write(tmp_path / "m", "a", **config)), ready=False)
    own = until(lambda: shown_versions(server)[1])
    far = standalone.remote(server, "predictor_2").folder
    assert wait_for_workers(server, 1)[0]["version"] == own

    write(folder, "b", **config)
    assert "other workers of predictor_2 get no work" in cli("reload", folder, "--together").output
    id = server.submit(["x"])
    until(lambda: server.stages()[1]["oldest_seconds"] > 1.5, "the input to be left waiting")
    (far / "predictor_2.py").write_text(stage("b"))
    assert "is for the server" in cli("reload", far, "--together", status=1).output
    cli("reload", far)
    assert server.result(id)["outputs"] == ["x b b"]

    cli("rollback", folder)
    cli("rollback", far)
    assert (answer(server), versions(server)[1]) == ("x a a", own)


@pytest.mark.slow
def test_together_holds_for_every_server_on_the_database(serve, tmp_path, cli):
    env = {"PIPELINE_INDEX": postgres.shared().url_for(tmp_path)}
    one, other = (serve(folder=write(tmp_path / name, "a"), env=env) for name in ("one", "other"))
    for server in (one, other):
        write(server.folder, "b")
    assert "other workers of predictor_1, predictor_2" in cli("reload", one.folder, "--together").output
    assert set(other.predict(["x"] * 40)["outputs"]) == {"x b b"} and shown_versions(other) == [None, None]
    cli("reload", other.folder)
    one.stop()
    assert answer(other) == "x b b"


@pytest.mark.slow
def test_together_is_refused_where_several_stages_begin(serve, cli):
    after = {"predictor_2": {"after": ["input"]}, "predictor_3": {"after": ["predictor_1", "predictor_2"]}}
    server = serve(ECHO, ECHO, ECHO, config={"stages": after})
    assert "pipeline stop --finish" in cli("reload", server.folder, "--together", status=1).output


@pytest.mark.slow
def test_check_warns_of_unfinished_jobs_that_other_stages_would_strand(serve, tmp_path):
    server = serve(folder=(folder := write(tmp_path / "model", "a")))
    id = server.submit(["second", "x", "x"])
    server.wait_until_held("second")
    assert "Warning" not in check(folder)
    (folder / "predictor_3.py").write_text(stage("c"))
    assert "would refuse to start. 3 unfinished inputs" in check(folder)
    server.release("second")
    server.result(id)
    assert server.stop() == 0
    assert "Warning" not in check(folder)


@pytest.mark.both_indexes
def test_stop_finish_lets_jobs_end_so_that_the_stages_can_change(serve, tmp_path, cli):
    server = serve(folder=(folder := write(tmp_path / "model", "a")))
    id = server.submit(["second", "x", "x"])
    server.wait_until_held("second")
    (folder / "predictor_3.py").write_text(stage("c"))

    stop = in_background(tmp_path, "stop", folder, "--finish")
    until(lambda: server.http.get("/health/ready").status_code == 503)
    assert server.http.post("/jobs", json={"inputs": ["x"]}).status_code == 503
    assert (server.job(id)["status"], stop.process.poll()) == ("running", None)
    server.release("second")
    assert (stop.process.wait(60), server.process.wait(1)) == (0, 0)

    server = serve()
    assert (server.job(id)["status"], answer(server)) == ("succeeded", "x a a c")
    assert cli("stop", folder).output == "stopped\n" and server.process.wait(1) == 0
    cli("stop", folder, status=3)


@pytest.mark.slow
def test_a_worker_that_starts_later_shares_the_servers_way_back(serve, standalone, tmp_path, cli):
    config = {"stages": {"predictor_2": {"workers": 0}}}
    server = serve(folder=(folder := write(tmp_path / "m", "a", **config)), ready=False)
    server.wait_for_log("ready at")
    write(folder, "b", **config)
    cli("reload", folder, "--together")
    first = standalone.on_index(folder, "predictor_2")
    assert answer(server) == "x b b"
    cli("rollback", folder, "--together")
    standalone.on_index(folder, "predictor_2")
    assert len({worker["version"] for worker in wait_for_workers(server, 1, 2)}) == 1
    first.stop()
    assert answer(server) == "x a a"


def test_code_on_an_added_path_counts_and_a_bad_label_keeps_the_reload_out(serve, tmp_path, cli):
    folder = write_folder(tmp_path / "m", "import sys\nsys.path.insert(0, './src')\nfrom net import predictor")
    (folder / "src").mkdir()
    (folder / "src/net.py").write_text(stage("a"))
    first = versions(server := serve(folder=folder))
    (folder / "src/net.py").write_text(stage("b"))
    cli("reload", folder)
    assert versions(server) != first
    (folder / "config.yaml").write_text("version: 2.1+cu118")
    assert "a label of at most 64" in cli("reload", folder, status=1).output
    cli("rollback", folder)
    assert (answer(server), versions(server)) == ("x a", first)


def test_an_input_that_is_split_or_ends_early_has_the_versions_of_the_stages_that_ran_it(serve):
    first = """
        from pipeline import Done, Many

        def predictor(inputs):
            return [{"many": Many(["a", "b"]), "done": Many([Done("a")]), "none": Many([])}[text] for text in inputs]
    """
    server = serve(first, stage("b"), stage("c"))
    for text, count in (("many", 3), ("done", 1), ("none", 1)):
        assert [own["versions"] for own in server.predict([text])["stages"]] == [
            [own] for own in versions(server)[:count]
        ]
