"""What a child tells its supervisor. Each event is one line of JSON on a pipe."""

from typing import TypeAlias

from msgspec import Struct


class Ready(Struct, frozen=True, tag=True):
    summary: str = ""
    warmed_up: bool = False
    problem: str | None = None
    """What went wrong with the example."""
    sample: str | None = None
    """From the first stage, an example input in JSON."""
    sample_file: str | None = None
    """Or its path, if it is a file."""
    preview: str | None = None
    """The start of what the stage made of the example."""
    fits: int | None = None
    """From a probe: the largest call that fitted in memory."""


class Learnt(Struct, frozen=True, tag=True):
    profile: str


class Notice(Struct, frozen=True, tag=True):
    text: str
    source: str = ""
    """If it is not the child's own."""
    pipeline: str | None = None
    """From a process that serves them all: the one that it concerns."""


class Quitting(Struct, frozen=True, tag=True):
    reason: str
    """Words that can follow "the worker", such as "lost rank 1"."""
    error: str = ""
    """The message of the error that made it quit, if one did."""


class Drained(Struct, frozen=True, tag=True):
    """No caller is waiting for that pipeline any more, or from the gateway, no worker is connected to it."""

    pipeline: str


class Finished(Struct, frozen=True, tag=True):
    """The jobs that the pipeline had accepted have ended."""

    pipeline: str


class JobLines(Struct, frozen=True, tag=True):
    """For the job log: a JSON object on each line."""

    pipeline: str
    text: str


class Dismissed(Struct, frozen=True, tag=True):
    """The operator wants this worker to go."""


class WantsCompanion(Struct, frozen=True, tag=True):
    """The worker needs a process that commits and claims for it."""


Event: TypeAlias = Ready | Learnt | Notice | Quitting | Drained | Finished | JobLines | Dismissed | WantsCompanion
