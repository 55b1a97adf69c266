"""Finds the rows that have no result yet, runs them, and appends their lines to the output."""

import contextlib
import hashlib
import math
import time
import unicodedata
from collections.abc import Callable, Generator, Iterator
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from pipeline.bulk import packed_output, result_lines
from pipeline.bulk.destination import Destination
from pipeline.bulk.input_source import InputSource
from pipeline.bulk.output_file import OutputFile, RunIdentity
from pipeline.bulk.progress import Display, Progress
from pipeline.bulk.reuse import Reuse
from pipeline.bulk.rows import Row
from pipeline.bulk.sent_jobs import SentJobs
from pipeline.client.errors import InputError
from pipeline.client.map_rows import Outcome, map_rows
from pipeline.client.request_encoding import MapOptions
from pipeline.client.results import files_in, link_of
from pipeline.client.synchronous import BaseClient

_CHECK_INPUT_EVERY = 0.5


class RunOptions(Struct, frozen=True):
    job: MapOptions
    retries: bool = False
    limit: int | None = None
    max_failures: int | None = None
    reuse: Path | None = None

    @property
    def for_predictors(self) -> str:
        return msgspec.json.encode([self.job.get("params") or {}, self.job.get("function")], order="sorted").decode()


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
            run = _Run(input, output, destination, options, display, reuse)
            if has_ended and run.is_done:
                return run.progress
            unless_changed.pop_all()
        run.run()
        if not run.progress.was_stopped:
            output.note_end()
            if output.packed_as:
                packed_output.pack(output, input, given)
            output.forget_jobs()
    return run.progress


