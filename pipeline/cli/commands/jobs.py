"""`pipeline jobs` lists, shows, retries and cancels a server's jobs."""

import contextlib
import json
import re
import time
from datetime import datetime
from functools import partial
from typing import Any, get_args

import click
import httpx

from pipeline.cli.arguments import parsed_by
from pipeline.cli.server_api import EXIT_UNSUCCESSFUL, NotFound, ServerApi, path_segment, server_options
from pipeline.cli.terminal import duration, moment, print_indented, print_json, print_line, print_table
from pipeline.core.jobs import Status
from pipeline.core.settings import value_parsers
from pipeline.http.dashboard.job_details import Details
from pipeline.http.request.parameters import LONGEST_WAIT
from pipeline.http.routes.jobs import LARGEST_PAGE
from pipeline.jobs.replies import InputError, JobPage, JobReply

_MOST_SHOWN = 10
_LONGEST_OUTPUT = 200
_SHORT_ID = re.compile(r"[0-9a-f]{8,16}")
_wait_option = click.option(
    "--wait",
    metavar="TIME",
    callback=parsed_by(partial(value_parsers.duration, zero=True)),
    help="Wait this long, such as 30 or 5m, for the job to end, and exit with 5 unless it has succeeded.",
)


@click.group(epilog="Example: pipeline jobs list my-model --status failed")
def jobs() -> None:
    """List, show, retry and cancel a running server's jobs."""


@jobs.command("list", epilog="Example: pipeline jobs list my-model --status failed")
@click.option("--status", type=click.Choice(get_args(Status), case_sensitive=False), help="Only such jobs.")
@click.option("--limit", type=click.IntRange(0), default=20, help="The most jobs to list: 20, or 0 for all.")
@click.option("--ids", is_flag=True, help="Print only the ids, one a line.")
@server_options
def list_jobs(server: ServerApi, as_json: bool, status: str | None, limit: int, ids: bool) -> None:
    """List jobs, newest first."""
    if ids and as_json:
        raise click.UsageError("Give --ids or --json, not both.")
    found: list[JobReply] = []
    as_sent: list[Any] = []
    cursor = None
    while True:
        size = min(limit - len(found), LARGEST_PAGE) if limit else LARGEST_PAGE
        reply = server.request("GET", "/jobs", status=status, limit=size, cursor=cursor)
        page = server.read(reply, JobPage)
        found += page.jobs
        as_sent += reply.json()["jobs"] if as_json else []
        if (cursor := page.next) is None or 0 < limit <= len(found):
            break
    if as_json:
        print_json(as_sent)
    elif ids:
        for job in found:
            print_line(job.id)
    else:
        rows = ((job.id, job.status, _progress(job), moment(job.created_at), _took(job)) for job in found)
        print_table(("ID", "STATUS", "INPUTS", "CREATED", "TOOK"), rows)
    if cursor is not None:
        click.echo("There are older jobs; raise --limit, or set it to 0.", err=True)


@jobs.command(epilog="Example: pipeline jobs show ID my-model --wait 1m")
@click.argument("id")
@_wait_option
@server_options
def show(id: str, server: ServerApi, as_json: bool, wait: float | None) -> None:
    """Show a job: its way through the stages, its outputs, and its errors with their tracebacks."""
    _report(server, server.request("GET", _route(server, id)), wait, as_json)


@jobs.command(epilog="Example: pipeline jobs retry ID my-model")
@click.argument("id")
@_wait_option
@server_options
def retry(id: str, server: ServerApi, as_json: bool, wait: float | None) -> None:
    """Run again the inputs that did not succeed, from the stage where each stopped."""
    _report(server, server.request("POST", f"{_route(server, id)}/retry"), wait, as_json)


@jobs.command(epilog="Example: pipeline jobs cancel ID my-model")
@click.argument("id")
@server_options
def cancel(id: str, server: ServerApi, as_json: bool) -> None:
    """End the inputs that are still open. A job that has ended stays as it is."""
    _report(server, server.request("POST", f"{_route(server, id)}/cancel"), None, as_json)


def _route(server: ServerApi, id: str) -> str:
    """The dashboard lists a job by the start of its id."""
    if _SHORT_ID.fullmatch(start := id.strip()):
        newest = server.read(server.request("GET", "/jobs", limit=LARGEST_PAGE), JobPage).jobs
        found = [job.id for job in newest if job.id.startswith(start)]
        if len(found) != 1:
            raise NotFound(f"{len(found)} of the newest jobs have an id that starts with {start}; give the whole id.")
        [id] = found
    return f"/jobs/{path_segment(id, 'job')}"


