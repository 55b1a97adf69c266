"""The accelerator workload with its middle stage on a remote worker, beside the same with all stages local."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from functools import partial

from benchmarks import options, report, servers, trials
from benchmarks.report import table
from benchmarks.servers import HOST, Command, Server, free_port
from benchmarks.workloads import WORKLOADS, Workload, scratch_copy

GOAL = 0.8
KEY = "benchmark"


@contextlib.contextmanager
def with_remote_worker(workload: Workload, round_trip_ms: int, ahead: int | None) -> Iterator[Server]:
    port, far_port = free_port(), free_port()
    pipeline = [sys.executable, "-m", "pipeline"]
    with scratch_copy(workload) as folder:
        settings = {"PIPELINE_WORKER_KEYS": KEY, "PIPELINE_STAGES_PREDICTOR_2_WORKERS": "0"}
        url = f"ws://{HOST}:{far_port if round_trip_ms else port}"
        worker = [*pipeline, "worker", "--stage", "predictor_2", "--connect", url]
        commands = [
            Command([*pipeline, "serve", "--host", HOST, "--port", str(port)], settings),
            Command(worker + ([] if ahead is None else ["--ahead", str(ahead)]), {"PIPELINE_WORKER_KEY": KEY}),
            Command([sys.executable, "-m", "benchmarks.delay", str(far_port), str(port), str(round_trip_ms)]),
        ]
        with servers.running(commands, folder, port, servers.OURS) as server:
            yield server


def main(arguments: Sequence[str] | None = None) -> int:
    parser, whole = options.parser("remote", __doc__), options.positive
    parser.add_argument("--callers", nargs="+", type=whole, default=[1, 512], help="default: %(default)s")
    parser.add_argument("--seconds", type=whole, default=4, help="of one timed run (default: %(default)s)")
    parser.add_argument("--repeats", type=whole, default=5, help="default: %(default)s")
    flags = parser.parse_args(arguments)
    options.prepare_process()

    workload, rows = WORKLOADS["accelerator"], []
    with contextlib.ExitStack() as stack:
        running = {
            "local": stack.enter_context(servers.ours(stack.enter_context(scratch_copy(workload)))),
            "no delay": stack.enter_context(with_remote_worker(workload, 0, None)),
            "20 ms": stack.enter_context(with_remote_worker(workload, 20, None)),
            "20 ms, --ahead 0": stack.enter_context(with_remote_worker(workload, 20, 0)),
        }
        for callers in flags.callers:
            for server in running.values():
                trials.warm_up(server, workload, callers)
            measure = partial(trials.measure, workload=workload, callers=callers, seconds=flags.seconds)
            runs = dict(zip(running, trials.in_turns([*running.values()], measure, flags.repeats), strict=True))
            local = trials.median(runs["local"]).jobs_per_second
            for name, trial in zip(runs, map(trials.median, runs.values()), strict=True):
                share = f"{trial.jobs_per_second / local:.0%}"
                rates = report.spread([own.jobs_per_second for own in runs[name]])
                rows.append([name, callers, rates, share, trial.p50_ms, trial.cpu_us_per_job])
    header = ["Middle stage", "Callers", "Jobs/s", "Of local", "p50 ms", "CPU µs a job"]
    note = f"The goal is {GOAL:.0%} with 20 ms of round trip and 512 callers. The CPU includes that of the delay."
    report.save(flags.name, f"{table(header, rows, labels=1)}\n\n{note}", rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
