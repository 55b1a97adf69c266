"""What every benchmark writes: progress, Markdown tables, and JSON that says where it was measured."""

import datetime
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import psutil

from benchmarks.peers.install import pins
from benchmarks.places import REPOSITORY, RESULTS

COLOURS = {
    "ours": "#0072b2",
    "ours-power": "#56b4e9",
    "bare": "#999999",
    "mosec": "#e69f00",
    "litserve": "#009e73",
    "fastdeploy": "#cc79a7",
}


def progress(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)


def number(value: float) -> str:
    """About three significant digits, and never an exponent."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def spread(values: Sequence[float]) -> str:
    """The median, and the range."""
    return f"{number(statistics.median(values))} ({number(min(values))} to {number(max(values))})"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], labels: int = 1) -> str:
    """Markdown that also lines up in a terminal. The first `labels` columns are flush left; short rows are padded."""
    lines = [list(header)] + [[_cell(value) for value in row] + [""] * (len(header) - len(row)) for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width if i < labels else "-" * (width - 1) + ":" for i, width in enumerate(widths)])
    aligned = (
        [cell.ljust(widths[i]) if i < labels else cell.rjust(widths[i]) for i, cell in enumerate(line)]
        for line in lines
    )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in aligned)


def save(name: str, markdown: str, results: Any) -> None:
    """Prints the Markdown, and writes results/NAME.md and results/NAME.json."""
    document = msgspec.json.encode({"conditions": _conditions(), "results": results})
    result_file(name, "json").write_bytes(msgspec.json.format(document) + b"\n")
    result_file(name, "md").write_text(markdown + "\n")
    print(f"\n{markdown}\n", flush=True)
    progress(f"wrote {RESULTS.relative_to(REPOSITORY) / name}.*")


def result_file(name: str, extension: str) -> Path:
    RESULTS.mkdir(exist_ok=True)
    return RESULTS / f"{name}.{extension}"


def _cell(value: object) -> str:
    if isinstance(value, float):
        return number(value)
    return "" if value is None else str(value)


def _conditions() -> dict[str, Any]:
    commit = subprocess.run("git describe --always --dirty", shell=True, cwd=REPOSITORY, capture_output=True, text=True)
    return {
        "arguments": sys.argv[1:],
        "finished_at": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "commit": commit.stdout.strip(),
        "platform": platform.platform(),
        "python": platform.python_version(),
        "cores": os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9, 1),
        "packages": pins(),
        # Other settings may be keys, so only their names are recorded.
        "durability": os.environ.get("PIPELINE_DURABILITY", "default"),
        "variables_set": sorted(name for name in os.environ if name.startswith(("PIPELINE_", "OMP_"))),
    }
