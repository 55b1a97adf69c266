"""Writes the sample beside it: `python -m tests.index.format_2.write`.

Once format 2 is released, this must not be run again: the sample stands for what users have stored.
"""

import contextlib
import os
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import apsw
import msgspec
from msgspec.structs import replace

from pipeline.core.code_versions import read_code
from pipeline.core.settings.load import load_config
from pipeline.core.stage_discovery import find_folder
from pipeline.index.sqlite.schema import MIGRATIONS
from pipeline.stage.batching.batcher import Profile
from pipeline.stage.batching.cost_fit import TimedCall
from pipeline.stage.batching.memory_ceiling import MemoryCeiling
from pipeline.supervisor.profile_store import Profiles
from pipeline.supervisor.reload.code_history import CodeHistory
from tests.index.format_2 import models
from tests.index.format_2.jobs import NOW, write_jobs
from tests.index.samples import write_sample
from tests.served import COMMAND, Running, environment, run_command

HERE = Path(__file__).parent


def write_kept_code(config, scratch):
    before, now = (
        replace(read_code(models.write_model(scratch / "code", files)), folder=models.FOLDER)
        for files in (models.BEFORE_THE_RELOAD, models.SERVED)
    )
    CodeHistory(config, before, HERE / "state" / "code.json").go_on(dict.fromkeys(config.stages, now))


def write_profiles(folder):
    calls = [TimedCall(count, 10, 10 * count, 0.1 + 0.001 * count, at) for at, count in enumerate([1, 2, 4, 8] * 3)]
    profile = msgspec.json.encode(Profile(calls, 12.0, MemoryCeiling(6))).decode()
    Profiles(HERE / "state", folder, models.HARDWARE).save("predictor_1", profile)
    (HERE / "state" / "profiles.lock").unlink()


def write_run(scratch):
    """One that has ended in Parquet, and one that was stopped with a row written and a row between the stages."""
    model, run = models.write_model(scratch / "run", models.RUN), HERE / "run"
    shutil.rmtree(run, ignore_errors=True)
    run.mkdir()
    with contextlib.chdir(run):
        Path("rows.txt").write_text("reused\n")
        old = [word.replace("new.jsonl", "old.parquet") for word in models.RUN_WORDS[:-2]]
        run_command("run", model, *old, env=environment(MARK="old")).check_returncode()
        Path("rows.txt").write_text("early\nlate\nreused\n")
        run_command("run", model, *models.RUN_WORDS, "--limit", 1, env=environment(MARK="stored")).check_returncode()
        running = Running(model, scratch / "log", [*COMMAND, "run", model, *models.RUN_WORDS], {"MARK": "stored"})
        running.wait_for_log("putting it off")
        assert running.stop(signal.SIGTERM) == 130, running.log
    [state] = run.glob(".new.jsonl.run/unwritten/states/*")
    with contextlib.closing(apsw.Connection(str(state / "index.db"))) as db:
        db.execute("VACUUM")  # Its free pages hold the name of the host.
    for path in list(state.iterdir()):
        if path.name != "index.db":
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def main():
    assert len(MIGRATIONS) == 2, "this code no longer writes format 2"
    with tempfile.TemporaryDirectory() as scratch:
        scratch = Path(os.path.realpath(scratch))
        folder = find_folder(models.write_model(scratch / "model", models.SERVED))
        config = load_config(folder, {}, {})
        settings = {name: getattr(config, name) for name in ("stages", "teams", "job_log", "webhook_hosts")}
        with mock.patch("time.time", lambda: NOW):
            write_sample(HERE, write_jobs, **settings)
        write_kept_code(config, scratch)
        write_profiles(folder)
        write_run(scratch)


if __name__ == "__main__":
    main()
