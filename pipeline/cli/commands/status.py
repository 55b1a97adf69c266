"""`pipeline status` shows how a server is doing."""

import contextlib
from collections import Counter

import click
import msgspec

from pipeline.cli.server_api import EXIT_UNSUCCESSFUL, Forbidden, ServerApi, server_options
from pipeline.cli.terminal import duration, moment, print_indented, print_json, print_line, print_table
from pipeline.core.bottleneck import Finding
from pipeline.http.routes.notices import NoticeReply, NoticesReply
from pipeline.http.routes.server_routes import PipelinesReply
from pipeline.http.routes.status import StageReply, StagesReply

_NOTICES_SHOWN = 5
_HEADINGS = (
    "STAGE",
    "WORKERS",
    "WAITING",
    "OLDEST",
    "RUNNING",
    "SUCCEEDED",
    "FAILED",
    "TIMED OUT",
    "BATCH",
    "BUSY",
    "RESTARTS",
    "VERSION",
)


@click.command(epilog="Example: pipeline status my-model")
@server_options
def status(server: ServerApi, as_json: bool) -> None:
    """Show whether the server is ready, how each stage is doing, the bottleneck, and the last notices.

    It exits with 0 if the server is ready, 5 if it is not, and 3 if none answers. For a server of several
    pipelines it shows a line for each, and 5 says that one of them is not ready.
    """
    if (listed := server.pipelines()) is not None:
        _show_pipelines(listed, as_json=as_json)
        return
    stages, told = server.request("GET", "/stages"), NoticesReply([])
    reply = server.read(stages, StagesReply)
    with contextlib.suppress(Forbidden):  # It is a team's key.
        told = server.read(server.request("GET", "/notices"), NoticesReply)
    reason = server.why_not_ready()
    if as_json:
        print_json({"ready": reason is None, "reason": reason, **stages.json(), **msgspec.to_builtins(told)})
    else:
        print_line("Ready." if reason is None else f"Not ready. {reason}")
        print_line()
        _show_stages(reply.stages)
        _show_finding(reply.bottleneck)
        _show_notices(told.notices)
    if reason is not None:
        raise click.exceptions.Exit(EXIT_UNSUCCESSFUL)


def _show_pipelines(listed: PipelinesReply, *, as_json: bool) -> None:
    is_ready = all(own.state in ("ready", "unloaded") for own in listed.pipelines)
    if as_json:
        print_json({"ready": is_ready, **msgspec.to_builtins(listed)})
    else:
        rows = ((own.name, own.state, own.workers, own.unfinished_inputs, own.detail) for own in listed.pipelines)
        print_table(("PIPELINE", "STATE", "WORKERS", "UNFINISHED", "DETAIL"), rows)
    if not is_ready:
        raise click.exceptions.Exit(EXIT_UNSUCCESSFUL)


def _show_stages(stages: list[StageReply]) -> None:
    """A graph that has no join is a chain, whose order says it all."""
    if any(len(stage.after) > 1 for stage in stages):
        print_table((*_HEADINGS, "AFTER"), ((*_row(stage), ", ".join(stage.after)) for stage in stages))
    else:
        print_table(_HEADINGS, map(_row, stages))


def _row(stage: StageReply) -> tuple[object, ...]:
    states = Counter(worker.state for worker in stage.workers)
    return (
        stage.name,
        ", ".join(f"{count} {state}" for state, count in sorted(states.items())) or "none",
        f"{stage.depth} ({stage.delayed} delayed)" if stage.delayed else stage.depth,
        duration(stage.oldest_seconds) if stage.depth > stage.delayed else None,
        stage.running,
        *map(stage.totals.get, ("succeeded", "failed", "timed_out")),
        stage.batch_size,
        f"{stage.utilisation:.0%}",
        sum(stage.restarts.values()),
        stage.version or ", ".join(sorted({worker.version for worker in stage.workers})),
    )


def _show_finding(finding: Finding) -> None:
    print_line()
    print_line(finding.summary)
    for remedy in finding.remedies:
        print_line(f"  - {remedy.text}")
        if remedy.variable:
            print_line(f"    export {remedy.variable}")
        if remedy.command:
            print_line(f"    {remedy.command}")


def _show_notices(notices: list[NoticeReply]) -> None:
    if notices:
        print_line()
        print_line("Notices, newest first:")
    for notice in notices[:_NOTICES_SHOWN]:
        print_line(f"  {moment(notice.time)}  {notice.source}")
        print_indented(notice.text)
    if len(notices) > _NOTICES_SHOWN:
        print_line(f"  --json has {len(notices) - _NOTICES_SHOWN} more.")