def _report(server: ServerApi, reply: httpx.Response, wait: float | None, as_json: bool) -> None:
    job, deadline = server.read(reply, JobReply), time.monotonic() + (wait or 0.0)
    while job.finished_at is None and (left := deadline - time.monotonic()) > 0:
        reply = server.request("GET", f"/jobs/{path_segment(job.id, 'job')}", wait=min(left, LONGEST_WAIT))
        job = server.read(reply, JobReply)
    if as_json:
        print_json(reply.json())
    else:
        _show(job, _details(server, job.id))
    if wait is not None and job.status != "succeeded":
        raise click.exceptions.Exit(EXIT_UNSUCCESSFUL)


def _details(server: ServerApi, id: str) -> Details | None:
    """A server of the first release has none."""
    with contextlib.suppress(NotFound):
        return server.read(server.request("GET", f"/jobs/{path_segment(id, 'job')}/_details"), Details)
    return None


def _show(job: JobReply, details: Details | None) -> None:
    ahead = "" if job.queue_position is None else f", with {job.queue_position} inputs ahead"
    took = f", took {_took(job)}" if job.finished_at else ""
    print_line(f"Job {job.id}: {job.status}{ahead}")
    print_line(f"Created {moment(job.created_at)}{took}; {_progress(job)} inputs have ended.")
    facts = {"Params": details and details.params, "Metadata": job.metadata}
    for title, value in facts.items():
        if value:
            print_line(f"{title}: {json.dumps(value, ensure_ascii=False)}")
    if details and details.function:
        print_line(f"Function: predictor_{details.function}")
    if details and details.webhook:
        print_line(f"Webhook: {details.webhook}")
    if job.stages:
        print_line()
        runs = details.runs if details else []
        rows = (
            (
                *(visit.name, duration(visit.waited), duration(visit.ran), visit.batch_size),
                "yes" if visit.cold else "no",
                ", ".join(visit.versions) or None,
                ", ".join(run.worker for run in runs if run.stage == visit.name) or None,
            )
            for visit in job.stages
        )
        print_table(("STAGE", "WAITED", "RAN", "BATCH", "COLD", "VERSION", "WORKER"), rows)
    _show_outputs(job)
    if details and details.previews:
        print_line()
        print_table(("FAILED", "INPUT"), ((_label(job, at), preview) for at, preview in details.previews.items()))
    _show_errors(job)


def _show_outputs(job: JobReply) -> None:
    failed = {error.index for error in job.errors}
    outputs = [(index, output) for index, output in enumerate(job.outputs or ()) if index not in failed]
    if outputs:
        print_line()
        print_table(("INPUT", "OUTPUT"), ((_label(job, at), _preview(output)) for at, output in outputs[:_MOST_SHOWN]))
    if len(outputs) > _MOST_SHOWN:
        print_line(f"--json has {len(outputs) - _MOST_SHOWN} more outputs.")


def _show_errors(job: JobReply) -> None:
    alike: dict[tuple[str, ...], list[InputError]] = {}
    for error in job.errors:
        alike.setdefault((error.stage, error.code, error.message, error.traceback), []).append(error)
    groups = list(alike.values())
    for first, *others in groups[:_MOST_SHOWN]:
        more = f" and {len(others)} more" if others else ""
        print_line()
        print_line(f"Input {_label(job, first.index)}{more}: {first.code} at {first.stage}")
        if first.message not in first.traceback:
            print_indented(first.message)
        if first.traceback:
            print_indented(first.traceback)
    if rest := sum(map(len, groups[_MOST_SHOWN:])):
        print_line(f"--json has {rest} more errors.")


def _label(job: JobReply, index: int) -> str:
    return f"{index} ({job.names[index]})" if job.names and job.names[index] else str(index)


def _preview(output: object) -> str:
    text = json.dumps(output, ensure_ascii=False)
    return text if len(text) <= _LONGEST_OUTPUT else f"{text[:_LONGEST_OUTPUT]}..."


def _progress(job: JobReply) -> str:
    return f"{job.progress.done}/{job.progress.total}"


def _took(job: JobReply) -> str | None:
    if job.finished_at is None:
        return None
    return duration((datetime.fromisoformat(job.finished_at) - datetime.fromisoformat(job.created_at)).total_seconds())
