"""`pipeline run`: its memory as the file grows, and its rate on the text workload as a share of the server's."""

import contextlib
import csv
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks import options, report, servers, trials
from benchmarks.processes import Tree
from benchmarks.report import progress, table
from benchmarks.servers import HOST, Command, ServerError
from benchmarks.workloads import NO_OP, TEXT, agrees, cases, scratch_copy

CALLERS = 64
TARGET = 0.9
WRK_SECONDS = 12

Row = list[object]


@dataclass(frozen=True)
class Run:
    seconds: float
    """From the command's start to its exit."""
    own_mb: float
    tree_mb: float


def write_table(path: Path, texts: Iterable[str]) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(itertools.chain([("id", "text")], enumerate(texts)))
    return path


def run(folder: Path, source: Path, output: Path, *where: str) -> Run:
    """Memory is the most seen: RSS for the command itself, and the usual measure for it with its stages."""
    words = ["run", *where, "--input", str(source), "--column", "text", "--output", str(output)]
    log, began = folder.parent / "run.log", time.perf_counter()
    process = servers.spawn(Command([sys.executable, "-m", "pipeline", *words]), folder, log)
    tree, own, whole = Tree([process.pid]), 0.0, 0.0
    try:
        while process.returncode is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                own = max(own, psutil.Process(process.pid).memory_info().rss / 1e6)
            whole = max(whole, tree.memory_mb())
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.25)
    finally:
        tree.kill()
    if process.returncode:
        raise ServerError(f"pipeline run exited with {process.returncode}:\n{log.read_text()[-2000:]}")
    return Run(time.perf_counter() - began, own, whole)


def verify(output: Path, expected: Iterable[Any]) -> None:
    with output.open("rb") as lines:
        for number, (line, wanted) in enumerate(itertools.zip_longest(lines, expected), 1):
            found = json.loads(line or "{}")
            if found.get("row") != number or not (found["output"] == wanted or agrees(found["output"], wanted)):
                raise ServerError(f"line {number} of the output is wrong: {line!r:.200}")
    output.unlink()


def memory(most: int) -> list[Row]:
    def texts(count: int) -> Iterable[str]:
        return (f"Row {number}, of about the length of a short review." for number in range(count))

    rows: list[Row] = []
    with scratch_copy(NO_OP) as folder:
        for count in (most // 10, most):
            progress(f"no-op, {count:,} rows")
            source, output = write_table(folder.parent / "rows.csv", texts(count)), folder.parent / "out.jsonl"
            first, again = run(folder, source, output), run(folder, source, output)
            verify(output, texts(count))
            name = f"{count:,} rows, no-op"
            rows += [
                [name, "rows/s", count / first.seconds],
                [f"{name}: the command's memory", "MB", first.own_mb],
                [f"{name}: with its stages", "MB", first.tree_mb],
                [f"{name}: checking them all before going on", "s", again.seconds],
            ]
    return rows


def share(seconds: int, repeats: int) -> list[Row]:
    """The command's time includes its start, and with no server the loading of the models."""
    rates: dict[str, list[float]] = {"server": [], "--url": [], "no server": []}
    with scratch_copy(TEXT) as folder, servers.ours(folder) as server:
        trials.warm_up(server, TEXT, CALLERS)
        for _ in range(repeats):
            rates["server"].append(trials.measure(server, TEXT, CALLERS, min(seconds, WRK_SECONDS)).jobs_per_second)
            chosen = list(itertools.islice(itertools.cycle(cases(TEXT)), int(rates["server"][-1] * seconds)))
            source = write_table(folder.parent / "rows.csv", (text for text, _ in chosen))
            for name, where in (("--url", ["--url", f"http://{HOST}:{server.port}"]), ("no server", [])):
                progress(f"text, {len(chosen):,} rows, {name}")
                rates[name].append(len(chosen) / run(folder, source, folder.parent / "out.jsonl", *where).seconds)
                verify(folder.parent / "out.jsonl", (output for _, output in chosen))
    served = statistics.median(rates.pop("server"))
    rows: list[Row] = [[f"Text: the server, with {CALLERS} callers", "rows/s", served]]
    for name, found in rates.items():
        rate = statistics.median(found)
        rows.append([f"Text: the command, {name}", "rows/s", report.spread(found)])
        rows.append([f"Text: that over the server's rate (target {TARGET:.0%})", "%", 100 * rate / served])
    return rows


def main(arguments: Sequence[str] | None = None) -> int:
    parser = options.parser("whole_file", __doc__)
    parser.add_argument("--rows", type=options.positive, default=1_000_000, help="default: %(default)s")
    parser.add_argument("--seconds", type=options.positive, default=60, help="of text (default: %(default)s)")
    parser.add_argument("--repeats", type=options.positive, default=3, help="default: %(default)s")
    flags = parser.parse_args(arguments)
    options.prepare_process()

    rows = [*memory(flags.rows), *share(flags.seconds, flags.repeats)]
    report.save(flags.name, table(["Figure", "Unit", "Measured"], rows, labels=2), rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
