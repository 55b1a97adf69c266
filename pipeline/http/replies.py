"""A job as callers see it, in JSON or msgpack."""

import asyncio
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from starlette.types import Send

from pipeline.core.jobs import Job, Status
from pipeline.core.states import Failure
from pipeline.core.trail import Visit, visits
from pipeline.core.values import decode_portable
from pipeline.http.problems import Problem

JSON_TYPE = b"application/json"
MSGPACK_TYPE = b"application/msgpack"

_LARGE_BYTES = 256_000


class InputError(Struct, gc=False):
    """Why one input has no output."""

    index: int
    stage: str
    code: Annotated[str, Meta(description="Such as `predictor_error` or `queue_timeout`. The list may grow.")]
    message: str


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


class JobPage(Struct):
    """Jobs, newest first."""

    jobs: list[JobReply]
    next: Annotated[str | None, Meta(description="The `cursor` for the following page.")]


def summary(job: Job) -> JobReply:
    finished_at = _timestamp(job.finished_at) if job.finished_at is not None else None
    progress, created_at = Progress(job.done, job.total), _timestamp(job.created_at)
    return JobReply(job.id, job.status, None, [], progress, created_at, finished_at, [], job.queue_position)


def in_full(job: Job) -> JobReply:
    reply = summary(job)
    if job.finished_at is None:
        return reply
    reply.outputs = outputs = []
    for result in job.results:
        outcome = result.outcome
        if isinstance(outcome, bytes):
            outputs.append(decode_portable(outcome))
        elif isinstance(outcome, Failure):
            reply.errors.append(InputError(len(outputs), job.stages[result.stage], outcome.code, outcome.message))
            outputs.append(None)
        else:
            try:
                outputs.append(decode_portable(outcome.load()))
            except FileNotFoundError:
                raise Problem(404, "The job's outputs are no longer kept; see keep_results.") from None
    reply.stages = visits([result.trail for result in job.results], job.stages)
    return reply


def encode(reply: object, media_type: bytes) -> bytes:
    if media_type is JSON_TYPE:
        return msgspec.json.encode(reply)
    try:
        return msgspec.msgpack.encode(reply)
    except OverflowError:
        return msgspec.msgpack.encode(_with_large_integers_as_text(msgspec.to_builtins(reply, builtin_types=[bytes])))


def wanted_type(accept: bytes, sent_msgpack: bool = False) -> bytes:
    """The type that `Accept` names first, or else that of the request."""
    if accept in (b"", b"*/*"):
        return MSGPACK_TYPE if sent_msgpack else JSON_TYPE
    msgpack_at, json_at = accept.lower().find(b"msgpack"), accept.lower().find(b"json")
    if msgpack_at < 0 and json_at < 0:
        return wanted_type(b"", sent_msgpack)
    return MSGPACK_TYPE if msgpack_at >= 0 and not 0 <= json_at < msgpack_at else JSON_TYPE


def is_small(job: Job) -> bool:
    """Whether its reply can be made on the event loop, at no risk of an error."""
    size = 0
    for result in job.results:
        size += result.size + 200 if isinstance(result.outcome, bytes | Failure) else _LARGE_BYTES
    return size < _LARGE_BYTES


async def send_job(
    send: Send, job: Job, status: int, media_type: bytes, headers: Sequence[tuple[bytes, bytes]] = ()
) -> None:
    if is_small(job):
        body = encode(in_full(job), media_type)
    else:
        body = await asyncio.to_thread(lambda: encode(in_full(job), media_type))
    all_headers = [(b"content-type", media_type), (b"content-length", b"%d" % len(body)), *headers]
    await send({"type": "http.response.start", "status": status, "headers": all_headers})
    await send({"type": "http.response.body", "body": body})


@lru_cache(maxsize=256)  # Jobs that were committed together have the same times.
def _timestamp(moment: float) -> str:
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(moment))}.{int(moment % 1 * 1000):03}Z"


def _with_large_integers_as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_large_integers_as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_large_integers_as_text, value))
    return str(value) if isinstance(value, int) and not -(2**63) <= value < 2**64 else value
