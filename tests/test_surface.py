"""What other programs and stored state depend on. `surface.txt` lists it, so that it never changes by accident.

To add to it on purpose: `python -m tests.test_surface`. After a release, no line may go or change.
"""

import contextlib
import hashlib
import inspect
import re
import tempfile
from pathlib import Path
from unittest import mock

import click
import msgspec

import pipeline
from pipeline import client
from pipeline.cli.main import main
from pipeline.core import counters, encoded_values
from pipeline.core.child_protocol.specs import ServedPipeline
from pipeline.core.config import Config, StageConfig
from pipeline.core.job_records import LoggedJobs
from pipeline.core.jobs import Sample
from pipeline.core.records import Example, Worker
from pipeline.core.request_files import FileRun, StoredFile
from pipeline.core.schemas import FunctionSchemas
from pipeline.core.settings.keys import flatten, schema
from pipeline.core.stage_discovery import Folder
from pipeline.core.states import Cause, Code, Failure, Flag, State
from pipeline.core.teams import Team
from pipeline.core.traces import Traced
from pipeline.http.dialects.openai import batch_lines
from pipeline.http.dialects.openai import routes as openai
from pipeline.http.pipelines import OpenPipeline
from pipeline.http.route_table import routes_of
from pipeline.http.routes import metric_families, openapi, server_routes
from pipeline.index.postgres import schema as postgres
from pipeline.index.postgres.summary_shares import QueueShare
from pipeline.index.sql import job_progress
from pipeline.index.sql.records.fan_out import _PendingPage
from pipeline.index.sql.records.part_pages import PartPage, Placed
from pipeline.index.sql.summary import Summary
from pipeline.index.sql.task_kinds import Kind
from pipeline.index.sql.tasks import Ending
from pipeline.index.sqlite import schema as sqlite
from pipeline.remote.protocol import handshake, messages
from tests.index.rig import Rig
from tests.index.sqlite.opening import connect

LISTED = Path(__file__).with_name("surface.txt")
PHASES = ("OPEN", "BRIEF", "KEPT", "OWING", "DELETING")
LATER_FIELDS = {
    "AskForWork": ["clock"],
    "Finish": ["clock", "confirms"],
    "Hello": ["revision"],
    "Loss": ["running"],
    "PackedBatch": ["is_suspect", "joins", "start_by", "traces"],
    "Register": ["schemas"],
    "StageConfig": ["concurrency", "rate_limit", "validate", "max_workers", "unload_after"],
    "Worker": ["version"],
}


def call(name, function):
    parameters = [
        parameter.replace(annotation=parameter.empty) for parameter in inspect.signature(function).parameters.values()
    ]
    return f"python {name}" + re.sub(r"<(object|function) .*?>", "...", str(inspect.Signature(parameters)))


def names():
    for module in (pipeline, client):
        for name in module.__all__ if module is pipeline else set(client.__all__) - set(pipeline.__all__):
            thing, name = getattr(module, name), f"{module.__name__}.{name}"
            yield call(name, thing) if inspect.isfunction(thing) else f"python {name}"
            kinds = [kind for kind in getattr(thing, "__mro__", ()) if kind.__module__.startswith("pipeline")]
            for member, value in {key: value for kind in kinds[::-1] for key, value in vars(kind).items()}.items():
                if not member.startswith("_") or (member == "__init__" and not name.endswith("Job")):
                    yield call(f"{name}.{member}", value) if inspect.isfunction(value) else f"python {name}.{member}"


def commands(command=main, words="pipeline"):
    yield f"command {words}"
    for parameter in command.params:
        yield f"command {words} {'/'.join(parameter.opts + parameter.secondary_opts)}"
    for name in command.list_commands(click.Context(command)) if isinstance(command, click.Group) else ():
        yield from commands(command.get_command(click.Context(command), name), f"{words} {name}")


def routes():
    service = mock.MagicMock(config=Config(), start=lambda work: work.close())
    pipeline = OpenPipeline(service, routes_of(service))
    found = [f"route POST {path}" for path in pipeline.submissions]
    public = [
        route
        for route in (*pipeline.router.routes, *server_routes.routes(None), *openai.routes(None))
        if "/_" not in route.path
    ]
    return found + [f"route {method} {route.path}" for route in public for method in route.methods - {"HEAD"}]


