"""A job as callers see it, in JSON or msgpack."""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from pipeline.core.encoded_values import Pieces, Spooled, Stored, decode_portable
from pipeline.core.file_references import LINK, key_in
from pipeline.core.jobs import Event, Job, Result, Status
from pipeline.core.stage_timings import Visit, largest_of_two, version_of, visits
from pipeline.core.states import Failure
from pipeline.core.text import timestamp
from pipeline.jobs.refusals import Problem

JSON_TYPE = b"application/json"
MSGPACK_TYPE = b"application/msgpack"

GAP: Any = msgspec.Raw(b"\xc1" * 16)
"""Stands for a value that is sent in pieces. Neither UTF-8 nor a number in msgpack can hold these bytes."""

_LINK = LINK.encode()


class InputError(Struct, gc=False, omit_defaults=True):
    """Why one input has no output."""

    index: int
    stage: str
    code: Annotated[str, Meta(description="Such as `predictor_error` or `queue_timeout`. The list may grow.")]
    message: str
    traceback: Annotated[str, Meta(description="Only through the owner's socket.")] = ""


class Progress(Struct, gc=False):
    """Inputs that have ended, in any way."""

    done: int
    total: int


class JobReply(Struct, gc=False, omit_defaults=True):
    """A job. `outputs`, `errors` and `stages` are filled in once it has ended, except in a listing."""

    id: str
    status: Status
    outputs: list[Any] | None
    errors: list[InputError]
    progress: Progress
    created_at: str
    finished_at: str | None
    stages: Sequence[Visit]
    queue_position: Annotated[int | None, Meta(description="While queued: the inputs that go before it.")] = None
    names: Annotated[Sequence[str | None] | None, Meta(description="In a job of files: their names as sent.")] = None
    large_integers: Annotated[
        list[list[int | str]] | None,
        Meta(description="In msgpack: the path through `outputs` to each integer that is written as text."),
    ] = None
    metadata: Annotated[dict[str, Any] | None, Meta(description="As it was sent.")] = None
    versions: Annotated[
        list[str] | None, Meta(description="If a stage had several: for each input, those that ran it, joined by `+`.")
    ] = None


class JobPage(Struct):
    """Jobs, newest first."""

    jobs: list[JobReply]
    next: Annotated[str | None, Meta(description="The `cursor` for the following page.")]


def summary(job: Job) -> JobReply:
    finished_at = timestamp(job.finished_at) if job.finished_at is not None else None
    progress, created_at = Progress(job.done, job.total), timestamp(job.created_at)
    reply = JobReply(job.id, job.status, None, [], progress, created_at, finished_at, [], job.queue_position, job.names)
    if job.metadata is not None:
        reply.metadata = msgspec.json.decode(job.metadata)
    return reply


def in_full(job: Job, prefix: str, *, tracebacks: bool = False) -> JobReply:
    """For a job that has all its results."""
    reply = summary(job)
    if job.finished_at is None:
        return reply
    outputs: list[Any] = []
    reply.outputs = outputs
    for result in job.results:
        outcome = result.outcome
        if isinstance(outcome, Failure):
            reply.errors.append(_error(len(outputs), job.stages[result.stage], outcome, tracebacks))
            outputs.append(None)
        else:
            outputs.append(value_of(outcome, job.id, prefix))
    reply.stages = visits([result.timings for result in job.results], job.stages)
    if len(outputs) > 1 and _is_mixed(reply.stages):
        reply.versions = [version_of(result.timings, len(job.stages)) for result in job.results]
    return reply


class PiecewiseReply:
    """Encodes what `in_full` gives, from a few results at a time. Its methods come in the order of their pieces."""

    def __init__(self, job: Job, prefix: str, media_type: bytes, *, tracebacks: bool) -> None:
        self.failures = 0
        self._job, self._prefix, self._media_type, self._tracebacks = job, prefix, media_type, tracebacks
        self._errors_sent = 0
        self._timings = b""
        self._versions: list[str] = []
        self._paths: list[Any] = []
        self._reply = reply = summary(job)
        reply.outputs = reply.errors = GAP
        # A map begins with its length, so the field must be there before it is known whether it will be needed.
        reply.large_integers = None if media_type is JSON_TYPE else self._paths
        reply.versions = None if media_type is JSON_TYPE else self._versions
        self._before, self._between, _ = around_gaps(reply, media_type)

    def outputs(self, start: int, results: Sequence[Result]) -> bytes:
        items, media_type = [], self._media_type
        for index, result in enumerate(results, start):
            self._timings = largest_of_two(self._timings, result.timings)
            self._versions.append(version_of(result.timings, len(self._job.stages)))
            self.failures += isinstance(outcome := result.outcome, Failure)
            value = None if isinstance(outcome, Failure) else value_of(outcome, self._job.id, self._prefix)
            paths: list[tuple[Any, ...]] = []
            items.append(encode(value, media_type, paths))
            self._paths += [(index, *path) for path in paths]
        opening = b"" if start else self._before + brackets(self._job.total, media_type)[0]
        return opening + joined(items, start, media_type)

    def after_outputs(self) -> bytes:
        opening, closing = brackets(self.failures, self._media_type)
        return closing + self._between + opening

    def errors(self, start: int, results: Sequence[Result]) -> bytes:
        items = [
            encode(_error(index, self._job.stages[result.stage], result.outcome, self._tracebacks), self._media_type)
            for index, result in enumerate(results, start)
            if isinstance(result.outcome, Failure)
        ]
        earlier, self._errors_sent = self._errors_sent, self._errors_sent + len(items)
        return joined(items, earlier, self._media_type)

    def after_errors(self) -> bytes:
        self._reply.stages = visits([self._timings], self._job.stages)
        if _is_mixed(self._reply.stages):
            self._reply.versions = self._versions
        else:
            self._versions.clear()
        return brackets(self.failures, self._media_type)[1] + around_gaps(self._reply, self._media_type)[-1]


