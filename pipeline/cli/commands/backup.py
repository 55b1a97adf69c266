"""`pipeline backup`."""

import os
import signal
from pathlib import Path

import click

from pipeline.cli.arguments import pipeline_option
from pipeline.cli.terminal import escape_controls, print_line
from pipeline.core.errors import PipelineError
from pipeline.core.settings.listing import find_pipeline
from pipeline.core.settings.load import load_config
from pipeline.core.stage_discovery import LOCK_FILE
from pipeline.index.sqlite.backup import back_up


@click.command(epilog="Example: pipeline backup my-model /backups/monday")
@click.argument("path", metavar="FOLDER", type=click.Path(path_type=Path))
@click.argument("target", metavar="TARGET", type=click.Path(path_type=Path, readable=False))
@pipeline_option
def backup(path: Path, target: Path, pipeline: str | None) -> None:
    """Copy FOLDER's jobs and their files to the new folder TARGET, while its server runs.

    FOLDER can also be the state folder. To restore, serve with TARGET as `state`.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the unfinished copy is removed.
    contents = back_up(_state_of(path, pipeline), Path(os.path.abspath(target)))
    print_line(f"backed up {contents.jobs} jobs and {contents.files} files ({contents.size / 1e6:.1f} MB) to {target}")
    if contents.lost_files:
        click.echo(
            escape_controls(f"Warning: {path} had lost {contents.lost_files} files, which the backup lacks."), err=True
        )


def _state_of(path: Path, pipeline: str | None) -> Path:
    if pipeline is None and (os.path.exists(path / "index.db") or os.path.exists(path / LOCK_FILE)):
        return path
    config = load_config(find_pipeline(path, pipeline), {}, os.environ, ["state", "index"])
    if config.index != "sqlite":
        raise PipelineError(
            "`index` names a PostgreSQL database, which holds every job and file. "
            "Back it up with `pg_dump --format=custom --file=FILE URL`; see docs/backups.md."
        )
    return Path(config.state)
