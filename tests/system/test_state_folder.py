"""Somebody removes, replaces or locks parts of the state folder while the server runs."""

import contextlib
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from tests import postgres
from tests.served import COMMAND, ECHO, remove, run_command, until

LARGE = "x" * 50_000
MODEL = """
import probe
from pathlib import Path

def predictor(inputs):
    if "hold" in inputs or any(getattr(given, "name", "") == "hold.txt" for given in inputs):
        probe.hold("gate")
    return [given.read_text() if isinstance(given, Path) else given * (50_000 if given == "hold" else 1)
            for given in inputs]
"""


def replace(path):
    """With a copy. Another process makes it, since closing a file drops its opener's locks on it."""
    copy = path.with_name("copy")
    subprocess.run(["cp", "-a", path, copy], capture_output=True)
    until(lambda: remove(path) or not subprocess.run(["mv", "-T", copy, path], capture_output=True).returncode)


def is_ready(server):
    return server.http.get("/health/ready").status_code == 200


def refusal(server):
    """Waits until every view says that it is not ready, and returns the reason that a new job is given."""
    until(lambda: not is_ready(server), "it not to be ready", 10)
    reason = server.http.get("/health/ready").json()["detail"]
    until(lambda: server.http.post("/jobs", json={"inputs": ["a"]}).status_code == 503, "a refusal", 10)
    assert server.http.post("/jobs", json={"inputs": ["a"]}).json()["detail"] == reason
    health = server.http.get("/health")
    assert (health.status_code, health.json()["reason"] + ".") == (503, reason)
    assert server.http.get("/health/live").status_code == 200
    return reason


def notices(server):
    return "\n".join(notice["text"] for notice in server.http.get("/notices").json()["notices"])


def has_new_pipes(process):
    """A handle that has not written since may keep the old ones too: it follows before it next rings."""
    paths = {os.path.realpath(link) for link in os.scandir(f"/proc/{process.pid}/fd")}
    return all(path.removesuffix(" (deleted)") in paths for path in paths if "/pipes/" in path)


def serves_everything(server):
    assert server.predict(["a", LARGE])["outputs"] == ["a", LARGE]
    assert server.http.post("/predict", files={"inputs": ("a.txt", b"text")}).json()["outputs"] == ["text"]


@contextlib.contextmanager
def load(server):
    """Submits small jobs throughout the block. Gives the input of each one that was accepted, by its id."""
    accepted, is_over = {}, Event()

    def submit():
        while not is_over.wait(0.005):
            reply = server.http.post("/jobs", json={"inputs": [text := str(len(accepted))]})
            assert reply.status_code in (202, 503), reply.text
            if reply.status_code == 202:
                accepted[reply.json()["id"]] = text

    with ThreadPoolExecutor(1) as pool:
        submitting = pool.submit(submit)
        try:
            until(lambda: len(accepted) > 3 or submitting.done())
            yield accepted
        finally:
            is_over.set()
        submitting.result()


def all_succeed(server, accepted):
    assert {id: server.result(id)["outputs"] for id in accepted} == {id: [text] for id, text in accepted.items()}