class _Run:
    """The constructor reads all of the input and the lines, and changes neither."""

    def __init__(
        self,
        input: InputSource,
        output: OutputFile,
        destination: Destination,
        options: RunOptions,
        display: Display,
        reuse: Reuse | None,
    ) -> None:
        self._input = input
        self._output = output
        self._destination = destination
        self._options = options
        self._display = display
        self._reuse = reuse
        self.total = 0
        self._to_run = 0
        self._versions: set[bytes] = set()
        before = output.identity()
        digest, so_far, has_bad_lines = self._compare_with_output(before.limit if before else None)
        self._identity = RunIdentity(digest, options.for_predictors, options.limit)
        if before is not None and before.rows != so_far and not options.retries:
            raise self._changed("If you only mended failed rows or added rows at the end, give --retry-failed")
        self._rewrites = options.retries and has_bad_lines
        self._path = output.draft if self._rewrites else output.path
        self._size = 0
        self.progress = Progress()
        self._count_kept_lines()
        if before is not None and self.is_done:
            self._identity = replace(self._identity, results=before.results)

    @property
    def is_done(self) -> bool:
        return self.progress.rows == self.total and not self._rewrites

    def run(self) -> None:
        """The stages are loaded only if there is a row to run."""
        output, progress, failures = self._output, self.progress, 0
        if self._to_run:
            self._warn_of_other_versions()
        with contextlib.ExitStack() as stack:
            client = stack.enter_context(self._destination.open(output.unwritten / "states")) if self._to_run else None
            if not self._rewrites:
                output.write_identity(self._identity)
            file = stack.enter_context(output.appending(self._path, self._size))
            began = time.monotonic()
            if client is not None:
                self._display.begin(self.total - self._to_run, self.total)
            for number, line, was_run in stack.enter_context(contextlib.closing(self._lines(client))):
                file.write(line)
                file.flush()
                progress.count(number, error := result_lines.error_in(line))
                if was_run:
                    progress.ran += 1
                    self._display.advance(progress)
                if error and (failures := failures + 1) == self._options.max_failures and number < self.total:
                    progress.was_stopped = True
                    break
            progress.seconds = time.monotonic() - began
        if self._rewrites and not progress.was_stopped:
            output.adopt_draft()
            output.write_identity(self._identity)

    def _rows(self) -> Iterator[Row]:
        return islice(self._input.rows(), self._options.limit)

    def _compare_with_output(self, earlier_limit: int | None) -> tuple[str, str, bool]:
        """Returns a digest of the rows, one of those within the earlier limit, and whether a line lacks its result."""
        digest, so_far, has_bad_lines, written = hashlib.sha256(), "", False, self._output.lines()
        for row in self._display.reading(self._rows()):
            self.total += 1
            digest.update(start := result_lines.opening(self.total, row))
            if self.total == earlier_limit:
                so_far = digest.hexdigest()
            if (line := next(written, None)) is None:
                self._to_run += not (self._reuse and self._reuse.line_for(self.total, row))
            elif result_lines.is_success(line, start):
                self._versions.add(result_lines.version_in(line))
            else:
                if result_lines.error_in(line) is None:
                    raise self._changed(f"Row {self.total} is not the one whose output is there")
                has_bad_lines = True
                self._to_run += self._options.retries and not (self._reuse and self._reuse.line_for(self.total, row))
        if next(written, None) is not None:
            raise self._changed(f"It has only {self.total:,} rows now")
        return digest.hexdigest(), so_far or digest.hexdigest(), has_bad_lines

    def _warn_of_other_versions(self) -> None:
        versions = sorted(version.decode() for version in self._versions if version)
        if others := [version for version in versions if not self._destination.is_current(version)]:
            self._display.warn(
                f"{self._output.name} has rows of version {', '.join(others[:3])}, but the rest will have "
                f"{'+'.join(self._destination.versions) or 'another'}. Their outputs may not belong together; "
                "for one version, stop, and name another --output."
            )

    def _changed(self, how: str) -> Exception:
        return self._output.unusable(
            f"was begun on other rows: {self._input.path} has changed, or is read with other flags. {how}"
        )

    def _count_kept_lines(self) -> None:
        """The draft of an interrupted `--retry-failed` is kept up to the first line whose row has changed since."""
        if not self._rewrites:
            for number, line in enumerate(self._output.lines(), 1):
                self._keep(number, line)
            return
        for (number, row, good), line in zip(self._remaining_rows(), self._output.lines(self._path), strict=False):
            if not line.startswith(result_lines.opening(number, row)):
                break
            self._keep(number, line)
            self._to_run -= good is None

    def _keep(self, number: int, line: bytes) -> None:
        self._size += len(line)
        self.progress.count(number, result_lines.error_in(line))

    def _remaining_rows(self, done: int = 0) -> Iterator[tuple[int, Row, bytes | None]]:
        """Each row that has no line yet, with the good line that it has in the output that is being rewritten."""
        earlier = chain(self._output.lines() if self._rewrites else (), repeat(b""))
        for number, (row, line) in islice(enumerate(zip(self._rows(), earlier, strict=False), 1), done, None):
            if line and result_lines.error_in(line) is None:
                yield number, row, line
            else:
                yield number, row, self._reuse.line_for(number, row) if self._reuse else None

    def _lines(self, client: BaseClient | None) -> Generator[tuple[int, bytes, bool], None, None]:
        """The input is read twice, once ahead for the pipeline, so that no run of rows has to wait in memory."""
        done, checked_at = self.progress.rows, 0.0
        if done == self.total:
            return
        outcomes = self._outcomes(client, done) if client else None
        for number, row, good in self._remaining_rows(done):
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
        name = hashlib.sha256(f"{self._identity.rows}{self._identity.options}{self._rewrites}".encode()).hexdigest()[
            :16
        ]
        sent, numbers = SentJobs(self._output.unwritten / f"sent-{name}"), dict[int, int]()
        collected = sent.collect(client, done, self._destination.is_current)

        def inputs() -> Iterator[Any]:
            wanted = (own for own in self._remaining_rows(done) if own[2] is None and own[0] not in collected)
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
        names: set[str] = set()
        for position, file in enumerate(files_in(output), 1):
            name = link_of(file).name
            while _folded(name) in names:
                name = f"{position}-{name}"
            names.add(_folded(name))
            path = client.download(file, self._output.folder_for(number) / name)
            del file["url"]
            file["path"] = str(path.relative_to(self._output.target.parent))
        return result_lines.line_of(start, output, version, has_nan=has_nan)


def _folded(name: str) -> str:
    """On macOS, names that differ only in case or in how an accent is encoded are one file."""
    return unicodedata.normalize("NFD", name).casefold()
