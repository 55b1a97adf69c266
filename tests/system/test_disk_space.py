"""What the server keeps stays bounded, and a full disk costs no accepted job."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.served import ECHO, until, write_folder

GATED = "import probe\n\ndef predictor(inputs):\n    probe.hold('gate')\n    return {}\n"


@pytest.mark.both_indexes
def test_a_fast_stage_pauses_for_a_slow_one(serve):
    makes_5_mb = "def predictor(inputs):\n    return [bytes([number]) * 5_000_000 for number in inputs]\n"
    server = serve(makes_5_mb, GATED.format("[value[-1] for value in inputs]"))
    id = server.submit(list(range(60)))
    server.wait_until_held("gate")

    def has_paused():
        first, second = server.stages()
        return second["depth"] * 5 > 64 and not first["running"] and first["oldest_seconds"] > 2

    until(has_paused, "the first stage to pause")
    assert sum(server.spool().values()) < 200_000_000
    server.release("gate")
    assert server.result(id)["outputs"] == list(range(60))
    until(lambda: not server.spool(), "the spool to empty")


@pytest.mark.both_indexes
@pytest.mark.slow
def test_ended_jobs_and_their_files_are_swept_after_keep_results(serve):
    fails_some = "def predictor(inputs):\n    return [ValueError() if text[0] == '!' else text for text in inputs]\n"
    server = serve(ECHO, fails_some, config={"keep_results": 2})
    descriptors = [process.num_fds() for process in server.tree()]
    inputs = [[f"{'!' if number % 5 == 0 else ''}{number}" * (1 if number % 3 else 20_000)] for number in range(300)]
    with ThreadPoolExecutor(4) as pool:
        ids = list(pool.map(server.submit, inputs))
    assert server.spool()

    until(lambda: server.http.get("/jobs").json()["jobs"] == [], "every job to be forgotten")

    until(lambda: not server.spool(), "the spool to empty")
    assert server.http.get(f"/jobs/{ids[0]}").status_code == 404
    assert server.metric("pipeline_jobs_total") == 300
    assert all(process.num_fds() <= before + 6 for process, before in zip(server.tree(), descriptors, strict=True))


@pytest.fixture
def small_disk(tmp_path, program):
    """A command prefix that gives the server a disk of 48 MB at tmp_path/disk, which only it can see."""
    (tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=48m small "$0" && exec "$@"'
    prefix = [program("unshare"), "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"]), "sh", "-c", script]
    if subprocess.run([*prefix, tmp_path / "disk", "true"], capture_output=True).returncode:
        pytest.skip("this machine does not allow a private mount")
    return [*prefix, str(tmp_path / "disk"), sys.executable, "-m", "pipeline"]


@pytest.mark.slow
@pytest.mark.sqlite_only
def test_jobs_that_fill_the_disk_get_507_until_the_sweeps_make_room(serve, tmp_path, small_disk):
    config = {"state": str(tmp_path / "disk" / "state"), "keep_results": 2}
    server = serve(GATED.format("[len(text) for text in inputs]"), config=config, command=small_disk)
    accepted = []
    while (reply := server.http.post("/jobs", json={"inputs": ["x" * 900_000]})).status_code == 202:
        accepted.append(reply.json()["id"])

    assert (reply.status_code, reply.headers["content-type"]) == (507, "application/problem+json")
    assert len(accepted) > 20
    server.release("gate")
    until(lambda: server.metric("pipeline_jobs_total", status="succeeded") == len(accepted), "every job to succeed")
    assert server.predict(["x" * 900_000])["outputs"] == [900_000]


@pytest.mark.sqlite_only
def test_a_disk_that_somebody_else_fills_to_the_last_byte_loses_nothing(serve, tmp_path, small_disk):
    folder = write_folder(tmp_path / "model", GATED.format("[text * 50_000 for text in inputs]"), ECHO)
    server = serve(folder=folder, env={"PIPELINE_STATE": str(tmp_path / "disk" / "state")}, command=small_disk)
    ids = {text: server.submit([text]) for text in "abc"}
    server.wait_until_held("gate")
    filler = f"/proc/{server.process.pid}/root{tmp_path}/disk/filler"
    with open(filler, "wb", buffering=0) as file, pytest.raises(OSError, match="No space"):
        while True:
            file.write(bytes(4096))

    server.release("gate")
    server.wait_for_log("holding its work until there is room")
    # A reading of the free space is trusted for a moment, during which only a failed write shows that the disk is full.
    until(lambda: "disk is nearly full" in server.http.get("/health/ready").text, "the free space to be read again")
    assert server.http.post("/jobs", json={"inputs": ["d"]}).status_code == 507
    assert server.http.get("/health/live").status_code == 200
    ready = server.http.get("/health/ready")
    assert ready.status_code == 503 and "disk is nearly full" in ready.json()["detail"]
    server.wait_for_log("notice: the state folder's disk is")
    assert server.job(ids["a"])["status"] == "running"
    os.unlink(filler)

    assert {text: server.result(id)["outputs"] for text, id in ids.items()} == {text: [text * 50_000] for text in ids}
    assert server.predict(["d"])["status"] == "succeeded"
    assert server.http.get("/health/ready").status_code == 200
    assert server.metric("pipeline_worker_restarts_total") == 0


@pytest.mark.both_indexes
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can enter the server's mounts this way")
def test_a_folder_that_is_mounted_read_only_is_named_until_it_is_writable(serve, tmp_path, small_disk, program):
    server = serve(ECHO, env={"PIPELINE_STATE": str(tmp_path / "disk" / "state")}, command=small_disk)
    inside, spool = [program("nsenter"), "--mount", f"--target={server.process.pid}"], tmp_path / "disk/state/spool"
    subprocess.run([*inside, "mount", "--bind", "-o", "ro", spool, spool], check=True)

    server.wait_for_log(r"notice: cannot use state/spool \(Read-only file system\); mount it writable")
    for reply in (server.http.get("/health/ready"), server.http.post("/jobs", json={"inputs": ["x" * 50_000]})):
        assert reply.status_code == 503 and "(Read-only file system)" in reply.json()["detail"]

    subprocess.run([*inside, "umount", "--lazy", spool], check=True)
    assert server.http.get("/health/ready").status_code == 200
    assert server.predict(["x" * 50_000])["outputs"] == ["x" * 50_000]
