"""Chooses the reader for `--input`, and reads a folder of files."""

import fnmatch
import functools
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from pipeline.bulk import packing
from pipeline.bulk.json_reader import JsonReader
from pipeline.bulk.manifest_reader import ManifestReader, row_of_file
from pipeline.bulk.rows import BadFile, Reader, ReadOptions, Row
from pipeline.bulk.table_reader import TableReader
from pipeline.bulk.text_lines import LineReader, TextFile, printable

FORMATS = ("csv", "tsv", "json", "jsonl", "parquet", "lines")

_BY_SUFFIX = {".tab": "tsv", ".ndjson": "jsonl", ".txt": "lines", ".text": "lines", ".log": "lines", "": "lines"}
_HIDDEN_OR_SYSTEM_FILE = re.compile(r"\..*|~\$.*|thumbs\.db|desktop\.ini|__macosx", re.IGNORECASE | re.DOTALL)
_UNREADABLE = (OSError, EOFError, zlib.error, UnicodeError)


class InputSource:
    """The rows of a file or a folder. `ours` are the paths that the run itself writes."""

    def __init__(self, path: Path, options: ReadOptions, ours: Collection[Path]) -> None:
        self.path = path
        self.keep = tuple(dict.fromkeys(options.keep))
        try:
            self._size_and_time = self._stat()
            self._reader = _FolderReader(path, options, ours) if path.is_dir() else _reader_of(path, options)
            self.kept_columns: Callable[[], Iterator[Any] | None] = getattr(self._reader, "kept_columns", lambda: None)
            """Gives those of a Parquet file, in its own types."""
            if options.files_in is not None:
                self._reader = ManifestReader(self._reader, options.files_in)
        except _UNREADABLE as error:
            raise self._explained(error) from None
        self.description = self._reader.description

    def rows(self) -> Iterator[Row]:
        try:
            yield from self._reader.rows()
        except _UNREADABLE as error:
            raise self._explained(error) from None

    def require_unchanged(self) -> None:
        if not self.path.exists() or self._stat() != self._size_and_time:
            raise BadFile(f"{self.path} was changed during the run. Put it back as it was, or start again.")

    def _stat(self) -> tuple[int, int] | None:
        status = self.path.stat()
        return None if self.path.is_dir() else (status.st_size, status.st_mtime_ns)

    def _explained(self, error: Exception) -> BadFile:
        if isinstance(error, OSError) and error.strerror:
            return BadFile(f"cannot read {error.filename or self.path}: {error.strerror}.")
        return BadFile(f"cannot read {self.path}, which may be cut short or in another --encoding: {error}.")


def _reader_of(path: Path, options: ReadOptions) -> Reader:
    if not path.is_file():
        raise BadFile(f"{path} is a pipe or a device, and the input is read more than once; save it to a file first.")
    _refuse(options, ["glob"], f"{path} is no folder")
    if (options.format or packing.format_of(path)) == "parquet":
        _refuse(options, ["encoding", "delimiter", "header_line", "quotes"], f"{path} is read as Parquet")
        packing.require_pyarrow()
        from pipeline.bulk.parquet_reader import ParquetReader

        return ParquetReader(path, options)
    text = TextFile(path, options.encoding, options.max_row)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    format = options.format or _BY_SUFFIX.get(suffix, suffix[1:])
    has_cells = options.columns or options.keep or options.delimiter or options.header_line is not None
    if options.format is None and has_cells and format not in FORMATS[:-1]:
        format = "json" if next(text.lines(), "").lstrip()[:1] in ("{", "[") else "tsv"
    if format in ("csv", "tsv"):
        return TableReader(text, options, "\t" if format == "tsv" else ",")
    if format in ("json", "jsonl"):
        _refuse(options, ["delimiter", "header_line", "quotes"], f"{path} is read as JSON")
        return JsonReader(text, options, named_as_lines=format == "jsonl")
    if format == "lines":
        _refuse(options, ["columns", "keep", "delimiter", "header_line", "quotes"], f"{path} is read as plain lines")
        return LineReader(text)
    raise BadFile(f"the name of {path} does not say what is in it; give --format, one of {', '.join(FORMATS)}.")


def _refuse(options: ReadOptions, names: list[str], because: str) -> None:
    for name in names:
        if getattr(options, name) not in (None, ()):
            flag = {"columns": "column", "header_line": "header-line or --no-header"}.get(name, name)
            raise BadFile(f"{because}, so it takes no --{flag.replace('_', '-')}.")


class _FolderReader:
    def __init__(self, path: Path, options: ReadOptions, ours: Collection[Path]) -> None:
        _refuse(options, [name for name in ReadOptions.__struct_fields__ if name != "glob"], f"{path} is a folder")
        self._path = path
        self._ours = {os.path.realpath(one) for one in ours}
        self._glob = (options.glob or "*").lower().removeprefix("**/")
        self._names = list(self._walk(os.path.realpath(path), "", frozenset()))
        self._cached_row = functools.cache(self._row)  # The rows are read several times, and must agree each time.
        self.description = "a folder; each input is a file"
        if options.glob and not self._names:
            raise BadFile(f"no file in {path} matches --glob {options.glob!r}.")

    def rows(self) -> Iterator[Row]:
        return map(self._cached_row, self._names)

    def _walk(self, folder: str, prefix: str, above: frozenset[str]) -> Iterator[str]:
        for name in sorted(os.listdir(folder), key=_natural):
            real = os.path.realpath(os.path.join(folder, name))
            if _HIDDEN_OR_SYSTEM_FILE.fullmatch(name) or real in self._ours or real in above or real == folder:
                continue
            if os.path.isdir(real):
                yield from self._walk(real, f"{prefix}{name}/", above | {folder})
            elif any(fnmatch.fnmatchcase(one.lower(), self._glob) for one in (name, prefix + name)):
                yield prefix + name

    def _row(self, name: str) -> Row:
        if (shown := printable(name)) != name:
            return Row(shown, "its name is not UTF-8 text; rename it")
        if not (self._path / name).is_file():
            return Row(name, "it is a broken link, a pipe or a device")
        return row_of_file(name, self._path / name)


def _natural(name: str) -> tuple[list[str | int], str]:
    """page2 comes before page10."""
    return [int(run) if at % 2 else run for at, run in enumerate(re.split(r"([0-9]+)", name.casefold()))], name
