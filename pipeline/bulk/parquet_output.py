"""Packs the lines of a finished run into Parquet, and reads such a file back. It makes two passes, in flat memory."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import Raw, Struct

from pipeline.bulk import parquet_reader, result_lines
from pipeline.bulk.result_lines import Earlier
from pipeline.bulk.rows import BadFile

OWN_COLUMNS = ("row", "output", "error", "version", "input_digest")

_BYTES_AT_ONCE = 4_000_000
_SHORTEST_VECTOR = 32
_MOST_FIELDS = 2000
_NAN = "!"
_ERROR = pa.struct({"stage": pa.string(), "code": pa.string(), "message": pa.string()})
_NO_TYPE = (pa.ArrowException, OverflowError, ValueError, TypeError)


class _Values(Struct, gc=False):
    row: int
    output: Any = None
    keep: dict[str, Any] = {}


class _Line(_Values, gc=False):
    input: Raw = Raw()
    sha256: str = ""
    error: dict[str, Any] | None = None
    version: str | None = None
    has_nan: bool = False


def write(lines: Path, target: Path, options: str, keep: Sequence[str], kept: Iterator[pa.Table] | None) -> None:
    """`kept` has the kept columns of an input that is Parquet itself."""
    waiting = None if kept is None else next(kept)
    types = _types_in(lines, keep if kept is None else ())
    columns = {"row": pa.int64()} | {name: types[name] if waiting is None else waiting[name].type for name in keep}
    columns |= {"output": types["output"], "error": _ERROR, "version": pa.string(), "input_digest": pa.string()}
    schema = pa.schema(columns)
    with target.open("wb") as file, pq.ParquetWriter(file, schema, use_dictionary=["version", *keep]) as writer:
        for rows in _pieces(lines, _Line):
            values = {name: _array(lines, rows, name, kind) for name, kind in types.items()}
            while kept is not None and waiting is not None and keep and waiting.num_rows < len(rows):
                waiting = pa.concat_tables([waiting, next(kept)])
            if waiting is not None and keep:
                values |= {name: waiting[name][: len(rows)] for name in keep}
                waiting = waiting[len(rows) :]
            values |= {
                "row": [own.row for own in rows],
                "error": [own.error for own in rows],
                "version": [own.version for own in rows],
                "input_digest": [
                    result_lines.digest(own.input, own.sha256, options) + _NAN * own.has_nan for own in rows
                ],
            }
            writer.write_table(pa.table(values, schema))


def results_in(path: Path) -> Iterator[Earlier]:
    with parquet_reader.opened(path) as file:
        if lacking := set(OWN_COLUMNS) - set(file.schema_arrow.names):
            raise BadFile(f"{path} was not written by `pipeline run`: it has no column {min(lacking)!r}.")
    for batch in parquet_reader.batches(path, OWN_COLUMNS[1:]):
        for output, error, version, digest in zip(*[batch[name].to_pylist() for name in OWN_COLUMNS[1:]], strict=True):
            rest = result_lines.rest_of(output, error, version or "", has_nan := digest.endswith(_NAN))
            yield Earlier(digest.removesuffix(_NAN), rest, error is not None, version or "", has_nan)


def _pieces(lines: Path, kind: Any) -> Iterator[list[Any]]:
    decode = msgspec.json.Decoder(kind).decode
    with lines.open("rb") as file:
        while some := file.readlines(_BYTES_AT_ONCE):
            yield list(map(decode, some))


def _cells(rows: Sequence[_Values], name: str) -> list[Any]:
    return [own.output for own in rows] if name == "output" else [own.keep.get(name) for own in rows]


def _array(lines: Path, rows: Sequence[_Values], name: str, kind: pa.DataType) -> pa.Array:
    with contextlib.suppress(*_NO_TYPE):
        return pa.array(_cells(rows, name), kind)
    try:  # A whole number in a vector is rounded as the others are.
        return pa.array(_cells(rows, name)).cast(kind, safe=False)
    except _NO_TYPE as error:
        raise _no_type(lines, name, f"one of rows {rows[0].row:,} to {rows[-1].row:,} is no {kind} ({error})") from None


def _types_in(lines: Path, keep: Sequence[str]) -> dict[str, pa.DataType]:
    types = dict.fromkeys(["output", *keep], pa.null())
    for rows in _pieces(lines, _Values):
        for name, so_far in types.items():
            cells = _cells(rows, name)
            try:
                types[name] = _widened(so_far, cells)
            except _NO_TYPE:
                at, error = _first_misfit(so_far, cells)
                raise _no_type(lines, name, f"row {rows[at].row:,} does not fit the rows before it ({error})") from None
    for name, kind in types.items():
        if "struct<>" in str(kind):
            raise _no_type(lines, name, "Parquet cannot hold an object that is empty in every row")
    return types


def _widened(so_far: pa.DataType, cells: list[Any]) -> pa.DataType:
    if {bool, float} <= set(map(type, cells)):
        raise TypeError("there are both numbers and booleans")
    fields = [pa.schema({"": kind}) for kind in (so_far, _narrowed(pa.array(cells)))]
    return pa.unify_schemas(fields, promote_options="permissive").types[0]


def _narrowed(array: pa.Array) -> pa.DataType:
    """A list of floats is stored as float32, unless it is too short for an embedding and would lose digits."""
    if pa.types.is_struct(kind := array.type):
        if kind.num_fields > _MOST_FIELDS:
            raise ValueError(f"the objects have over {_MOST_FIELDS} different keys")
        return pa.struct({field.name: _narrowed(own) for field, own in zip(kind, array.flatten(), strict=True)})
    if not pa.types.is_list(kind):
        return kind
    items = array.flatten()
    if items.type != pa.float64():
        return pa.list_(_narrowed(items))
    is_vector = len(items) >= _SHORTEST_VECTOR * (len(array) - array.null_count)
    return pa.list_(pa.float32()) if is_vector or items.cast(pa.float32()).cast(items.type) == items else kind


def _first_misfit(so_far: pa.DataType, cells: list[Any]) -> tuple[int, Exception | None]:
    fitting, too_many, cause = 0, len(cells) + 1, None
    while too_many - fitting > 1:
        try:
            _widened(so_far, cells[: (middle := (fitting + too_many) // 2)])
            fitting = middle
        except _NO_TYPE as error:
            too_many, cause = middle, error
    return fitting, cause


def _no_type(lines: Path, name: str, why: str) -> BadFile:
    return BadFile(
        f"the column {name!r} fits no one type in Parquet: {why}. Every result is kept, as JSON, in {lines}."
    )
