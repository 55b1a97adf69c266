"""What a caller sends to make a job, and what is left of it once it has been checked."""

import hashlib
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

MAX_PRIORITY = 1000
MAX_QUEUE_TIMEOUT = 365 * 24 * 3600

Priority = Annotated[int, Meta(ge=-MAX_PRIORITY, le=MAX_PRIORITY)]
# The bounds also keep out NaN and infinity, which msgpack can spell.
QueueTimeout = Annotated[float, Meta(gt=0, le=MAX_QUEUE_TIMEOUT)]


class JobRequest(Struct, forbid_unknown_fields=True):
    """A job to run. `null` for an optional field is the same as leaving it out."""

    inputs: Annotated[
        list[Any],
        Meta(description="Values for the first stage, each of which gets one output. At most `limits.inputs`."),
    ]
    priority: Annotated[
        Priority | None,
        Meta(description="A higher priority goes first. The default is 0, or 1 on `/predict`."),
    ] = None
    queue_timeout: Annotated[
        QueueTimeout | None,
        Meta(description="Seconds from submission after which an input that still waits is timed out; at most a year."),
    ] = None


class Submission(Struct, frozen=True):
    inputs: list[Raw]
    """Each input as UTF-8 JSON or as msgpack, known to decode. These are views that keep the whole body alive."""
    msgpack: bool
    priority: int | None
    queue_timeout: float | None
    size: int
    """Bytes in the body, once decompressed and in UTF-8."""


def fingerprint(submission: Submission) -> bytes:
    """A digest of the decoded content: format, compression, white space and key order make no difference.

    It decodes every input, so call it off the event loop for a large submission.
    """
    decode = msgspec.msgpack.decode if submission.msgpack else msgspec.json.decode
    digest = hashlib.sha256(_canonical([submission.priority, submission.queue_timeout]))
    for raw in submission.inputs:
        digest.update(_canonical(decode(raw)))
    return digest.digest()


def _canonical(value: object) -> bytes:
    try:
        return msgspec.msgpack.encode(value, order="sorted")
    except (TypeError, OverflowError):
        # Keys that are not text, or an integer past 64 bits. No msgpack value starts with 0xc1.
        return b"\xc1" + msgspec.msgpack.encode(_spell_out(value))


def _spell_out(value: object) -> list[str]:
    words = []
    pending = [value]
    while pending:
        match pending.pop():
            case dict() as mapping:
                words.append(f"map of {len(mapping)}")
                for key in sorted(mapping, key=repr):
                    pending += (mapping[key], key)
            case list() as items:
                words.append(f"list of {len(items)}")
                pending += items
            case msgspec.msgpack.Ext() as ext:
                words.append(f"extension {ext.code} {bytes(ext.data).hex()}")
            case scalar:
                words.append(repr(scalar))
    return words
