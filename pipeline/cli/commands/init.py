"""`pipeline init` writes a starter pipeline."""

import shlex
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import get_args

import click

from pipeline.cli.arguments import PATH
from pipeline.core.config import ModelTask
from pipeline.core.errors import SetupError

_FILES = ("config.yaml", "predictors/predictor_1.py", "predictors/predictor_2.py", "predictors/example.py")


@click.command(epilog="Example: pipeline init my-model --task embeddings")
@click.argument("path", metavar="FOLDER", type=PATH)
@click.option("--streaming", is_flag=True, help="Write a stand-in for a language model, which streams filler text.")
@click.option("--task", type=click.Choice(get_args(ModelTask)), help="Serve a small real model to OpenAI's clients.")
def init(path: Path, streaming: bool, task: str | None) -> None:
    """Make FOLDER a small working pipeline. Without --task, it downloads nothing."""
    if streaming and task:
        raise click.UsageError("Give --streaming or --task, not both; the starter for chat streams.")
    starters = _starters(task, streaming=streaming)
    present = [path / name for name in starters if (path / name).exists()]
    present += [*path.glob("predictor*.py"), *path.glob("predictors/predictor*.py")]
    if present:
        raise SetupError(f"{present[0]} is there already, and nothing was written; name a new folder.")
    try:
        (path / "predictors").mkdir(parents=True, exist_ok=True)
        for name, starter in starters.items():
            (path / name).write_bytes(starter.read_bytes())
    except OSError as error:
        raise SetupError(f"cannot write to {path}: {error.strerror}.") from None
    click.echo(f"Wrote {', '.join(starters)}.")
    if task:
        click.echo(f"Install its libraries with: pip install -r {shlex.quote(str(path / 'requirements.txt'))}")
    click.echo(f"Serve it with: pipeline serve {shlex.quote(str(path))}")


def _starters(task: str | None, *, streaming: bool) -> dict[str, Traversable]:
    """By the path that each gets in the folder."""
    folder = files("pipeline.cli") / "starter"
    if task is None:
        return {
            name: folder / f"{'streaming_' * (streaming and name.endswith('.py'))}{Path(name).name}.txt"
            for name in _FILES
        }
    found = {starter.name.removesuffix(".txt"): starter for starter in (folder / task).iterdir()}
    return {"predictors/" * name.endswith(".py") + name: found[name] for name in sorted(found)}
