"""`pipeline rollback` returns running workers to the code that served before."""

from pathlib import Path

import click

from pipeline.cli.arguments import folder_argument, pipeline_option
from pipeline.cli.supervisor_requests import ask_all, together_option
from pipeline.core.settings.listing import find_pipeline, find_top
from pipeline.supervisor.reload.control_socket import Request


@click.command(epilog="Example: pipeline rollback my-model")
@folder_argument
@pipeline_option
@together_option
def rollback(path: Path, pipeline: str | None, together: bool) -> None:
    """Go back to the code that FOLDER's workers ran before, dropping no request. No file is changed.

    If there is none, or it no longer loads, nothing changes, and the exit status is 1.
    """
    ask_all(find_top(path), [find_pipeline(path, pipeline)], Request((), pipeline, "rollback", together))