def replies():
    for name, shape in openapi.document(Config())["components"]["schemas"].items():
        yield from (f"field {name}.{field}" for field in shape.get("properties", ()))
    yield from (
        f"field {kind.__name__}.{field}"
        for kind in structs([server_routes.PipelinesReply])
        for field in kind.__struct_fields__
    )
    yield from (f"code {code}" for code in Code)


def settings():
    defaults = msgspec.to_builtins(Config(stages={"default": StageConfig()}))
    for path in flatten(schema(Folder("", "", ()))):
        value = defaults
        for part in path:
            value = value[part]
        yield f"config {'.'.join(path)} = {value!r}"
    yield "config pipelines.NAME"
    yield from (f"config teams.NAME.{key}" for key in schema(Folder("", "", ()))["teams"].each)


def series():
    with tempfile.TemporaryDirectory() as state, contextlib.closing(Rig(connect, state)) as rig:
        served = ServedPipeline(
            msgspec.structs.replace(rig.config, teams={"a": Team("a", 1)}), "", "serving", versions={"one": "1"}
        )
        for family in [*metric_families.families_of(rig.index.snapshot(), served), metric_families.up({"": True})]:
            for sample in family.samples:
                labels = {
                    name: "*" if name in ("stage", "le", "team", "pipeline", "version") else value
                    for name, value in sample.labels.items()
                }
                yield f"metric {family.type} {sample.name} {labels}"


def shapes(use, *kinds):
    return [f"{use} {kind.__name__}({', '.join(kind.__struct_encode_fields__)})" for kind in structs(kinds)]


def structs(kinds):
    pending, seen = [msgspec.inspect.type_info(kind) for kind in kinds], set()
    while pending:
        if isinstance(item := pending.pop(), msgspec.inspect.StructType):
            if item.cls not in seen:
                seen.add(item.cls)
                pending += [field.type for field in item.fields]
        elif isinstance(item, msgspec.Struct):
            pending += msgspec.structs.astuple(item)
        elif isinstance(item, tuple):
            pending += item
    return seen


def stored():
    for module in (sqlite, postgres):
        for number in range(1, len(module.MIGRATIONS) + 1):
            script = getattr(module, f"_FORMAT_{number}")
            digest = hashlib.sha256(" ".join(re.sub("--.*", "", script).split()).encode()).hexdigest()[:16]
            yield f"stored {module.__name__} format {number} {digest}"
    yield from (
        f"stored {kind.__name__}.{name} = {value.value}"
        for kind in (State, Flag, Cause, Kind)
        for name, value in kind.__members__.items()
    )
    yield from (
        f"stored tag {name} = {value}" for name, value in vars(encoded_values).items() if isinstance(value, bytes)
    )
    yield f"stored buckets {counters.SECONDS} {counters.SIZES}"
    yield from shapes(
        "stored", Summary, Worker, Failure, Sample, FunctionSchemas, QueueShare, Ending, _PendingPage, Placed, Traced
    )
    yield from shapes("stored", FileRun, StoredFile, batch_lines._Context, LoggedJobs)
    yield from (f"stored tag {kind.__name__} = {kind.__struct_config__.tag}" for kind in structs([Placed]) - {PartPage})
    yield from (f"stored phase {name} = {getattr(job_progress, name)}" for name in PHASES)
    yield f"stored Example({', '.join(Example.__struct_encode_fields__)})"


def protocol():
    """A class's name is not on the wire, but its tag is. A field that came later has a line of its own."""
    for kind in structs(messages.KINDS):
        tag, fields = kind.__struct_config__.tag, msgspec.structs.fields(kind)
        later = [field for field in fields if field.name in LATER_FIELDS.get(kind.__name__, ())]
        assert not any(field.required for field in later), "an older worker leaves it out"
        assert not kind.__struct_config__.array_like or list(fields[len(fields) - len(later) :]) == later
        first = ", ".join(field.encode_name for field in fields if field not in later)
        yield (line := f"protocol {handshake.VERSION} {'-' if tag is None else tag} ({first})")
        yield from (f"{line} + {field.encode_name}" for field in later)


def surface():
    parts = names(), commands(), routes(), replies(), settings(), series(), stored()
    return sorted({line for part in (*parts, protocol()) for line in part})


def test_the_surface_is_as_listed():
    assert surface() == LISTED.read_text().splitlines()


if __name__ == "__main__":
    LISTED.write_text("".join(f"{line}\n" for line in surface()))
