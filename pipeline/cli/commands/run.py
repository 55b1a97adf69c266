"""`pipeline run` runs every row of a file through a pipeline."""

import contextlib
import json
import signal
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from pipeline.bulk.destination import Destination
from pipeline.bulk.input_source import FORMATS, InputSource
from pipeline.bulk.output_file import OutputFile
from pipeline.bulk.rows import ReadOptions
from pipeline.bulk.run_options import RunOptions
from pipeline.bulk.runner import run_file
from pipeline.cli.arguments import PATH, parsed_by, pipeline_option
from pipeline.cli.progress_bars import ProgressBars, print_above_bars, summary
from pipeline.cli.server_api import EXIT_UNSUCCESSFUL
from pipeline.client.request_encoding import MapOptions
from pipeline.core.errors import PipelineError
from pipeline.core.settings.address_parsers import KEY_VARIABLE
from pipeline.core.settings.listing import find_pipeline
from pipeline.core.settings.value_parsers import size

EXIT_TOO_MANY_FAILURES = 6
EXIT_INTERRUPTED = 130

_A_WEEK = 7 * 24 * 3600.0
_DELIMITERS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " ", "pipe": "|"}


def _delimiter(context: click.Context, parameter: click.Parameter, given: str | None) -> str | None:
    delimiter = given and _DELIMITERS.get(given.lower(), given)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise click.BadParameter(f"expected one character other than a quote, or `tab`, but got {given!r}.")
    return delimiter


def _params(context: click.Context, parameter: click.Parameter, given: str | None) -> Any:
    try:
        if isinstance(params := json.loads(given or "{}"), dict):
            return params
    except ValueError:
        pass
    raise click.BadParameter(f"""expected a JSON object in quotes, such as '{{"top": 3}}', but got {given}""")


@click.command(epilog="Example: pipeline run my-model --input reviews.csv --column text --output scores.jsonl")
@click.argument("folder", metavar="[FOLDER]", required=False, type=PATH)
@pipeline_option
@click.option("--input", "-i", "source", required=True, type=PATH, help="A file of rows, or a folder of files.")
@click.option(
    "--output",
    "-o",
    "target",
    required=True,
    type=PATH,
    help="A .jsonl, .jsonl.gz or .parquet file to write or go on with.",
)
@click.option("--column", "columns", metavar="NAME", multiple=True, help="Send this column, not the whole row.")
@click.option("--keep", metavar="NAME", multiple=True, help="Copy this column to the output, such as an id.")
@click.option("--url", metavar="URL", help="Use this server in place of FOLDER.")
@click.option("--key", "api_key", help=f"An API key for --url. {KEY_VARIABLE} keeps it out of `ps`.")
@click.option("--retry-for", metavar="SECONDS", default=600.0, help="How long the server may be away. [600]")
@click.option("--retry-failed", is_flag=True, help="Run the failed rows again. They may have been mended.")
@click.option("--limit", metavar="N", type=click.IntRange(1), help="Run only the first N rows.")
@click.option("--max-failures", metavar="N", type=click.IntRange(1), help="Stop when N rows have failed.")
@click.option("--reuse", metavar="OLD", type=PATH, help="Take the results of unchanged rows from this earlier output.")
@click.option("--params", metavar="JSON", callback=_params, help="Options for the predictors.")
@click.option("--function", metavar="NAME", help="Run predictor_NAME in each stage that has it.")
@click.option("--format", type=click.Choice(FORMATS, case_sensitive=False), help="The default follows the name.")
@click.option("--encoding", metavar="NAME", help="For text that is not in Unicode or Windows-1252.")
@click.option("--delimiter", metavar="CHAR", callback=_delimiter, help="What parts a table's cells, or `tab`.")
@click.option("--header-line", metavar="N", type=click.IntRange(1), help="The line with a table's column names.")
@click.option("--no-header", is_flag=True, help="The table has none; its columns go by number.")
@click.option("--quotes/--no-quotes", default=None, help="Whether quotes enclose a table's cells, or are just text.")
@click.option("--glob", metavar="PATTERN", help="Take only these files of a folder, such as '*.jpg'.")
@click.option("--files-in", metavar="FOLDER", type=PATH, help="Each row is a path from this folder; send that file.")
@click.option("--max-row", metavar="SIZE", callback=parsed_by(size), help="A longer row is refused unread. [100MB]")
@click.option("--quiet", "-q", is_flag=True, help="Show only the summary.")
def run(
    folder: Path | None,
    pipeline: str | None,
    source: Path,
    target: Path,
    url: str | None,
    api_key: str | None,
    retry_for: float,
    retry_failed: bool,
    limit: int | None,
    max_failures: int | None,
    reuse: Path | None,
    params: dict[str, Any],
    function: str | None,
    header_line: int | None,
    no_header: bool,
    quiet: bool,
    **read_options: Any,
) -> None:
    """Run every row of a file through the predictors in FOLDER, and write one result for each, in order.

    However it is stopped, the same command goes on from there. It exits with 0 if every row has an output, 5 if some
    have an error, 2 if the flags or the files do not allow a run, 3 if no server answers, 6 if --max-failures has
    stopped it, and otherwise 1.
    """
    if folder and url:
        raise click.UsageError("Give FOLDER or --url, not both.")
    if no_header and header_line:
        raise click.UsageError("Give --header-line or --no-header, not both.")
    if source.exists() and target.exists() and source.samefile(target):
        raise click.UsageError("--output is the input; name another file.")

    if pipeline is not None and url is not None:
        url = f"{url.rstrip('/')}/pipelines/{quote(pipeline, safe='')}"
    elif pipeline is not None:
        folder = Path(find_pipeline(folder or Path(), pipeline).root)
    destination = Destination(folder, url, api_key, retry_for, None if quiet else print_above_bars)
    # Rows wait for as long as other callers' jobs go first.
    options = MapOptions(params=params or None, function=function, queue_timeout=_A_WEEK)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        output = OutputFile(target)
        input = InputSource(
            source, ReadOptions(header_line=0 if no_header else header_line, **read_options), output.paths
        )
        if not quiet:
            print_above_bars(f"Reading {source} as {input.description}.")
        with contextlib.closing(ProgressBars(quiet=quiet)) as bars:
            progress = run_file(
                input, output, destination, RunOptions(options, retry_failed, limit, max_failures, reuse), bars
            )
    except KeyboardInterrupt:
        print_above_bars("Stopped. The same command goes on from here.")
        raise SystemExit(EXIT_INTERRUPTED) from None
    except PipelineError:
        raise
    except OSError as error:
        raise PipelineError(
            f"cannot write {error.filename or target}: {error.strerror}. The same command goes on from here."
        ) from None
    finally:
        signal.signal(signal.SIGTERM, before)
    click.echo(summary(progress, output.name))
    if progress.failed:
        raise SystemExit(EXIT_TOO_MANY_FAILURES if progress.was_stopped else EXIT_UNSUCCESSFUL)
