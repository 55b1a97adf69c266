"""Outputs that cannot be appended to. A run writes lines in its hidden folder, and packs them when it has ended."""

import contextlib
import gzip
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pipeline.bulk.rows import BadFile


def format_of(path: Path) -> Literal["gzip", "parquet"] | None:
    name = path.name.lower()
    return "parquet" if name.endswith(".parquet") else "gzip" if name.endswith((".jsonl.gz", ".ndjson.gz")) else None


def require_pyarrow() -> None:
    """Call it before importing `parquet_reader` or `parquet_output`."""
    try:
        import pyarrow  # noqa: F401
    except ImportError:
        raise BadFile("Parquet needs pyarrow; install the extra `parquet`, or run: pip install pyarrow") from None


def zip_lines(lines: Path, target: Path) -> None:
    with lines.open("rb") as source, target.open("wb") as file, gzip.GzipFile("", "wb", 6, file) as packed:
        shutil.copyfileobj(source, packed)


@contextlib.contextmanager
def unzipping(path: Path) -> Iterator[gzip.GzipFile]:
    try:
        with gzip.open(path) as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error, FileNotFoundError) as error:
        raise BadFile(f"cannot read {path}: {error}.") from None
