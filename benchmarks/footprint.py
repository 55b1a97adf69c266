"""What our server costs on three stages that do nothing: a lone job, idling, a bare worker and a restart."""

import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from benchmarks import options, report, servers, trials
from benchmarks.report import progress, table
from benchmarks.servers import Server
from benchmarks.workloads import NO_OP, scratch_copy

SETTLE_SECONDS = 2


@dataclass(frozen=True)
class Figure:
    what: str
    unit: str
    measured: float
    under: float


def lone_job_ms(server: Server, repeats: int) -> float:
    trials.warm_up(server, NO_OP, callers=1)
    return statistics.median(trials.measure(server, NO_OP, callers=1, seconds=2).p50_ms for _ in range(repeats))


def idle_cpu_percent(server: Server, seconds: int) -> float:
    """CPU time is counted in ticks of 10 ms for each process, so this needs several seconds."""
    time.sleep(SETTLE_SECONDS)
    started, before = time.perf_counter(), server.tree.cpu_seconds()
    time.sleep(seconds)
    return 100 * (server.tree.cpu_seconds() - before) / (time.perf_counter() - started)


def worker_rss_mb(server: Server) -> float:
    """The largest worker. These predictors import nothing, so all of it is ours."""
    pids = [worker["pid"] for stage in server.get("/stages")["stages"] for worker in stage["workers"]]
    return max(psutil.Process(pid).memory_info().rss for pid in pids) / 1e6


def measure(repeats: int, idle_seconds: int) -> list[Figure]:
    with scratch_copy(NO_OP) as folder:
        with servers.ours(folder) as server:
            progress(f"first start: ready in {server.ready_seconds:.2f} s")
            trials.check(server, NO_OP)
            rss = worker_rss_mb(server)
            latency = lone_job_ms(server, repeats)
            # After the load, so that whatever it leaves to be swept up is counted.
            idle = idle_cpu_percent(server, idle_seconds)
        restarts = []
        for _ in range(repeats):
            with servers.ours(folder) as server:
                trials.check(server, NO_OP, count=1)
                restarts.append(server.ready_seconds)
    return [
        Figure("A lone job, median", "ms", latency, 2),
        Figure("Idle CPU, whole tree", "% of a core", idle, 2),
        Figure("A worker before its model, RSS", "MB", rss, 60),
        Figure("Ready after a restart, median", "s", statistics.median(restarts), 2),
    ]


def markdown(figures: Sequence[Figure]) -> str:
    rows = (
        [f.what, f.unit, f.measured, f"under {f.under}", "met" if f.measured < f.under else "MISSED"] for f in figures
    )
    return table(["Figure", "Unit", "Measured", "Target", "Outcome"], rows, labels=2)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = options.parser("footprint", __doc__)
    parser.add_argument("--repeats", type=options.positive, default=3, help="default: %(default)s")
    parser.add_argument("--idle-seconds", type=options.positive, default=10, help="default: %(default)s")
    flags = parser.parse_args(arguments)
    options.prepare_process()

    figures = measure(flags.repeats, flags.idle_seconds)
    report.save(flags.name, markdown(figures), figures)
    return 0


if __name__ == "__main__":
    sys.exit(main())
