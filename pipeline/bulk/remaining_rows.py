"""Compares the input with the lines that an earlier run wrote, to find the rows that have no result yet."""

import hashlib
from collections.abc import Iterator
from itertools import chain, islice, repeat

from msgspec.structs import replace

from pipeline.bulk import result_lines
from pipeline.bulk.input_source import InputSource
from pipeline.bulk.output_file import OutputFile, RunIdentity
from pipeline.bulk.progress import Display, Progress
from pipeline.bulk.reuse import Reuse
from pipeline.bulk.rows import Row
from pipeline.bulk.run_options import RunOptions


class RemainingRows:
    """The constructor reads all of the input and the lines, and changes neither."""

    def __init__(
        self, input: InputSource, output: OutputFile, options: RunOptions, display: Display, reuse: Reuse | None
    ) -> None:
        self._input = input
        self._output = output
        self._options = options
        self._reuse = reuse
        self.total = 0
        self.to_run = 0
        self.versions: set[bytes] = set()
        """Those of the rows that have succeeded."""
        before = output.identity()
        digest, so_far, has_bad_lines = self._compare_with_output(display, before.limit if before else None)
        self.identity = RunIdentity(digest, options.for_predictors, options.limit)
        if before is not None and before.rows != so_far and not options.retries:
            raise self._changed("If you only mended failed rows or added rows at the end, give --retry-failed")
        self.rewrites = options.retries and has_bad_lines
        self.path = output.draft if self.rewrites else output.path
        self.kept_size = 0
        """The bytes at the start of `path` that stay."""
        self.progress = Progress()
        self._count_kept_lines()
        if before is not None and self.is_done:
            self.identity = replace(self.identity, results=before.results)

    @property
    def is_done(self) -> bool:
        return self.progress.rows == self.total and not self.rewrites

    def after(self, done: int) -> Iterator[tuple[int, Row, bytes | None]]:
        """Each row past the first `done`, with any good line that it has in the old output or through `--reuse`."""
        earlier = chain(self._output.lines() if self.rewrites else (), repeat(b""))
        for number, (row, line) in islice(enumerate(zip(self._rows(), earlier, strict=False), 1), done, None):
            if line and result_lines.error_in(line) is None:
                yield number, row, line
            else:
                yield number, row, self._reuse.line_for(number, row) if self._reuse else None

    def _rows(self) -> Iterator[Row]:
        return islice(self._input.rows(), self._options.limit)

    def _compare_with_output(self, display: Display, earlier_limit: int | None) -> tuple[str, str, bool]:
        """Returns a digest of the rows, one of those within the earlier limit, and whether a line lacks its result."""
        digest, so_far, has_bad_lines, written = hashlib.sha256(), "", False, self._output.lines()
        for row in display.reading(self._rows()):
            self.total += 1
            digest.update(start := result_lines.opening(self.total, row))
            if self.total == earlier_limit:
                so_far = digest.hexdigest()
            if (line := next(written, None)) is None:
                self.to_run += not (self._reuse and self._reuse.line_for(self.total, row))
            elif result_lines.is_success(line, start):
                self.versions.add(result_lines.version_in(line))
            else:
                if result_lines.error_in(line) is None:
                    raise self._changed(f"Row {self.total} is not the one whose output is there")
                has_bad_lines = True
                self.to_run += self._options.retries and not (self._reuse and self._reuse.line_for(self.total, row))
        if next(written, None) is not None:
            raise self._changed(f"It has only {self.total:,} rows now")
        return digest.hexdigest(), so_far or digest.hexdigest(), has_bad_lines

    def _changed(self, how: str) -> Exception:
        return self._output.unusable(
            f"was begun on other rows: {self._input.path} has changed, or is read with other flags. {how}"
        )

    def _count_kept_lines(self) -> None:
        """The draft of an interrupted `--retry-failed` is kept up to the first line whose row has changed since."""
        if not self.rewrites:
            for number, line in enumerate(self._output.lines(), 1):
                self._keep(number, line)
            return
        for (number, row, good), line in zip(self.after(0), self._output.lines(self.path), strict=False):
            if not line.startswith(result_lines.opening(number, row)):
                break
            self._keep(number, line)
            self.to_run -= good is None

    def _keep(self, number: int, line: bytes) -> None:
        self.kept_size += len(line)
        self.progress.count(number, result_lines.error_in(line))