def around_gaps(document: object, media_type: bytes) -> list[bytes]:
    """What comes before, between and after the values that are GAP."""
    return encode(document, media_type).split(bytes(GAP))


def brackets(count: int, media_type: bytes, *, is_map: bool = False) -> tuple[bytes, bytes]:
    """What opens and closes an array, or a map, of that many items."""
    if media_type is JSON_TYPE:
        return (b"{", b"}") if is_map else (b"[", b"]")
    return (b"\xdf" if is_map else b"\xdd") + count.to_bytes(4), b""


def joined(items: list[bytes], earlier: int, media_type: bytes) -> bytes:
    """Encoded items that follow `earlier` others."""
    return (b"," if media_type is JSON_TYPE else b"").join([b"", *items] if earlier else items)


def value_of(stored: Stored, job: str, prefix: str) -> Any:
    """An output or a chunk, with the addresses of its files."""
    encoded = stored if isinstance(stored, bytes) else _loaded(stored)
    value = decode_portable(encoded)
    if not (_LINK in encoded if isinstance(encoded, bytes) else re.search(_LINK, encoded[-1])):
        return value
    pending = [value]
    while pending:
        if key_in(item := pending.pop()):
            item["url"] = f"{prefix}/jobs/{job}/files/{item['url'].removeprefix(LINK)}"
        elif isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item
    return value


def event_json(event: Event, job: str, prefix: str) -> bytes:
    """A chunk, or with no `data` a reset."""
    fields = {"index": event.index, "part": event.part, "stage": event.stage}
    if event.data is not None:
        fields["data"] = value_of(event.data, job, prefix)
    return msgspec.json.encode(fields)


def file_key(stored: Stored) -> str | None:
    """If the whole output is one file."""
    return key_in(decode_portable(stored if isinstance(stored, bytes) else _loaded(stored)))


def encode(reply: object, media_type: bytes, paths: list[tuple[Any, ...]] | None = None) -> bytes:
    """`paths` gets the place of each integer that had to become text."""
    if media_type is JSON_TYPE:
        return msgspec.json.encode(reply)
    try:
        return msgspec.msgpack.encode(reply)
    except OverflowError:
        paths = [] if paths is None else paths
        plain = _with_large_integers_as_text(msgspec.to_builtins(reply, builtin_types=[bytes, datetime]), (), paths)
        if isinstance(reply, JobReply):
            plain["large_integers"] = [path[1:] for path in paths]
        return msgspec.msgpack.encode(plain)


def _is_mixed(stages: Sequence[Visit]) -> bool:
    return any(len(visit.versions) > 1 for visit in stages)


def _error(index: int, stage: str, failure: Failure, with_traceback: bool) -> InputError:
    return InputError(index, stage, failure.code, failure.message, failure.traceback if with_traceback else "")


def _loaded(stored: Spooled) -> Pieces:
    try:
        return stored.load()
    except FileNotFoundError:
        cause = "keep_results has run out, or their file was removed from the state folder"
        raise Problem(404, f"The job's outputs are no longer kept: {cause}.") from None


def _with_large_integers_as_text(value: Any, path: tuple[Any, ...], paths: list[tuple[Any, ...]]) -> Any:
    """Adds the path of each to `paths`, so that a caller can tell it from text that only looks like a number."""
    if isinstance(value, dict):
        return {key: _with_large_integers_as_text(item, (*path, key), paths) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_large_integers_as_text(item, (*path, at), paths) for at, item in enumerate(value)]
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        paths.append(path)
        return str(value)
    return value
