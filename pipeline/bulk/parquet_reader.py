"""Reads the rows of a Parquet file, a few megabytes at a time."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.bulk.rows import BadFile, ReadOptions, Row, listed, positions_of, suggestion

_BYTES_AT_ONCE = 2_000_000
_MOST_ROWS = 8192


class ParquetReader:
    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._path = path
        with opened(path) as file:
            self._schema = file.schema_arrow
        own = [name for name in self._schema.names if not name.startswith("__index_level_")]  # Those of pandas.
        self._sent = [self._named(name) for name in options.columns] or own
        self._kept = {name: self._named(name) for name in options.keep}
        each = f"the column {self._sent[0]!r}" if len(self._sent) == 1 else f"an object with {listed(self._sent)}"
        self.description = f"Parquet; each input is {each}"
        if not self._sent:
            raise BadFile(f"{path} has no columns.")

    def rows(self) -> Iterator[Row]:
        for batch in batches(self._path, [*self._sent, *self._kept.values()]):
            cells = {name: self._cells(batch, name) for name in batch.schema.names}
            inputs = (
                cells[self._sent[0]] if len(self._sent) == 1 else _objects({name: cells[name] for name in self._sent})
            )
            kept = _objects({name: cells[own] for name, own in self._kept.items()}) if self._kept else ()
            yield from map(Row, inputs, itertools.repeat(None), kept or itertools.repeat(None))

    def kept_columns(self) -> Iterator[pa.Table]:
        """With their own types. The first table is empty."""
        columns = list(self._kept.values())
        for batch in itertools.chain([self._schema.empty_table()], batches(self._path, columns) if columns else ()):
            yield pa.table({name: batch[own] for name, own in self._kept.items()})

    def _cells(self, batch: pa.RecordBatch, name: str) -> list[Any]:
        """Times and decimals become text, which loses none of their digits."""
        column = batch[name]
        try:
            cells: list[Any] = column.cast(_with_text(column.type)).to_pylist()
        except (pa.ArrowException, ValueError, OverflowError) as error:
            raise BadFile(f"the column {name!r} of {self._path} cannot be read: {error}.") from None
        return cells

    def _named(self, wanted: str) -> str:
        names: list[str] = self._schema.names
        if len(found := positions_of(wanted, names)) > 1:
            raise BadFile(f"{self._path} has several columns named {wanted!r}.")
        if not found:
            raise BadFile(f"{self._path} has no column {wanted!r}, only {listed(names)}.{suggestion(wanted, names)}")
        return names[found[0]]


@contextlib.contextmanager
def opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with path.open("rb") as stream:
            yield pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise BadFile(f"cannot read {path} as Parquet; it may be damaged or cut short: {error}") from None


def batches(path: Path, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    done = 0
    with opened(path) as file:
        for group in range(file.num_row_groups):
            facts = file.metadata.row_group(group)
            rows = max(1, min(_MOST_ROWS, _BYTES_AT_ONCE * facts.num_rows // max(1, facts.total_byte_size)))
            try:
                for batch in file.iter_batches(rows, [group], list(dict.fromkeys(columns)), use_threads=False):
                    done += batch.num_rows
                    yield batch
            except (pa.ArrowException, OSError) as error:
                raise BadFile(f"{path} is damaged at or after row {done + 1:,}: {error}") from None


def _with_text(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_text(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_with_text(kind.key_type), _with_text(kind.item_type))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.large_list(_with_text(kind.value_type))
    return pa.string() if pa.types.is_temporal(kind) or pa.types.is_decimal(kind) else kind


def _objects(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
