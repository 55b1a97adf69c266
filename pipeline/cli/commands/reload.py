"""`pipeline reload` brings changed code into running workers."""

from pathlib import Path

import click

from pipeline.cli.arguments import folder_argument, pipeline_option, stage_named
from pipeline.cli.supervisor_requests import ask_all, together_option
from pipeline.core.settings.listing import find_pipeline, find_pipelines, find_top
from pipeline.supervisor.reload.control_socket import Request


@click.command(epilog="Example: pipeline reload my-model --stage predictor_2")
@folder_argument
@pipeline_option
@click.option("--stage", "stages", metavar="NAME", multiple=True, help="Only this stage. It may be given again.")
@together_option
def reload(path: Path, pipeline: str | None, stages: tuple[str, ...], together: bool) -> None:
    """Bring changed code into the workers that run from FOLDER, dropping no request.

    New workers load beside the old ones. If any fails, the old ones go on, and the exit status is 1.

    It also reads the teams again. In a folder that lists `pipelines` it adds and removes them, and reloads those whose
    code has changed, or with --pipeline that one in any case.
    """
    top = find_top(path)
    folders = [find_pipeline(path, pipeline)] if pipeline is not None or stages else find_pipelines(top)
    names = tuple(stage_named(name, folders[0]) for name in stages)
    ask_all(top, folders, Request(names, pipeline, "reload", together, if_changed=not top.stages and pipeline is None))
