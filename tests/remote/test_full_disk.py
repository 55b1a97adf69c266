"""The disk of a remote worker, or of its server, is no input's fault."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.served import COMMAND, ECHO, remove, until
from tests.workers import KEY, wait_for_workers

FAR = """
import os, tempfile
from pathlib import Path
import probe

def one(x):
    if isinstance(x, Path):
        return len(x.read_bytes())
    if x == "hold":
        probe.hold("gate")
        return x
    made = Path(tempfile.mkdtemp(dir=probe.HERE), "out.bin")
    made.write_bytes(bytes(x))
    return made

def predictor(inputs):
    return list(map(one, inputs))
"""
CONFIG = {"worker_keys": [KEY], "stages": {"predictor_2": {"workers": 0, "attempts": 1}}}


class Disk:
    """A file system of 48 MB, which only the command that starts with `prefix` can see."""

    def __init__(self, path, unshare):
        self.path, script = path, 'mount -t tmpfs -o size=48m small "$0" && exec "$@"'
        self.prefix = [unshare, "--mount", *(["--map-root-user"] if os.geteuid() else []), "sh", "-c", script, path]
        path.mkdir()
        if subprocess.run([*self.prefix, "true"], capture_output=True).returncode:
            pytest.skip("this machine does not allow a private mount")

    def filler(self, owner):
        return Path(f"/proc/{owner.process.pid}/root{self.path}/filler")

    def fill(self, owner):
        assert shutil.disk_usage(self.filler(owner).parent).total < 64_000_000
        with open(self.filler(owner), "wb", buffering=0) as file, pytest.raises(OSError, match="No space"):
            while True:
                file.write(bytes(2**16))


@pytest.fixture
def disk(tmp_path, program):
    return Disk(tmp_path / "disk", program("unshare"))


def start(serve, **options):
    return serve(ECHO, FAR, config=CONFIG, ready=False, **options)


def upload(server, count):
    files = [("inputs", (f"{number}.bin", bytes(100_000))) for number in range(count)]
    return server.http.post("/jobs", files=files).json()["id"]


def notices(server):
    return "\n".join(notice["text"] for notice in server.http.get("/notices").json()["notices"])


@pytest.mark.slow
def test_inputs_wait_for_a_worker_with_a_full_disk_or_go_to_a_sound_one(serve, standalone, disk):
    server = start(serve)
    env = {"PIPELINE_WORKER_KEY": KEY, "PIPELINE_STATE": str(disk.path / "state")}
    folder = standalone.copy(server, "predictor_2")
    full = standalone.on_index(folder, "predictor_2", "--connect", server.url, env=env, launcher=disk.prefix)
    [shown] = wait_for_workers(server, 1)
    disk.fill(full)
    id = upload(server, 1)
    until(lambda: f"worker {shown['id']} on {shown['host']} cannot store its files" in notices(server), "the notice")
    assert not server.job(id)["finished_at"]
    disk.filler(full).unlink()
    assert server.result(id)["outputs"] == [100_000]

    disk.fill(full)
    ids = [upload(server, 9), server.submit([100_000] * 3)]
    until(lambda: notices(server).count("cannot store its files") == 2, "the second notice")
    standalone.remote(server, "predictor_2")
    assert [server.result(id)["status"] for id in ids] == ["succeeded"] * 2
    assert server.metric("pipeline_worker_restarts_total") == 0


def set_modes(folder, mode):
    for path, _, _ in os.walk(folder):
        with contextlib.suppress(FileNotFoundError):  # The worker removes the files of its last call.
            os.chmod(path, mode)


@pytest.mark.slow
def test_inputs_leave_a_worker_whose_state_folder_is_read_only(serve, standalone, program):
    server, dropped = start(serve), "-dac_override,-dac_read_search"  # Root would ignore the modes.
    launcher = [program("setpriv"), f"--bounding-set={dropped}", f"--inh-caps={dropped}"] * (os.geteuid() == 0)
    folder, env = standalone.copy(server, "predictor_2"), {"PIPELINE_WORKER_KEY": KEY}
    standalone.on_index(folder, "predictor_2", "--connect", server.url, env=env, launcher=launcher)
    assert server.result(upload(server, 1))["outputs"] == [100_000]
    set_modes(folder / ".pipeline", 0o500)
    ids = [upload(server, 3), server.submit([100_000])]
    until(lambda: "cannot store its files" in notices(server), "the notice")
    standalone.remote(server, "predictor_2")
    assert [server.result(id)["status"] for id in ids] == ["succeeded"] * 2
    set_modes(folder / ".pipeline", 0o700)


def test_a_worker_whose_state_folder_is_removed_goes_on_and_can_connect_again(serve, standalone, tcp_proxy):
    server = start(serve)
    wire = tcp_proxy(server)
    worker = standalone.remote(server, "predictor_2", url=f"ws://127.0.0.1:{wire.port}")
    assert server.result(upload(server, 1))["outputs"] == [100_000]
    remove(worker.folder / ".pipeline")
    assert server.result(upload(server, 2))["outputs"] == [100_000] * 2
    wire.cut()
    id = server.submit([5])
    assert server.result(id)["status"] == "succeeded"
    assert server.http.get(f"/jobs/{id}/outputs/0").content == bytes(5)


@pytest.mark.sqlite_only
def test_a_file_that_meets_a_full_disk_at_the_server_waits_and_arrives_whole(serve, standalone, disk):
    server = start(serve, env={"PIPELINE_STATE": str(disk.path / "state")}, command=[*disk.prefix, *COMMAND])
    worker = standalone.remote(server, "predictor_2")
    id = server.submit(["hold", 3_000_000])
    worker.wait_until_held("gate")
    disk.fill(server)
    worker.release("gate")
    server.wait_for_log(r"notice: worker \S+ waits until the server can store its work")
    disk.filler(server).unlink()
    assert server.result(id)["status"] == "succeeded"
    assert server.http.get(f"/jobs/{id}/outputs/1").content == bytes(3_000_000)
    assert "has left" not in server.log


def test_a_file_past_the_servers_size_limit_fails_only_its_input(serve, standalone, program):
    server = start(serve, command=[program("prlimit"), "--fsize=4000000", *COMMAND])
    standalone.remote(server, "predictor_2")
    job = server.result(server.submit([5, 5_000_000, 7]))
    assert [output and output["size"] for output in job["outputs"]] == [5, None, 7]
    assert job["errors"][0]["code"] == "bad_output" and "ulimit -f" in job["errors"][0]["message"]
