"""`pipeline check` loads every stage and runs the example."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

import click
import msgspec

from pipeline.cli.arguments import folder_argument, pipeline_option
from pipeline.cli.terminal import print_indented, print_line
from pipeline.core.config import Config
from pipeline.core.encoded_values import JSON
from pipeline.core.errors import PipelineError
from pipeline.core.graph import Graph
from pipeline.core.settings.listing import find_pipeline, find_top
from pipeline.core.settings.load import load_config
from pipeline.core.stage_discovery import Folder
from pipeline.core.text import encodable
from pipeline.index.unfinished import why_start_is_refused
from pipeline.jobs.refusals import quoted
from pipeline.jobs.replies import JobReply
from pipeline.jobs.submission import Submission
from pipeline.processes.server_settings import ServerSettings
from pipeline.processes.supervisor_setup import run_example

_LONGEST_OUTPUT = 4000


def _checked(text: str, kind: object, expected: str) -> bytes:
    try:
        msgspec.json.decode(data := text.encode(), type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise click.BadParameter(f"expected {expected}, but got {quoted(text)}: {error}.") from None
    return data


def _inputs(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> list[msgspec.Raw]:
    expected = """one input as JSON, such as '"some text"' or '{"id": 7}'"""
    return [msgspec.Raw(_checked(text, object, expected)) for text in given]


def _params(context: click.Context, parameter: click.Parameter, given: str | None) -> bytes:
    return b"" if given is None else JSON + _checked(given, dict, """a JSON object, such as '{"top": 3}'""")


@click.command(epilog="Example: pipeline check my-model")
@folder_argument
@pipeline_option
@click.option("--debug", is_flag=True, help="Run the stages in this process, so that breakpoints work.")
@click.option(
    "--input",
    "inputs",
    metavar="JSON",
    multiple=True,
    callback=_inputs,
    help="With --debug: one input, in place of the example. Repeat it for more.",
)
@click.option("--params", metavar="JSON", callback=_params, help="With --debug: options for the predictors.")
@click.option("--function", metavar="NAME", help="With --debug: run predictor_NAME in each stage that has it.")
def check(
    path: Path, pipeline: str | None, debug: bool, inputs: list[msgspec.Raw], params: bytes, function: str | None
) -> None:
    """Check the settings, load every stage, and run the example through them.

    In a folder that lists `pipelines`, it checks them all unless one is named.
    """
    for flag, value in {"--input": inputs, "--params": params, "--function": function}.items():
        if value and not debug:
            raise click.UsageError(f"{flag} works only with --debug; without that, the check runs example.py.")
    if pipeline is None and not debug and not (top := find_top(path)).stages:
        _check_each(ServerSettings(top, {}, no_workers=False).read().pipelines.values())
        return
    folder = find_pipeline(path, pipeline)
    config = load_config(folder, {}, os.environ)
    if debug:
        _debug(folder, config, Submission(inputs, False, None, None, 0, params, function and encodable(function)))
    else:
        _check(folder, config)


def _check_each(pipelines: Iterable[tuple[Folder, Config]]) -> None:
    failures = []
    for folder, _ in pipelines:
        print_line(f"Checking {folder.name}:")
        try:
            _check(folder, load_config(folder, {}, os.environ))
        except PipelineError as error:
            failures.append(f"{folder.name}: {error}")
        print_line()
    if failures:
        raise PipelineError("\n".join(failures))


def _check(folder: Folder, config: Config) -> None:
    results = [(slot.label, slot.first_ready) for slot in run_example(folder, config, "check").workers]
    graph = Graph(config.stages)
    click.echo()
    for at, (name, ready) in enumerate(results):
        assert ready is not None
        if ready.problem:
            raise PipelineError(f"{name} fails on the example: {ready.problem}")
        name += "" if graph.is_chain else f" (after {', '.join(graph.after(at))})"
        click.echo(f"{name}: ok, returned {ready.preview}" if ready.warmed_up else f"{name}: loaded, but not called")
    if reason := why_start_is_refused(config):
        advice = "Let them end first, with `pipeline stop --finish`."
        click.echo(f"Warning: `pipeline serve` would refuse to start. {reason} {advice}", err=True)
    called = [bool(ready and ready.warmed_up) for _, ready in results]
    if any(called) and not all(called):
        click.echo("The example did not reach every stage. To have the others called, give it inputs that do.")
    elif not all(called):
        click.echo(f"To have the stages called, put `example = [...]` in {Path(folder.code) / 'example.py'}.")


def _debug(folder: Folder, config: Config, given: Submission) -> None:
    from pipeline.debug import interruption, run

    with interruption.allowed():
        job = run.run_job(folder, config, given, print_line)
        print_line()
        if job is None:
            example = Path(folder.code) / "example.py"
            print_line(f"To have the stages called, give --input, or put `example = [...]` in {example}.")
        else:
            _show(job)


def _show(job: JobReply) -> None:
    errors = {error.index: error for error in job.errors}
    tracebacks = {""}
    for index, output in enumerate(job.outputs or ()):
        if (error := errors.get(index)) is None:
            text = json.dumps(json.loads(msgspec.json.encode(output)), ensure_ascii=False)
            print_line(f"Output {index}: {text[:_LONGEST_OUTPUT]}{'...' * (len(text) > _LONGEST_OUTPUT)}")
            continue
        print_line(f"Input {index}: {error.code} at {error.stage}: {error.message}")
        if error.traceback not in tracebacks and "\n" in error.traceback:
            tracebacks.add(error.traceback)
            print_indented(error.traceback)
    if job.errors:
        first = job.errors[0]
        raise PipelineError(f"{first.stage} fails on input {first.index}: {first.message}")
