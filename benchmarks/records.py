"""What `metadata` and the job log cost, and `pipeline run` with Parquet and with `--reuse`."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import options, servers, trials, whole_file
from benchmarks.features import Row
from benchmarks.servers import OURS, ServerError
from benchmarks.workloads import NO_OP, scratch_copy

METADATA = {"request": "7f3c2a90-5d41-4e0b-9a57-1c8e6b2d4f10", "user": 4711}
COUNTING = """

def predictor(inputs, _predictor=predictor):
    with open("calls", "a") as file:
        file.write("." * len(inputs))
    return _predictor(inputs)
"""


def serving(repeats: int) -> list[Row]:
    with contextlib.ExitStack() as stack:
        folders = [stack.enter_context(scratch_copy(NO_OP)) for _ in range(2)]
        (folders[1] / "config.yaml").write_text("job_log: 0")
        plain, logging = (stack.enter_context(servers.ours(folder)) for folder in folders)
        dialect = dataclasses.replace(OURS, wrap=lambda value: {"inputs": [value], "metadata": METADATA})
        shares = trials.shares_of_first([plain, dataclasses.replace(plain, dialect=dialect), logging], NO_OP, repeats)
    return [
        ["No work, with `metadata`, against without", "%", shares[0], "98 or more"],
        ["No work, with every job logged, against none", "%", shares[1], "90 or more"],
    ]


def _texts(count: int, changed: int = 0) -> list[str]:
    return [
        f"Row {n}{'!' * (changed and n % changed == 0)}, of about the length of a short review." for n in range(count)
    ]


def parquet(repeats: int) -> list[Row]:
    rows: list[Row] = []
    with scratch_copy(NO_OP) as folder:
        for count in (100_000, 1_000_000):
            pq.write_table(pa.table({"text": (texts := _texts(count))}), folder.parent / "in.parquet")
            (folder.parent / "in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
            for format in ("jsonl", "parquet"):
                run = whole_file.run(
                    folder, folder.parent / f"in.{format}", output := folder.parent / f"{count}.{format}"
                )
                rows.append([f"{count:,} rows, {format} to {format}", "rows/s", count / run.seconds])
                rows.append(["The command's memory", "MB", run.own_mb])
            if pq.read_table(output)["output"].to_pylist() != texts:
                raise ServerError("the Parquet file has other outputs")
    return rows


def reuse(repeats: int) -> list[Row]:
    with scratch_copy(NO_OP) as folder:
        (last := folder / "predictor_3.py").write_text(last.read_text() + COUNTING)
        (folder / "example.py").unlink(missing_ok=True)
        source, old, new = (folder.parent / f"{name}.parquet" for name in ("in", "old", "new"))
        pq.write_table(pa.table({"text": _texts(100_000)}), source)
        whole_file.run(folder, source, old)
        (folder / "calls").unlink()
        pq.write_table(pa.table({"text": _texts(100_000, changed=100)}), source)
        whole_file.run(folder, source, new, "--reuse", str(old))
        return [
            ["100,000 rows, 1% changed: those that reach the model", "rows", (folder / "calls").stat().st_size, "1,000"]
        ]


PARTS = {part.__name__: part for part in (serving, parquet, reuse)}


def main(arguments: Sequence[str] | None = None) -> int:
    return options.run_parts("records", __doc__, PARTS, arguments)


if __name__ == "__main__":
    sys.exit(main())