@pytest.mark.both_indexes
@pytest.mark.slow
@pytest.mark.parametrize("harm", [remove, replace])
def test_all_but_the_index_is_made_again_and_still_works(serve, standalone, harm, cli):
    server = serve(MODEL, ECHO, config={"stages": {"predictor_2": {"workers": 0}}}, ready=False)
    beside = standalone.on_index(server.folder, "predictor_2")
    serves_everything(server.wait_until_ready())
    state = server.folder / ".pipeline"
    kept = {path for path in state.iterdir() if path.name.startswith("index.db")}
    before = {path.name for path in state.iterdir()}

    with load(server) as accepted:
        # In order, so that .gitignore goes before server.lock, with which it is made again.
        for path in sorted({*state.iterdir()} - kept) if kept else [state]:
            harm(path)
        for name in ("spool", "server.lock", "control.sock", *(("pipes", "write.lock") if kept else ())):
            until(lambda: f"{name} was removed or replaced" in notices(server), f"a notice of {name}")  # noqa: B023
        beside.wait_for_log("server.lock was removed or replaced")

    all_succeed(server, accepted)
    serves_everything(server)
    cli("status", server.folder)
    assert "in use by another server" in run_command("serve", server.folder, "--port", "0").stderr
    assert before - {path.name for path in state.iterdir()} <= {
        "profiles.db",
        "profiles.lock",
        "code.json",
        "code-predictor_2.json",
    }
    assert state.stat().st_mode & 0o777 == 0o700
    with socket.socket(socket.AF_UNIX) as peer, contextlib.chdir(state / "seats" / "predictor_2.1"):
        peer.connect("reload.sock")
    with load(server):  # A process looks for new pipes when it commits, and at most twice a second.
        until(lambda: all(map(has_new_pipes, [*server.tree(), *beside.tree()])), "all to use the new pipes", 10)
    assert server.metric("pipeline_worker_restarts_total") == 0
    assert "Traceback" not in server.log + beside.log
    server.kill()
    serves_everything(serve())


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("harm", "name", "stop"),
    [
        (remove, "index.db", signal.SIGTERM),
        pytest.param(remove, "index.db-wal", signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param(remove, "index.db-shm", signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param(replace, "index.db", signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param(remove, "", signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param(replace, "", signal.SIGTERM, marks=pytest.mark.slow),
    ],
)
def test_a_lost_index_takes_no_more_jobs_and_those_it_took_survive_a_restart(serve, harm, name, stop):
    server = serve(ECHO)
    with load(server) as accepted:
        harm(server.folder / ".pipeline" / name if name else server.folder / ".pipeline")
        assert f"{name or 'index.db'} was removed or replaced" in refusal(server)
    until(lambda: "restart the server" in (told := notices(server)) and "jobs are saved" in told, "the notices")
    all_succeed(server, accepted)
    if stop == signal.SIGKILL:
        saved = server.folder / ".pipeline" / "index.rescued"
        for _ in range(2):  # The second copy from now was begun after the last job had ended.
            seen = saved.stat().st_mtime_ns
            until(lambda: saved.stat().st_mtime_ns != seen, "a new copy")  # noqa: B023
    server.stop(stop)

    again = serve()
    all_succeed(again, accepted)
    assert again.predict([LARGE])["outputs"] == [LARGE]


@pytest.mark.slow
@pytest.mark.sqlite_only
def test_an_index_that_is_moved_back_serves_again_and_leaves_no_stale_copy(serve, tmp_path, cli):
    server = serve(ECHO)
    state = server.folder / ".pipeline"
    (state / "index.db").rename(tmp_path / "away")
    refusal(server)
    server.wait_for_log("jobs are saved")
    assert "index.db was removed" in cli("status", server.folder, status=5).stdout
    assert "restart the server" in run_command("worker", server.folder, "--stage", "predictor_1").stderr

    (tmp_path / "away").rename(state / "index.db")

    server.wait_for_log("jobs can be stored again")
    assert is_ready(server)
    assert server.predict(["a"])["outputs"] == ["a"]
    until(lambda: not (state / "index.rescued").exists(), "the copy to go")


@pytest.mark.slow
@pytest.mark.sqlite_only
def test_a_worker_beside_a_lost_index_exits_once_the_server_has_left_it(serve, standalone):
    server = serve(ECHO, flags=["--no-workers"], ready=False)
    beside = standalone.on_index(server.folder, "predictor_1")
    server.wait_until_ready()
    remove(server.folder / ".pipeline" / "index.db")
    beside.wait_for_log("notice: index.db was removed")
    server.stop()
    serve(flags=["--no-workers"], ready=False)
    assert beside.process.wait(30) == 1
    assert "start this worker again" in beside.log


@pytest.mark.sqlite_only
@pytest.mark.parametrize("name", ["index.db", pytest.param("index.db-wal", marks=pytest.mark.slow)])
def test_an_index_that_is_emptied_stops_the_server_as_damaged(serve, name):
    server = serve(ECHO)
    server.predict(["a"])
    os.truncate(server.folder / ".pipeline" / name, 0)
    assert server.process.wait(30) == 1
    assert "index.db is damaged" in server.log


@pytest.mark.both_indexes
def test_a_file_in_a_folders_place_is_named_until_it_is_gone(serve):
    server = serve(MODEL)
    for name in ("spool", "owners", "scratch", "cache" if postgres.IS_SERVED else "pipes"):
        path = server.folder / ".pipeline" / name
        until(lambda: remove(path) or path.touch() or path.is_file())  # noqa: B023
        assert f"{name} (Not a directory); remove the file" in refusal(server)
        path.unlink()
        assert is_ready(server)
    serves_everything(server)
    assert "Traceback" not in server.log


@pytest.mark.slow
@pytest.mark.both_indexes
def test_an_input_whose_copy_is_removed_during_its_call_runs_again(serve):
    server = serve(MODEL)
    id = server.http.post("/jobs", files={"inputs": ("hold.txt", b"text")}).json()["id"]
    server.wait_until_held("gate")
    remove(server.folder / ".pipeline" / "scratch")
    server.release("gate")
    assert server.result(id)["outputs"] == ["text"]


@pytest.mark.sqlite_only
def test_a_value_that_went_with_the_spool_is_reported_as_the_servers_loss(serve):
    server = serve(MODEL, config={"stages": {"predictor_1": {"batch_size": 1}}})
    ended, running = server.submit([LARGE]), server.submit(["hold"])
    server.wait_until_held("gate")
    waiting = server.submit([LARGE])
    remove(server.folder / ".pipeline" / "spool")
    server.release("gate")

    assert server.result(running)["outputs"] == ["hold" * 50_000]
    assert "the server has lost its file spool/" in server.result(waiting)["errors"][0]["message"]
    until(lambda: "has lost its file" in notices(server), "a notice")
    assert "removed from the state folder" in server.http.get(f"/jobs/{ended}").text


@pytest.fixture
def bound_by_modes(program):
    """The command, without the capabilities with which root ignores a file's mode."""
    dropped = "-dac_override,-dac_read_search"
    return [program("setpriv"), f"--bounding-set={dropped}", f"--inh-caps={dropped}"] * (os.geteuid() == 0) + [*COMMAND]


@pytest.mark.both_indexes
def test_whatever_is_made_read_only_is_named_and_blames_no_input(serve, bound_by_modes):
    server = serve(MODEL, command=bound_by_modes)
    serves_everything(server)
    state = server.folder / ".pipeline"
    held = server.submit(["hold"])
    server.wait_until_held("gate")
    own = ["cache"] if postgres.IS_SERVED else ["index.db", "index.db-wal", "index.db-shm", "write.lock", "pipes/0"]
    for name in (".gitignore", "server.lock", "control.sock", "reload.sock", "profiles.db", "profiles.lock"):
        (state / name).touch()
        (state / name).chmod(0o400)  # No job needs these.

    for path in [*(state / name for name in ("spool", "owners", "scratch", *own)), state]:
        mode = path.stat().st_mode
        path.chmod(0o500 if path.is_dir() else 0o400)
        assert f"{path.name} (Permission denied)" in refusal(server)
        if path.name == "spool":
            server.wait_for_log(r"notice: cannot use \S*spool")
            server.release("gate")
            if not postgres.IS_SERVED:
                server.wait_for_log("notice: holding its work until it can be stored")
        path.chmod(mode)
        assert is_ready(server)

    assert server.result(held)["outputs"] == ["hold" * 50_000]
    serves_everything(server)
    assert server.metric("pipeline_worker_restarts_total") == 0
    assert "Traceback" not in server.log
