"""Counts what a run has done so far."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from pipeline.bulk.rows import Row

ErrorKind = tuple[str | None, str]
"""The stage and the code of an error."""


@dataclass
class Progress:
    rows: int = 0
    """The lines in the output, with those of earlier runs."""
    failed: int = 0
    ran: int = 0
    """The rows that this run has sent, in `seconds`."""
    seconds: float = 0.0
    was_stopped: bool = False
    """By `--max-failures`."""
    errors: Counter[ErrorKind] = field(default_factory=Counter)
    first_errors: dict[ErrorKind, tuple[int, str]] = field(default_factory=dict)
    """The row's number and the message."""

    def count(self, number: int, error: dict[str, Any] | None) -> None:
        self.rows += 1
        if error is not None:
            kind = error["stage"], error["code"]
            self.failed += 1
            self.errors[kind] += 1
            self.first_errors.setdefault(kind, (number, error["message"]))


class Display(Protocol):
    """Whoever starts a run shows its progress, because this package prints nothing."""

    def reading(self, rows: Iterable[Row]) -> Iterable[Row]:
        """Wraps the first pass over the input."""

    def warn(self, text: str) -> None: ...

    def begin(self, done: int, total: int) -> None:
        """Is called only if there is a row to run."""

    def advance(self, progress: Progress) -> None:
        """Is called when the line of a row that was run has been written."""
