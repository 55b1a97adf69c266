"""For `--reuse`: the results of an earlier output, found by their inputs. They lie on disk, so memory stays flat."""

import contextlib
import hashlib
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path

from pipeline.bulk import packing, result_lines
from pipeline.bulk.output_file import OutputFile
from pipeline.bulk.result_lines import Earlier
from pipeline.bulk.rows import BadFile, Row


class Reuse:
    def __init__(self, old: Path, options: str, is_current: Callable[[str], bool]) -> None:
        """An output with files is left out, since those lie beside the old one."""
        self._options = options
        self._table = sqlite3.connect("")
        self._table.execute("CREATE TABLE results (digest TEXT PRIMARY KEY, rest BLOB) WITHOUT ROWID")
        usable = (
            (own.digest, own.rest)
            for own in _results_in(old)
            if not (own.has_failed or own.has_nan) and b".files/" not in own.rest and is_current(own.version)
        )
        try:
            self._table.executemany("INSERT OR IGNORE INTO results VALUES (?, ?)", usable)
        except BaseException:
            self.close()
            raise

    def line_for(self, number: int, row: Row) -> bytes | None:
        digest = result_lines.digest_of(row, self._options)
        found = self._table.execute("SELECT rest FROM results WHERE digest = ?", (digest,)).fetchone()
        if not found or row.problem is not None:
            return None
        start = result_lines.opening(number, row)
        return None if result_lines.has_nan(start, row) else start + found[0]

    def close(self) -> None:
        self._table.close()


def _results_in(old: Path) -> Iterator[Earlier]:
    if packing.format_of(old) == "parquet" and old.is_file():
        packing.require_pyarrow()
        from pipeline.bulk import parquet_output

        yield from parquet_output.results_in(old)
        return
    output = OutputFile(old, is_read=True)
    identity, digest = output.identity(), hashlib.sha256()
    if identity is not None and identity.results and old.is_file():
        with packing.unzipping(old) if output.packed_as else old.open("rb") as lines, contextlib.suppress(ValueError):
            for line in lines:
                digest.update(line)
                yield result_lines.earlier_in(line, identity.options)
    if identity is None or identity.results != digest.hexdigest():
        raise BadFile(
            f"--reuse needs an output of a `pipeline run` that has ended, and {old} is none. It must be unchanged, and "
            f"if you move it, its hidden folder must become .{old.name}.run."
        )
