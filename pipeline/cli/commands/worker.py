"""`pipeline worker` runs one stage apart from the server."""

from pathlib import Path

import click

from pipeline.cli.arguments import PATH, folder_argument, pipeline_option, stage_named
from pipeline.core.settings.listing import find_pipeline
from pipeline.processes.stage_supervisor import WorkerOptions, run_on_index, run_remotely


@click.command(epilog="Example: pipeline worker my-model --stage predictor_2 --connect ws://server:8080")
@folder_argument
@pipeline_option
@click.option("--stage", metavar="NAME", required=True, help="As its file is named, such as predictor_2.")
@click.option("--workers", type=click.IntRange(1, 1024), help="Processes. The default is the stage's `workers`, or 1.")
@click.option(
    "--connect",
    metavar="URL",
    help="Connect to a server at ws://, wss:// or unix:PATH, with the key in PIPELINE_WORKER_KEY.",
)
@click.option("--ca-file", type=PATH, help="The certificates to trust for wss://, in place of the system's.")
@click.option(
    "--ahead",
    type=click.IntRange(0, 256),
    default=8,
    show_default=True,
    help="The most batches that each worker holds to hide the network.",
)
@click.option("--no-reconnect", is_flag=True, help="Exit with 3 when there is no connection.")
@click.option("--ready-file", type=PATH, help="A file to keep there while a worker is loaded.")
@click.option("--watch", is_flag=True, help="Reload the predictor whenever its code changes.")
@click.option("--log-format", metavar="[text|json]", help="The default is text.")
def worker(
    path: Path,
    pipeline: str | None,
    stage: str,
    workers: int | None,
    connect: str | None,
    ca_file: Path | None,
    ahead: int,
    no_reconnect: bool,
    ready_file: Path | None,
    watch: bool,
    **flags: str | None,
) -> None:
    """Run one stage of FOLDER, on the index or through a server, until Ctrl-C or SIGTERM.

    A wrong key exits with 1, and an unknown stage or an outdated protocol with 2.
    """
    folder = find_pipeline(path, pipeline)
    options = WorkerOptions(folder, flags, stage_named(stage, folder), workers, ahead, ready_file, watch)
    if connect is not None:
        run_remotely(options, connect, reconnects=not no_reconnect, ca_file=ca_file)
    elif ca_file or no_reconnect:
        raise click.UsageError("--ca-file and --no-reconnect go with --connect.")
    else:
        run_on_index(options)
