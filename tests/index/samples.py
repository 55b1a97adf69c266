"""Writing and opening the samples in `format_*/`, which stand for what users have stored."""

import contextlib
import json
import shutil
import subprocess
import tempfile

from benchmarks.postgres import programs
from tests import postgres
from tests.index.postgres import opening as postgres_opening
from tests.index.rig import Rig
from tests.index.sqlite import opening as sqlite_opening


def write_sample(sample, write, **settings):
    """`write(rig)` fills an index, and returns the ids of what it has stored, by name."""
    ids = {"sqlite": _write_state_folder(sample, write, settings), "postgres": _write_dump(sample, write, settings)}
    (sample / "ids.json").write_text(json.dumps(ids, indent=2) + "\n")


def restore(sample, index, folder):
    """Returns the setting that names the index, and the ids."""
    ids = json.loads((sample / "ids.json").read_text())[index]
    if index == "sqlite":
        shutil.copytree(sample / "state", folder / ".pipeline")
        return index, ids
    server = postgres.shared()
    postgres.query(server.url, f"CREATE DATABASE {sample.name}")
    url = server.url.rpartition("/")[0] + f"/{sample.name}"
    postgres.query(url, (sample / "postgres.sql").read_text())
    return url, ids


def summary(job):
    errors = [(error["index"], error["stage"], error["code"]) for error in job["errors"]]
    return job["status"], job["outputs"], errors


def _write_state_folder(sample, write, settings):
    state = sample / "state"
    shutil.rmtree(state, ignore_errors=True)
    with contextlib.closing(Rig(sqlite_opening.connect, state, **settings)) as rig:
        ids = write(rig)
    for path in list(state.iterdir()):
        if path.name not in ("index.db", "owners", "spool"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    return ids


def _write_dump(sample, write, settings):
    with contextlib.closing(postgres.new()) as server, tempfile.TemporaryDirectory() as state:
        url = server.start().url
        with contextlib.closing(Rig(postgres_opening.connect, state, index=url, **settings)) as rig:
            ids = write(rig)
            # While its handle is open, so that the writer's share is as a killed server leaves it.
            command = [programs() / "pg_dump", "--inserts", "--no-owner", "--no-privileges", url]
            lines = subprocess.check_output(command, text=True).splitlines(keepends=True)
    (sample / "postgres.sql").write_text("".join(line for line in lines if not line.startswith(("--", "\\", "\n"))))
    return ids
