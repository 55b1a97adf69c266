"""Defines the arguments and checks that several commands share."""

from collections.abc import Callable
from pathlib import Path

import click

from pipeline.core.settings.value_parsers import BadValueError
from pipeline.core.stage_discovery import Folder

PATH = click.Path(path_type=Path)

folder_argument = click.argument("path", metavar="[FOLDER]", default=".", type=PATH)
pipeline_option = click.option("--pipeline", metavar="NAME", help="Which of the `pipelines` that FOLDER lists.")


def parsed_by(parse: Callable[[str], object]) -> Callable[[click.Context, click.Parameter, str | None], object]:
    """Makes the callback of an option that is spelt as a setting is."""

    def callback(context: click.Context, parameter: click.Parameter, text: str | None) -> object:
        try:
            return None if text is None else parse(text)
        except BadValueError as error:
            raise click.BadParameter(f"expected {error}.") from None

    return callback


def stage_named(given: str, folder: Folder) -> str:
    if (name := given.removesuffix(".py")) not in folder.stages:
        raise click.BadParameter(f"{given!r} is none of {', '.join(folder.stages)}.", param_hint="--stage")
    return name
