"""`pipeline reload` brings changed code into running workers."""

from pathlib import Path

import click

from pipeline.cli.arguments import folder_argument, pipeline_option, stage_named
from pipeline.core.errors import PipelineError
from pipeline.core.settings.listing import find_pipeline, find_pipelines, find_top
from pipeline.core.settings.load import state_of
from pipeline.supervisor.reload.control_socket import RELOAD_SOCKET, ask_for_reload
from pipeline.supervisor.reload.reloader import Request
from pipeline.supervisor.reporting.log import harmless_lines
from pipeline.supervisor.supervisor_lock import WORKER_FOLDERS


@click.command(epilog="Example: pipeline reload my-model --stage predictor_2")
@folder_argument
@pipeline_option
@click.option("--stage", "stages", metavar="NAME", multiple=True, help="Only this stage. It may be given again.")
def reload(path: Path, pipeline: str | None, stages: tuple[str, ...]) -> None:
    """Bring changed code into the workers that run from FOLDER, dropping no request.

    New workers load beside the old ones. If any fails, the old ones go on, and the exit status is 1.

    It also reads the teams again. In a folder that lists `pipelines` it adds and removes them, and reloads those whose
    code has changed, or with --pipeline that one in any case.
    """
    top = find_top(path)
    folders = [find_pipeline(path, pipeline)] if pipeline is not None or stages else find_pipelines(top)
    request = Request(tuple(stage_named(name, folders[0]) for name in stages), pipeline)
    state, has_reloaded = state_of(top), False
    sockets = [state / RELOAD_SOCKET]
    for folder in folders:
        sockets += sorted(state_of(folder).glob(f"{WORKER_FOLDERS}/*/{RELOAD_SOCKET}"))
    for socket in sockets:
        if (reply := ask_for_reload(socket, request)) and reply.text:
            if not reply.is_done:
                click.echo("".join(f"{line}\n" for line in harmless_lines(reply.output)), err=True, nl=False)
                raise PipelineError(("; " if not top.stages else " ").join(harmless_lines(reply.text)))
            click.echo(reply.text)
            has_reloaded = True
    if not has_reloaded:
        raise PipelineError(
            f"no such workers are running from {top.root}, with their state in {state}. "
            "For a remote worker, run this on its machine, in its folder."
        )
