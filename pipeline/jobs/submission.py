"""What a caller sends to make a job, and what is left of it once it has been checked."""

import hashlib
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from pipeline.core.encoded_values import decode_portable
from pipeline.index.contract import Files
from pipeline.jobs.body.uploads import Upload

MAX_FUNCTION = 100
MAX_URL = 2000
MAX_PARAMS = 65_536
MAX_METADATA = 4096
MAX_PRIORITY = 1000
MAX_QUEUE_TIMEOUT = 365 * 24 * 3600

Priority = Annotated[int, Meta(ge=-MAX_PRIORITY, le=MAX_PRIORITY)]
# The bounds also keep out NaN and infinity, which msgpack can spell.
QueueTimeout = Annotated[float, Meta(gt=0, le=MAX_QUEUE_TIMEOUT)]

Function = Annotated[str, Meta(min_length=1, max_length=MAX_FUNCTION)]
Url = Annotated[str, Meta(min_length=1, max_length=MAX_URL)]


class JobRequest(Struct, forbid_unknown_fields=True):
    """A job to run. `null` for an optional field is the same as leaving it out."""

    inputs: Annotated[
        list[Raw] | None,
        Meta(description="Values for the first stage, each of which gets one output. At most `limits.inputs`."),
    ] = None
    files: Annotated[
        dict[str, bytes] | None, Meta(description="In place of `inputs`: files by name, in base64, in order.")
    ] = None
    params: Annotated[
        dict[str, Any] | None, Meta(description=f"Options for the predictors; at most {MAX_PARAMS} bytes.")
    ] = None
    function: Annotated[Function | None, Meta(description="`x` runs `predictor_x` in each stage that defines it.")] = (
        None
    )
    webhook: Annotated[
        Url | None, Meta(description="Where to post the job when it ends; its host must be in `webhook_hosts`.")
    ] = None
    priority: Annotated[
        Priority | None,
        Meta(description="A higher priority goes first. The default is 0, or 1 on `/predict`."),
    ] = None
    queue_timeout: Annotated[
        QueueTimeout | None,
        Meta(description="Seconds from submission after which an input that still waits is timed out; at most a year."),
    ] = None
    metadata: Annotated[
        dict[str, Any] | None,
        Meta(
            description=f"It comes back with the job, and reaches no predictor; at most {MAX_METADATA} bytes in JSON."
        ),
    ] = None


class Submission(Struct, frozen=True):
    inputs: Sequence[Raw | Upload]
    """Each input as UTF-8 JSON or as msgpack, known to decode. These are views that keep the whole body alive."""
    msgpack: bool
    priority: int | None
    queue_timeout: float | None
    size: int
    """Bytes in the body, once decompressed and in UTF-8."""
    params: bytes = b""
    """Encoded for the index; empty for none."""
    function: str | None = None
    webhook: str | None = None
    webhook_format: str = ""
    metadata: bytes | None = None
    """In JSON."""

    def drafts(self) -> list[str]:
        """The keys of its uploaded files. Discard them once the index has taken the job or refused it."""
        return [given.file.key for given in self.inputs if isinstance(given, Upload)]


def fingerprint(submission: Submission, files: Files) -> bytes:
    """A digest of the decoded content: format, compression, white space and key order make no difference.

    It decodes every input, so call it off the event loop for a large submission.
    """
    decode = msgspec.msgpack.decode if submission.msgpack else msgspec.json.decode
    params = decode_portable(submission.params) if submission.params else {}
    fields = [submission.priority, submission.queue_timeout, params, submission.function, submission.webhook]
    fields += [msgspec.json.decode(submission.metadata)] if submission.metadata else []
    digest = hashlib.sha256(_canonical(fields))
    for given in submission.inputs:
        if isinstance(given, Upload):
            with files.path(given.file.key).open("rb") as stream:
                digest.update(b"\xc1\xc1" + _canonical([given.name, hashlib.file_digest(stream, "sha256").digest()]))
        else:
            digest.update(_canonical(decode(given)))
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
