"""`pipeline dockerfile`. No container engine runs here, so the slow test replays the steps on this machine."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.served import ECHO, Running, environment, until, write_folder

REPOSITORY = Path(__file__).parents[2]
GIT = "git+https://git.example/ml/pipeline.git@v1"


def steps(folder):
    lines = (folder / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    return [tuple(line.split(" ", 1)) for line in lines if line and not line.startswith("#")]


def installing(folder):
    return next(shlex.split(text) for word, text in steps(folder) if word == "RUN" and "pip install" in text)


@pytest.mark.parametrize("package", ["predictor-pipeline", "ftp://h/p.whl", "https://me:TOKEN/x@h/p", "https://h/a b"])
def test_a_package_that_no_build_could_fetch_is_refused(cli, tmp_path, package):
    told = cli("dockerfile", write_folder(tmp_path, ECHO), "--package", package, status=1).stderr
    assert ("--package" in told, "TOKEN" in told, (tmp_path / "Dockerfile").exists()) == (True, False, False)


def test_credentials_reach_neither_the_file_nor_the_terminal(cli, tmp_path):
    told = cli("dockerfile", write_folder(tmp_path, ECHO), "--package", GIT.replace("//", "//me:TOKEN@")).output

    assert installing(tmp_path)[-1] == f"predictor-pipeline[postgres] @ {GIT}"
    assert "TOKEN" not in told + (tmp_path / "Dockerfile").read_text()
    assert "were left out" in told


def test_a_listed_pipelines_jobs_and_secrets_are_looked_after_too(cli, tmp_path):
    write_folder(tmp_path / "a", ECHO, config={"state": "var/kept", "index": "postgresql://me:secret@db/jobs"})
    (tmp_path / "config.yaml").write_text("pipelines: {a: ./a}")

    assert "a/config.yaml has a secret" in cli("dockerfile", tmp_path, "--package", GIT).stderr
    assert "a/var/kept" in (tmp_path / ".dockerignore").read_text().splitlines()


def test_a_key_file_gets_a_note_only_if_it_lies_in_the_folder(cli, tmp_path):
    teams = {"red": {"key_file": "red.keys"}, "blue": {"key_file": "../blue.keys"}}
    write_folder(tmp_path / "model", ECHO, config={"teams": teams})
    (tmp_path / "model" / "red.keys").write_text("red-key")
    (tmp_path / "blue.keys").write_text("blue-key")

    told = cli("dockerfile", tmp_path / "model", "--package", GIT).stderr
    assert "red.keys has a team's keys" in told
    assert "blue.keys" not in told


def test_nothing_is_overwritten_silently(cli, tmp_path):
    write_folder(tmp_path, ECHO, config={"state": "var/kept"})
    (tmp_path / "Dockerfile").write_text("FROM mine\n")
    (tmp_path / ".dockerignore").write_bytes(b"\xef\xbb\xbfdata\r\n**/.git\r\n!.env.public")

    assert "--force" in cli("dockerfile", tmp_path, "--package", GIT, status=1).stderr
    assert (tmp_path / "Dockerfile").read_text() == "FROM mine\n"
    assert b".pipeline" not in (tmp_path / ".dockerignore").read_bytes()

    assert "Added to its .dockerignore" in cli("dockerfile", tmp_path, "--package", GIT, "--force").stdout
    cli("dockerfile", tmp_path, "--package", GIT)
    lines = (tmp_path / ".dockerignore").read_text().splitlines()
    assert lines[-3:] == ["data", "**/.git", "!.env.public"]
    assert {"**/.pipeline", "**/.env", "var/kept"} < set(lines) and len(set(lines)) == len(lines)


@pytest.mark.parametrize(
    ("requirements", "needs_the_folder"),
    [
        (b"numpy>=2  # see docs/why\n--extra-index-url https://wheels.example/cpu\nx @ https://h.example/x.whl", False),
        (b"numpy\r\n-r base.txt\r\n", True),
        (b"\xef\xbb\xbf./vendor/x", True),
        ("wheels/x-1-py3-none-any.whl\r\n".encode("utf-16"), True),
        (b"x @ file:vendor/x", True),
    ],
)
def test_the_code_is_copied_before_the_install_only_if_that_needs_it(cli, tmp_path, requirements, needs_the_folder):
    (write_folder(tmp_path / "predictors", ECHO) / "requirements.txt").write_bytes(requirements)
    cli("dockerfile", tmp_path, "--package", GIT)

    assert (("COPY", ". /app") in steps(tmp_path)) == needs_the_folder
    assert installing(tmp_path)[-2:] == ["-r", "/app/predictors/requirements.txt"]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"api_keys": ["written-in-the-file"]}, "has a secret"),
        ({"index": "postgresql://me:written@db.example/d"}, "has a secret"),
        ({"api_keys": ["${ONLY_IN_THE_CONTAINER}"]}, "not checked"),
        ({"stages": {"default": {"python": "venv/bin/python"}}}, "its own `python`"),
    ],
)
def test_settings_that_do_not_suit_an_image_get_a_note(cli, tmp_path, config, words):
    assert words in cli("dockerfile", write_folder(tmp_path, ECHO, config=config), "--package", GIT).stderr


class Replay:
    """Does a Dockerfile's steps under `root`, with this Python for the base image's and no new user."""

    def __init__(self, root, folder, package):
        self.root, self.env, self.last = root, environment(), {}
        self.env.pop("PYTHONPATH", None)
        self.env["PATH"] = f"{Path(sys.executable).parent}:{os.defpath}"
        contexts = {None: folder, "package": package}
        for word, text in steps(folder):
            self.last[word] = text
            if word == "FROM":
                self.last = {}
                shutil.rmtree(root / "app", ignore_errors=True)
                shutil.rmtree(root / "opt" / "package", ignore_errors=True)
            elif word == "COPY" and "--from=build" not in text:
                flags, paths = re.fullmatch(r"((?:--\S+ )*)(.*)", text).groups()
                source, target = json.loads(paths) if paths.startswith("[") else paths.split()
                source = contexts[next(iter(re.findall(r"--from=(\S+)", flags)), None)] / source
                Path(self.moved(target)).parent.mkdir(parents=True, exist_ok=True)
                (shutil.copytree if source.is_dir() else shutil.copy)(source, self.moved(target))
            elif word == "RUN" and not text.startswith("useradd"):
                subprocess.run(self.moved(text), shell=True, check=True, env=self.env, cwd=self.cwd)
            elif word == "ENV":
                self.env |= dict(pair.split("=") for pair in self.moved(text).replace("$PATH", os.defpath).split())

    @property
    def cwd(self):
        return self.moved(self.last["WORKDIR"])

    def moved(self, text):
        return re.sub(r"(?<![\w/])/(?=app\b|opt/|var/lib/)", f"{self.root}/", text)

    def run(self, *words):
        return subprocess.run(words, env=self.env, cwd=self.cwd, capture_output=True).returncode


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_steps_give_a_server_that_passes_its_health_check(cli, tmp_path):
    code = write_folder(tmp_path / "model" / "predictors", "import needed, probe\nprobe.hold('load')\n" + ECHO)
    (code / "requirements.txt").write_text("./needed-1-py3-none-any.whl\n")
    with zipfile.ZipFile(code / "needed-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("needed.py", "")
        wheel.writestr("needed-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: needed\nVersion: 1\n")
        wheel.writestr("needed-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("needed-1.dist-info/RECORD", "")
    told = cli("dockerfile", code.parent, "--package", REPOSITORY).stdout
    image = Replay(tmp_path / "image", code.parent, Path(re.search(r"--build-context '?package=(.*?)'? -t", told)[1]))
    with socket.create_server(("127.0.0.1", 0)) as free:
        image.env["PIPELINE_PORT"] = str(free.getsockname()[1])
    words = json.loads(image.last["ENTRYPOINT"]) + json.loads(image.last["CMD"].replace("0.0.0.0", "127.0.0.1"))
    check = json.loads(image.last["HEALTHCHECK"].partition(" CMD ")[2])

    inside = ["sh", "-c", 'unset PYTHONPATH; cd "$0" && exec "$@"', image.cwd, *words]
    server = Running(Path(image.cwd, "predictors"), tmp_path / "log", inside, image.env)
    try:
        server.wait_until_held("load")
        server.wait_for_log("starting")
        assert image.run(*check) == 1
        server.release("load")
        until(lambda: image.run(*check) == 0, "health")
        assert image.run("pipeline", "status") == 0
        assert server.stop() == 0
    finally:
        server.kill()
    assert list(Path(image.moved(image.last["VOLUME"])).rglob("index.db"))
    assert int(image.last["USER"].partition(":")[0]) > 0
