"""What a run has done, for its progress bar and its summary."""

import sys
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any, TypeVar

from tqdm import tqdm

from pipeline.cli.terminal import harmless

T = TypeVar("T")

_KINDS_SHOWN = 5
_IN_A_LOG = 30.0
"""Seconds between reports, where there is no terminal to draw on."""


def say(text: str) -> None:
    tqdm.write(text, sys.stderr)


def while_reading(rows: Iterable[T], label: str) -> Iterable[T]:
    return tqdm(rows, label, unit=" rows", unit_scale=True, delay=1, leave=False, disable=None)


class _LogBar(tqdm):  # type: ignore[type-arg]
    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        print(self, file=sys.stderr, flush=True)
        return True

    def close(self) -> None:
        self.disable = True


class Progress:
    def __init__(self) -> None:
        self.rows = 0
        self.failed = 0
        self.ran = 0
        self.seconds = 0.0
        self._kinds: Counter[tuple[str | None, str]] = Counter()
        self._firsts: dict[tuple[str | None, str], str] = {}
        self._bar: Any = None
        self._began = 0.0

    def count(self, number: int, error: dict[str, Any] | None) -> None:
        self.rows += 1
        if error is not None:
            kind = error["stage"], error["code"]
            self.failed += 1
            self._kinds[kind] += 1
            if kind not in self._firsts:
                self._firsts[kind] = f"row {number}: {harmless(error['message'].partition(chr(10))[0][:200])}"
            if self._bar is not None:
                self._bar.set_postfix_str(f"{self.failed:,} failed", refresh=False)

    def begin(self, done: int, total: int, *, shows: bool) -> None:
        self._began = time.monotonic()
        # Rows come a job at a time, so tqdm's usual average of the last few updates would leap about.
        settings: dict[str, Any] = {"initial": done, "total": total, "unit": " rows", "smoothing": 0, "miniters": 1}
        if shows and sys.stderr.isatty():
            self._bar = tqdm(dynamic_ncols=True, **settings)
        elif shows:
            self._bar = _LogBar(mininterval=_IN_A_LOG, maxinterval=2 * _IN_A_LOG, ncols=0, **settings)

    def advance(self) -> None:
        self.ran += 1
        if self._bar is not None:
            self._bar.update()

    def end(self) -> None:
        self.seconds = time.monotonic() - self._began
        if self._bar is not None:
            self._bar.close()

    def summary(self, output: str) -> str:
        lines = [f"{_rows(self.rows)} in {output}: {self.rows - self.failed:,} succeeded, {self.failed:,} failed."]
        if self.ran:
            took = f"{self.seconds:.1f} s" if self.seconds < 60 else tqdm.format_interval(self.seconds)
            before = f"; {self.rows - self.ran:,} were done before" if self.rows > self.ran else ""
            lines.append(f"Ran {_rows(self.ran)} in {took}, {self.ran / self.seconds:,.1f} a second{before}.")
        elif self.rows:
            lines.append("There was nothing left to run.")
        for (stage, code), count in self._kinds.most_common(_KINDS_SHOWN):
            lines.append(f"  {count:,} {code}{f' in {stage}' if stage else ''}, first at {self._firsts[stage, code]}")
        if self.failed:
            lines.append("To run the failed rows again, add --retry-failed.")
        return "\n".join(lines)


def _rows(count: int) -> str:
    return f"{count:,} row{'' if count == 1 else 's'}"
