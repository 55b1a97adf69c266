"""What the dashboard and `pipeline jobs show` tell of a job beyond its reply."""

from typing import Any

import msgspec
from msgspec import Struct

from pipeline.core.encoded_values import FILE, FILE_AS_TEXT, JSON, MSGPACK, decode_portable
from pipeline.core.job_records import FailedInput
from pipeline.core.stage_timings import runs_in
from pipeline.index.contract import Jobs

_MOST_FAILED = 10
_LONGEST_PREVIEW = 200
_LARGEST_PREVIEWED = 1_000_000


class Run(Struct):
    stage: str
    version: str
    worker: str


class Details(Struct):
    params: Any
    metadata: Any
    function: str | None
    runs: list[Run]
    previews: dict[int, str]
    """Of the first inputs that failed, by their index."""
    webhook: str | None
    """How it has fared. The URL is left out, since it may hold a secret."""


def details_of(jobs: Jobs, id: str) -> Details | None:
    if (found := jobs.details(id, _MOST_FAILED)) is None:
        return None
    runs = sorted({run for timings in found.timings for run in runs_in(timings, len(found.stages))})
    return Details(
        decode_portable(found.params) if found.params else None,
        found.metadata and msgspec.json.decode(found.metadata),
        found.function or None,
        [Run(found.stages[stage], version, worker) for stage, version, worker in runs],
        {failed.index: _preview(failed) for failed in found.failed},
        found.webhook_outcome or "not sent yet" if found.webhook else None,
    )


def _preview(failed: FailedInput) -> str:
    """Only workers unpickle, so a value between two stages is described and not shown."""
    value = failed.value
    if not value or failed.size > _LARGEST_PREVIEWED:
        return f"({failed.size:,} bytes)" if value else "(not shown for an input that has parts or branches)"
    try:
        encoded = value if isinstance(value, bytes) else value.load()
    except OSError:
        return "(it is no longer stored)"
    tag = bytes((encoded if isinstance(encoded, bytes) else encoded[0])[:1])
    if tag not in (JSON, MSGPACK):
        return "(a file)" if tag in (FILE, FILE_AS_TEXT) else f"(the output of an earlier stage, {failed.size:,} bytes)"
    try:
        text = msgspec.json.encode(decode_portable(encoded)).decode()
    except (TypeError, ValueError):  # msgpack has more kinds of key and of value.
        text = repr(decode_portable(encoded))
    return text if len(text) <= _LONGEST_PREVIEW else f"{text[:_LONGEST_PREVIEW]}..."
