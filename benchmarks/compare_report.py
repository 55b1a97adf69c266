"""The comparison's results: ratios and targets, as tables, as JSON and as a plot."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import contenders
from benchmarks.processes import MEMORY_KIND
from benchmarks.report import COLOURS, number, table
from benchmarks.servers import ServerError
from benchmarks.trials import Trial, median
from benchmarks.workloads import WORKLOADS

FASTDEPLOY_TARGETS = {("no-op", 64): 5.0}
PANELS_ACROSS = 5


@dataclass
class Entry:
    """One server on one row."""

    workload: str
    callers: int
    server: str
    batch_size: int | None
    trials: list[Trial] = field(default_factory=list)
    error: str | None = None

    def __str__(self) -> str:
        return f"{self.workload}, {self.callers} callers, {self.server}"

    @property
    def median(self) -> Trial | None:
        return None if self.error else median(self.trials)

    @contextlib.contextmanager
    def voided_by_errors(self) -> Iterator[None]:
        try:
            yield
        except ServerError as error:
            self.error = str(error)


@dataclass(frozen=True)
class Ratio:
    workload: str
    callers: int
    server: str
    peer: str
    ratio: float
    target: float | None
    met: bool | None


def ratios(entries: Sequence[Entry]) -> list[Ratio]:
    found = []
    for (name, callers), row in _rows(entries).items():
        rates = {entry.server: entry.median.jobs_per_second for entry in row if entry.median}
        workload = WORKLOADS[name]
        targets = {"mosec": workload.targets.get(callers), "fastdeploy": FASTDEPLOY_TARGETS.get((name, callers))}
        for server in (server for server in rates if server in contenders.OURS):
            for peer in (peer for peer in rates if peer in contenders.PEERS):
                ratio = rates[server] / rates[peer]
                # The targets are for the server with no settings.
                target = targets.get(peer) if server == "ours" else None
                at_limit = workload.enough is not None and rates[server] >= workload.enough
                met = None if target is None else ratio >= target or at_limit
                found.append(Ratio(name, callers, server, peer, ratio, target, met))
    return found


def document(entries: Sequence[Entry]) -> dict[str, Any]:
    return {
        "memory_kind": MEMORY_KIND,
        "entries": [{**dataclasses.asdict(entry), "median": entry.median} for entry in entries],
        "ratios": ratios(entries),
    }


def markdown(entries: Sequence[Entry]) -> str:
    header = ["Workload", "Server", "Callers", "Batch", "Jobs/s", "Range", "p50 ms", "p99 ms"]
    header += ["CPU %", "CPU µs/job", f"{MEMORY_KIND} MB"]
    parts = [
        table(header, map(_figures, entries), labels=2),
        "Medians of the repeats. CPU (100% is one core) and memory are those of the server's whole process tree.",
    ]
    if found := ratios(entries):
        parts.append(_ratio_table(found))
    parts += [f"Void: {entry}: {entry.error}" for entry in entries if entry.error]
    return "\n\n".join(parts)


def _figures(entry: Entry) -> list[object]:
    labels = [entry.workload, entry.server, entry.callers, entry.batch_size or "auto"]
    if entry.median is None:
        return [*labels, "void"]
    rates = [trial.jobs_per_second for trial in entry.trials]
    rate, *others = map(float, dataclasses.astuple(entry.median))
    return [*labels, rate, f"{number(min(rates))} to {number(max(rates))}", *others]


def _ratio_table(found: Sequence[Ratio]) -> str:
    peers = [peer for peer in contenders.PEERS if any(ratio.peer == peer for ratio in found)]
    rows: dict[tuple[str, str, int], dict[str, str]] = {}
    for ratio in found:
        verdict = "" if ratio.target is None else f" (target {ratio.target:g}: {'met' if ratio.met else 'MISSED'})"
        if ratio.met and ratio.target and ratio.ratio < ratio.target:
            verdict = f" (target {ratio.target:g}: met by 90% of the limit)"
        rows.setdefault((ratio.workload, ratio.server, ratio.callers), {})[ratio.peer] = f"{ratio.ratio:.2f}{verdict}"
    header = ["Workload", "Server", "Callers", *(f"Times {peer}" for peer in peers)]
    return table(header, ([*labels, *map(cells.get, peers)] for labels, cells in rows.items()), labels=2)


def plot(entries: Sequence[Entry], file: Path) -> None:
    """A panel for each row, with its own scale: the rows differ by a factor of hundreds."""
    rows = _rows(entries)
    across = min(PANELS_ACROSS, len(rows))
    down = math.ceil(len(rows) / across)
    figure = Figure(figsize=(max(6.5, 3.3 * across), 3.2 * down + 0.6), layout="constrained")
    for position, ((name, callers), row) in enumerate(rows.items(), start=1):
        axes = figure.add_subplot(down, across, position)
        axes.set_title(f"{name}, {callers} caller{'s' * (callers > 1)}", fontsize=11)
        _draw_row(axes, row, WORKLOADS[name].targets.get(callers))
    figure.suptitle("Jobs a second: median and range of the repeats\nDashed: our target. In brackets: batch size")
    figure.savefig(file, dpi=110)


def _draw_row(axes: Axes, row: Sequence[Entry], target: float | None) -> None:
    for position, entry in enumerate(row):
        if entry.median is None:
            axes.text(position, 0, "void", ha="center", va="bottom", fontsize=9)
            continue
        rate = entry.median.jobs_per_second
        rates = [trial.jobs_per_second for trial in entry.trials]
        spread = [[rate - min(rates)], [max(rates) - rate]]
        bars = axes.bar(position, rate, yerr=spread, color=COLOURS[entry.server], ecolor="#555555")
        axes.bar_label(bars, [number(rate)], padding=2, fontsize=9)
        if entry.server == "mosec" and target is not None:
            goal = min(rate * target, WORKLOADS[entry.workload].enough or math.inf)
            axes.axhline(goal, color="#555555", linestyle="--", linewidth=1, zorder=0)
    axes.set_xticks(range(len(row)), [f"{entry.server}\n({entry.batch_size or 'auto'})" for entry in row], fontsize=8)
    axes.set_xlim(-0.6, len(row) - 0.4)
    axes.margins(y=0.15)
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)


def _rows(entries: Sequence[Entry]) -> dict[tuple[str, int], list[Entry]]:
    rows: dict[tuple[str, int], list[Entry]] = {}
    for entry in entries:
        rows.setdefault((entry.workload, entry.callers), []).append(entry)
    return rows
