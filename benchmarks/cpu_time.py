"""The CPU time that each of our server's processes spends on one job."""

import sys
from collections.abc import Sequence

from benchmarks import options, report, servers, trials
from benchmarks.processes import Tree
from benchmarks.servers import Server
from benchmarks.workloads import WORKLOADS, Workload, scratch_copy


def _cpu_seconds(server: Server) -> list[float]:
    """Of the HTTP process, of each stage's worker, and of the rest: the supervisor and any companions."""
    [http] = [process.pid for process in server.tree.members() if "http_process" in process.cmdline()]
    workers = [stage["workers"][0]["pid"] for stage in server.get("/stages")["stages"]]
    own = [Tree([pid]).cpu_seconds() for pid in (http, *workers)]
    return [*own, server.tree.cpu_seconds() - sum(own)]


def _micros_a_job(server: Server, workload: Workload, callers: int, seconds: int) -> list[float]:
    before = _cpu_seconds(server)
    jobs = seconds * trials.measure(server, workload, callers, seconds).jobs_per_second
    return [1e6 * (now - then) / jobs for then, now in zip(before, _cpu_seconds(server), strict=True)]


def main(arguments: Sequence[str] | None = None) -> int:
    parser, whole = options.parser("cpu_time", __doc__), options.positive
    options.add_workloads(parser, ["no-op", "accelerator"])
    parser.add_argument("--callers", nargs="+", type=whole, default=[1, 64], help="default: %(default)s")
    parser.add_argument("--seconds", type=whole, default=4, help="of one timed run (default: %(default)s)")
    parser.add_argument("--repeats", type=whole, default=3, help="default: %(default)s")
    flags = parser.parse_args(arguments)
    options.prepare_process()

    rows = []
    for workload in map(WORKLOADS.__getitem__, flags.workloads):
        with scratch_copy(workload) as folder, servers.ours(folder) as server:
            for callers in flags.callers:
                trials.warm_up(server, workload, callers)
                runs = [_micros_a_job(server, workload, callers, flags.seconds) for _ in range(flags.repeats)]
                rows.append([workload.name, callers, *map(report.spread, zip(*runs, strict=True))])
    header = ["Workload", "Callers", "HTTP, µs", "Stage 1", "Stage 2", "Stage 3", "The rest"]
    report.save(flags.name, report.table(header, rows), rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
