"""Shows the progress bars and the summary of `pipeline run`."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from pipeline.bulk.progress import Progress
from pipeline.bulk.rows import Row
from pipeline.cli.terminal import escape_controls

_KINDS_SHOWN = 5
_IN_A_LOG = 30.0
"""Seconds between reports, where there is no terminal to draw on."""


def print_above_bars(text: str) -> None:
    tqdm.write(text, sys.stderr)


class _LogBar(tqdm):  # type: ignore[type-arg]
    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        print(self, file=sys.stderr, flush=True)
        return True

    def close(self) -> None:
        self.disable = True


class ProgressBars:
    def __init__(self, *, quiet: bool) -> None:
        self._quiet = quiet
        self._bar: Any = None

    def reading(self, rows: Iterable[Row]) -> Iterable[Row]:
        return tqdm(rows, "Reading", unit=" rows", unit_scale=True, delay=1, leave=False, disable=None)

    def warn(self, text: str) -> None:
        print_above_bars(f"Warning: {escape_controls(text)}")

    def begin(self, done: int, total: int) -> None:
        # Rows come a job at a time, so tqdm's usual average of the last few updates would leap about.
        settings: dict[str, Any] = {"initial": done, "total": total, "unit": " rows", "smoothing": 0, "miniters": 1}
        if self._quiet or sys.stderr.isatty():
            self._bar = tqdm(dynamic_ncols=True, disable=self._quiet, **settings)
        else:
            self._bar = _LogBar(mininterval=_IN_A_LOG, maxinterval=2 * _IN_A_LOG, ncols=0, **settings)

    def advance(self, progress: Progress) -> None:
        if progress.failed:
            self._bar.set_postfix_str(f"{progress.failed:,} failed", refresh=False)
        self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def summary(progress: Progress, output: str) -> str:
    rows, failed, ran, seconds = progress.rows, progress.failed, progress.ran, progress.seconds
    lines = [f"{_rows(rows)} in {output}: {rows - failed:,} succeeded, {failed:,} failed."]
    if ran:
        took = f"{seconds:.1f} s" if seconds < 60 else tqdm.format_interval(seconds)
        before = f"; {rows - ran:,} were done before" if rows > ran else ""
        lines.append(f"Ran {_rows(ran)} in {took}, {ran / seconds:,.1f} a second{before}.")
    elif rows:
        lines.append("There was nothing left to run.")
    for (stage, code), count in progress.errors.most_common(_KINDS_SHOWN):
        number, message = progress.first_errors[stage, code]
        start = escape_controls(message.partition("\n")[0][:200])
        lines.append(f"  {count:,} {code}{f' in {stage}' if stage else ''}, first at row {number}: {start}")
    if progress.was_stopped:
        lines.append("Stopped early, as --max-failures asks. The same command goes on from here.")
    if failed:
        lines.append("To run the failed rows again, add --retry-failed.")
    return "\n".join(lines)


def _rows(count: int) -> str:
    return f"{count:,} row{'' if count == 1 else 's'}"
