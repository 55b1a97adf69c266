"""What it costs to submit a job and then fetch it (POST /jobs, GET with `wait`), beside POST /predict."""

import argparse
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks import contenders, options, report, timings, trials
from benchmarks.client import Client
from benchmarks.report import progress, table
from benchmarks.timings import Timing
from benchmarks.workloads import WORKLOADS, Workload

ROUTES = {"/predict": Client.predict, "submit and poll": Client.submit_and_poll}


@dataclass(frozen=True)
class Row:
    workload: str
    route: str
    callers: int
    timings: list[Timing]

    def median(self, figure: str) -> float:
        return statistics.median(getattr(timing, figure) for timing in self.timings)


def both_routes(workload: Workload, flags: argparse.Namespace) -> list[Row]:
    """Both get our client, not wrk, which cannot time two requests as one job."""
    rows = []
    with contenders.start("ours", workload) as server:
        for callers in flags.callers:
            trials.warm_up(server, workload, callers)
            pair = [Row(workload.name, route, callers, []) for route in ROUTES]
            for repeat in range(flags.repeats):
                for row in reversed(pair) if repeat % 2 else pair:
                    row.timings.append(timings.closed_loop(server, workload, ROUTES[row.route], callers, flags.seconds))
                    progress(
                        f"{workload.name}, {callers} callers, {row.route}: {row.timings[-1].jobs_per_second:,.0f}/s"
                    )
            rows += pair
    return rows


def markdown(rows: Sequence[Row]) -> str:
    header = ["Workload", "Route", "Callers", "Jobs/s", "p50 ms", "p99 ms"]
    figures = ("jobs_per_second", "p50_ms", "p99_ms")
    lines = ([row.workload, row.route, row.callers, *map(row.median, figures)] for row in rows)
    note = "The client is in Python and shares the cores, so compare these rows with each other, not with wrk's."
    return f"{table(header, lines, labels=2)}\n\n{note}"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = options.parser("polling", __doc__)
    options.add_workloads(parser, ["accelerator", "no-op"])
    parser.add_argument("--callers", nargs="+", type=options.positive, default=[1, 64], help="default: %(default)s")
    parser.add_argument("--seconds", type=options.positive, default=2, help="of one timed run (default: %(default)s)")
    parser.add_argument("--repeats", type=options.positive, default=3, help="default: %(default)s")
    flags = parser.parse_args(arguments)
    options.prepare_process()

    rows = [row for name in flags.workloads for row in both_routes(WORKLOADS[name], flags)]
    report.save(flags.name, markdown(rows), rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
