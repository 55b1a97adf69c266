"""Moves a run's results between its lines and the packed file that the user has asked for."""

import contextlib
import itertools
from collections.abc import Iterator

from pipeline.bulk import packing, result_lines
from pipeline.bulk.input_source import InputSource
from pipeline.bulk.output_file import OutputFile, UnusableOutput, sync
from pipeline.bulk.rows import Row


def require_fit(output: OutputFile, input: InputSource) -> None:
    """What can be known before any row has run."""
    if output.packed_as != "parquet":
        return
    packing.require_pyarrow()
    from pipeline.bulk.parquet_output import OWN_COLUMNS

    if taken := set(input.keep) & set(OWN_COLUMNS):
        raise UnusableOutput(f"a Parquet output has a column {min(taken)!r} of its own, so --keep cannot copy one.")


def pack(output: OutputFile, input: InputSource, options: str) -> None:
    draft = output.path.with_name("packed.new")
    try:
        if output.packed_as == "gzip":
            packing.zip_lines(output.path, draft)
        else:
            from pipeline.bulk import parquet_output

            parquet_output.write(output.path, draft, options, input.keep, input.kept_columns())
        with draft.open("rb") as file:
            sync(file)
        input.require_unchanged()
        output.publish(draft)
    finally:
        draft.unlink(missing_ok=True)


def unpack(output: OutputFile, input: InputSource, options: str) -> None:
    """Gives a run that had ended its lines back, so that it can be checked, retried or extended as any other."""
    with contextlib.ExitStack() as stack, (draft := output.path.with_name("lines.new")).open("wb") as file:
        is_gzip = output.packed_as == "gzip"
        file.writelines(
            stack.enter_context(packing.unzipping(output.target)) if is_gzip else _lines(output, input, options)
        )
    draft.replace(output.path)


def _lines(output: OutputFile, input: InputSource, options: str) -> Iterator[bytes]:
    """Parquet has only a digest of each input. Where that differs, the line must not pass for its row's."""
    from pipeline.bulk import parquet_output

    other, results = Row("(another input)"), parquet_output.results_in(output.target)
    rows = itertools.chain(input.rows(), itertools.repeat(other))
    for number, (result, row) in enumerate(zip(results, rows, strict=False), 1):
        is_same = result.digest == result_lines.digest_of(row, options)
        yield result_lines.opening(number, row if is_same else other) + result.rest
