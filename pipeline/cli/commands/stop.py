"""`pipeline stop` ends a running server."""

from pathlib import Path

import click

from pipeline.cli.arguments import folder_argument
from pipeline.cli.supervisor_requests import running_state
from pipeline.client.errors import Unreachable
from pipeline.core.errors import PipelineError
from pipeline.core.settings.listing import find_top
from pipeline.supervisor.reload.control_socket import RELOAD_SOCKET, Request, ask_supervisor


@click.command(epilog="Example: pipeline stop my-model --finish")
@folder_argument
@click.option("--finish", is_flag=True, help="Refuse new jobs, and first let those that were accepted end.")
def stop(path: Path, finish: bool) -> None:
    """Stop the server that runs from FOLDER, as SIGTERM does, and return when it has exited."""
    state = running_state(find_top(path))
    if (reply := ask_supervisor(state / RELOAD_SOCKET, Request(action="finish" if finish else "stop"))) is None:
        raise Unreachable(f"no server runs with its state in {state}.")
    if not reply.is_done:
        raise PipelineError(reply.text)
    click.echo(reply.text)
