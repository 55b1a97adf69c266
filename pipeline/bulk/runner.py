"""Runs the rows that have no result yet, and appends their lines to the output."""

import contextlib
import hashlib
import math
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

from pipeline.bulk import packed_output, result_lines
from pipeline.bulk.destination import Destination
from pipeline.bulk.downloads import download_files
from pipeline.bulk.input_source import InputSource
from pipeline.bulk.output_file import OutputFile
from pipeline.bulk.progress import Display, Progress
from pipeline.bulk.remaining_rows import RemainingRows
from pipeline.bulk.reuse import Reuse
from pipeline.bulk.rows import Row
from pipeline.bulk.run_options import RunOptions
from pipeline.bulk.sent_jobs import SentJobs
from pipeline.client.errors import InputError
from pipeline.client.map_rows import Outcome, map_rows
from pipeline.client.synchronous import BaseClient

_CHECK_INPUT_EVERY = 0.5


def run_file(
    input: InputSource, output: OutputFile, destination: Destination, options: RunOptions, display: Display
) -> Progress:
    given = options.for_predictors
    packed_output.require_fit(output, input)
    with output.locked(), contextlib.ExitStack() as stack:
        if (before := output.identity()) is not None and before.options != given:
            raise output.unusable(f"was begun with other --params or another --function: {before.options}")
        if before is not None and options.limit is not None and options.limit < (before.limit or math.inf):
            raise output.unusable(f"was begun with {f'--limit {before.limit}' if before.limit else 'no --limit'}")
        if reuse := Reuse(options.reuse, given, destination.is_current) if options.reuse else None:
            stack.callback(reuse.close)
        with contextlib.ExitStack() as unless_changed:
            if has_ended := before is not None and output.target.exists() and not output.path.exists():
                packed_output.unpack(output, input, given)
                unless_changed.callback(output.path.unlink)
            remaining = RemainingRows(input, output, options, display, reuse)
            if has_ended and remaining.is_done:
                return remaining.progress
            unless_changed.pop_all()
        _Run(input, output, remaining, destination, options, display).run()
        if not remaining.progress.was_stopped:
            output.note_end()
            if output.packed_as:
                packed_output.pack(output, input, given)
            output.forget_jobs()
    return remaining.progress


class _Run:
    def __init__(
        self,
        input: InputSource,
        output: OutputFile,
        remaining: RemainingRows,
        destination: Destination,
        options: RunOptions,
        display: Display,
    ) -> None:
        self._input = input
        self._output = output
        self._remaining = remaining
        self._destination = destination
        self._options = options
        self._display = display

    def run(self) -> None:
        """The stages are loaded only if there is a row to run."""
        output, remaining, progress, failures = self._output, self._remaining, self._remaining.progress, 0
        if remaining.to_run:
            self._warn_of_other_versions()
        with contextlib.ExitStack() as stack:
            states = output.unwritten / "states"
            client = stack.enter_context(self._destination.open(states)) if remaining.to_run else None
            if not remaining.rewrites:
                output.write_identity(remaining.identity)
            file = stack.enter_context(output.appending(remaining.path, remaining.kept_size))
            began = time.monotonic()
            if client is not None:
                self._display.begin(remaining.total - remaining.to_run, remaining.total)
            for number, line, was_run in stack.enter_context(contextlib.closing(self._lines(client))):
                file.write(line)
                file.flush()
                progress.count(number, error := result_lines.error_in(line))
                if was_run:
                    progress.ran += 1
                    self._display.advance(progress)
                if error and (failures := failures + 1) == self._options.max_failures and number < remaining.total:
                    progress.was_stopped = True
                    break
            progress.seconds = time.monotonic() - began
        if remaining.rewrites and not progress.was_stopped:
            output.adopt_draft()
            output.write_identity(remaining.identity)

    def _warn_of_other_versions(self) -> None:
        versions = sorted(version.decode() for version in self._remaining.versions if version)
        if others := [version for version in versions if not self._destination.is_current(version)]:
            self._display.warn(
                f"{self._output.name} has rows of version {', '.join(others[:3])}, but the rest will have "
                f"{'+'.join(self._destination.versions) or 'another'}. Their outputs may not belong together; "
                "for one version, stop, and name another --output."
            )

    def _lines(self, client: BaseClient | None) -> Generator[tuple[int, bytes, bool], None, None]:
        """The input is read twice, once ahead for the pipeline, so that no run of rows has to wait in memory."""
        done, checked_at = self._remaining.progress.rows, 0.0
        if done == self._remaining.total:
            return
        outcomes = self._outcomes(client, done) if client else None
        for number, row, good in self._remaining.after(done):
            if good is None:
                assert client is not None and outcomes is not None
                if (outcome := outcomes(number)) is None or time.monotonic() - checked_at > _CHECK_INPUT_EVERY:
                    self._input.require_unchanged()
                    checked_at = time.monotonic()
                assert outcome is not None, "both passes read the same rows"
                yield number, self._line(client, number, row, *outcome), True
            else:
                yield number, good, False
        self._input.require_unchanged()

    def _outcomes(self, client: BaseClient, done: int) -> Callable[[int], Outcome | None]:
        """What it returns must be asked for each row that has no good line, in order."""
        identity = self._remaining.identity
        name = hashlib.sha256(f"{identity.rows}{identity.options}{self._remaining.rewrites}".encode()).hexdigest()[:16]
        sent, numbers = SentJobs(self._output.unwritten / f"sent-{name}"), dict[int, int]()
        collected = sent.collect(client, done, self._destination.is_current)

        def inputs() -> Iterator[Any]:
            wanted = (own for own in self._remaining.after(done) if own[2] is None and own[0] not in collected)
            for index, (number, row, _) in enumerate(wanted):
                numbers[index] = number
                yield self._value(row)

        def note(id: str, indexes: list[int]) -> None:
            sent.note(id, [numbers[index] for index in indexes])

        fresh = enumerate(map_rows(client, inputs(), self._options.job, note))

        def outcome_of(number: int) -> Outcome | None:
            if number in collected:
                return collected[number]
            index, outcome = next(fresh, (-1, None))
            numbers.pop(index, None)
            return outcome

        return outcome_of

    def _value(self, row: Row) -> Any:
        if row.problem is not None:
            return InputError(0, None, "bad_row", row.problem)
        return Path(row.path) if row.path else row.input

    def _line(self, client: BaseClient, number: int, row: Row, output: Any, version: str) -> bytes:
        start = result_lines.opening(number, row)
        has_nan = result_lines.has_nan(start, row)
        line = result_lines.line_of(start, output, version, has_nan=has_nan)
        if line.find(b"/files/", len(start)) < 0:
            return line
        download_files(client, output, self._output, number)
        return result_lines.line_of(start, output, version, has_nan=has_nan)
