"""Decodes what the server sends back: a job's state, the events of its stream, and links to its files."""

import functools
import operator
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any, Literal, TypedDict
from urllib.parse import unquote

import msgspec
from msgspec import Struct

from pipeline.client.errors import InputError, JobFailed
from pipeline.core.errors import PipelineError
from pipeline.core.file_references import base_name, url_in
from pipeline.core.jobs import Status
from pipeline.core.stage_timings import Visit

_LINK = re.compile(r"/jobs/([\w-]+)/files/([0-9a-f]+)/([^/?#]+)$")


class Failure(Struct, frozen=True):
    index: int
    stage: str
    code: str
    message: str


class Progress(Struct, frozen=True):
    done: int
    total: int


class JobState(Struct, frozen=True):
    """A job, with the fields that the server gives it."""

    id: str
    status: Status
    outputs: list[Any] | None
    errors: list[Failure]
    progress: Progress
    created_at: datetime
    finished_at: datetime | None
    stages: list[Visit]
    queue_position: int | None = None
    names: list[str | None] | None = None
    large_integers: list[list[int | str]] | None = None
    metadata: dict[str, Any] | None = None
    versions: list[str] | None = None

    @property
    def has_ended(self) -> bool:
        return self.finished_at is not None

    def result(self) -> list[Any]:
        """The outputs of a job that has ended. Raises JobFailed unless it succeeded."""
        assert self.outputs is not None
        if self.status != "succeeded":
            errors = [InputError(error.index, error.stage, error.code, error.message) for error in self.errors]
            raise JobFailed(self.id, self.status, self.outputs, errors)
        return self.outputs


class Answer(Struct, frozen=True):
    """A job, with two facts about its outputs that are cheap to learn only before it is decoded."""

    job: JobState
    size: int
    may_have_files: bool


def answer_from(body: bytes, *, is_json: bool = False) -> Answer:
    try:
        job = msgspec.json.decode(body, type=JobState) if is_json else msgspec.msgpack.decode(body, type=JobState)
    except msgspec.DecodeError:
        raise PipelineError(f"expected a job, but the answer starts with {body[:60]!r}; check the URL.") from None
    for *path, last in job.large_integers or ():
        holder: Any = functools.reduce(operator.getitem, path, job.outputs)  # type: ignore[arg-type]
        holder[last] = int(holder[last])
    return Answer(job, len(body), b"/files/" in body)


class Event(Struct, frozen=True):
    """A chunk; or a reset, which voids the chunks so far of the same `index`, `part` and `stage`."""

    index: int
    part: tuple[int, ...]
    stage: str
    data: Any = None
    kind: Literal["chunk", "reset"] = "chunk"


class File(TypedDict):
    """How a file appears in an output or a chunk."""

    url: str
    content_type: str
    size: int


class FileLink(Struct, frozen=True):
    """The parts of a file's `url`. The rest is ignored, so that no output can send the API key to another host."""

    job: str
    key: str
    name: str


def link_of(file: File) -> FileLink:
    if (match := _LINK.search(url_in(file))) is None:
        raise TypeError(f"expected a file from an output, with `url`, `content_type` and `size`, but got {file!r:.80}")
    return FileLink(match[1], match[2], base_name(unquote(match[3])))


def files_in(output: Any) -> Iterator[Any]:
    """The files at any depth of an output, in order."""
    pending = [output]
    while pending:
        if _LINK.search(url_in(item := pending.pop())):
            yield item
        elif isinstance(item, dict | list):
            pending += reversed(item.values() if isinstance(item, dict) else item)
