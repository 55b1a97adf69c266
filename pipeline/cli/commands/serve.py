"""`pipeline serve` serves a folder over HTTP."""

from pathlib import Path

import click

from pipeline.cli.arguments import folder_argument
from pipeline.core.settings.listing import find_top
from pipeline.processes.server_supervisor import run_server


@click.command(epilog="Example: pipeline serve my-model --port 9000")
@folder_argument
@click.option("--host", help="The address to listen on. The default is 127.0.0.1.")
@click.option("--port", metavar="INTEGER", help="The default is 8080, and 0 takes any free port.")
@click.option("--cancel-unfinished", is_flag=True, help="Cancel the jobs that the last server left unfinished.")
@click.option("--no-workers", is_flag=True, help="Leave every stage to `pipeline worker`.")
@click.option("--watch", is_flag=True, help="Reload the predictors whenever their code changes.")
@click.option("--log-format", metavar="[text|json]", help="The default is text.")
def serve(path: Path, cancel_unfinished: bool, no_workers: bool, watch: bool, **flags: str | None) -> None:
    """Serve the predictors in FOLDER, or the `pipelines` that it lists, over HTTP, until Ctrl-C or SIGTERM."""
    run_server(find_top(path), flags, cancel_unfinished=cancel_unfinished, no_workers=no_workers, watch=watch)
