"""What graphs cost: the time of a lone job, the rate of a diamond beside a chain, and the bytes of a shared tensor."""

import contextlib
import json
import statistics
import sys
from collections.abc import Iterator, Sequence
from operator import truediv

import psutil

from benchmarks import options, report, servers, trials
from benchmarks.features import Row
from benchmarks.places import BENCHMARKS
from benchmarks.servers import Server
from benchmarks.workloads import NO_OP, Workload, numbers, scratch_copy

GRAPH = Workload("graph", BENCHMARKS / "stages" / "graph", numbers, {}, seconds=2, sweep_from=1)
TENSOR_BYTES = 3 * 224 * 224 * 4
TENSORS = 50

Stage = tuple[str, Sequence[int]]
"""Its work, and the numbers of its sources."""
CHAIN = [("", []), ("", [1]), ("", [2]), ("", [3])]
DIAMOND = [("", []), ("", [1]), ("", [1]), ("join", [2, 3])]
SLOW_DIAMOND = [("", []), ("sleep", [1]), ("sleep", [1]), ("join", [2, 3])]
THREE_READERS = [("tensor", []), ("mean", [1]), ("mean", [1]), ("mean", [1]), ("join", [2, 3, 4])]


@contextlib.contextmanager
def serving(stages: Sequence[Stage]) -> Iterator[Server]:
    """Each of these pipelines returns its input, as the no-op workload does."""
    with scratch_copy(GRAPH) as folder:
        source, settings = (folder / "predictor.py").read_text(), {}
        (folder / "predictor.py").unlink()
        (folder / "example.py").write_text("example = [1]")
        for number, (work, sources) in enumerate(stages, 1):
            (folder / f"predictor_{number}.py").write_text(source)
            after = [f"predictor_{own}" for own in sources] or None
            settings[f"predictor_{number}"] = {"env": {"WORK": work or "none"}, "after": after}
        (folder / "config.yaml").write_text(json.dumps({"stages": settings}))
        with servers.ours(folder) as server:
            yield server


def lone_job(repeats: int) -> Row:
    with serving(SLOW_DIAMOND) as server:
        trials.check(server, NO_OP)
        taken = statistics.median(trials.measure(server, NO_OP, 1, GRAPH.seconds).p50_ms for _ in range(repeats))
    return ["A lone job through two branches of 100 ms, in ms", taken, "110 at most", _verdict(taken <= 110)]


def diamond(callers: Sequence[int], repeats: int) -> list[Row]:
    rows: list[Row] = []
    with serving(CHAIN) as chain, serving(DIAMOND) as forked:
        for count in callers:
            for server in (chain, forked):
                trials.warm_up(server, NO_OP, count)
            first, second = trials.in_turns(
                (chain, forked),
                lambda own, n=count: trials.measure(own, NO_OP, n, GRAPH.seconds).jobs_per_second,
                repeats,
            )
            shares = list(map(truediv, second, first))
            rates = f"{statistics.median(first):,.0f} and {statistics.median(second):,.0f}"
            label = f"Diamond ÷ chain, {count} callers ({rates} jobs a second)"
            rows.append([label, report.spread(shares), "0.8 at least", _verdict(statistics.median(shares) >= 0.8)])
    return rows


def copies_of_a_tensor() -> Row:
    """It counts all that the workers pass to `write`, so their commits too. Only Linux tells that."""
    with serving(THREE_READERS) as server:
        workers = [psutil.Process(own["pid"]) for stage in server.get("/stages")["stages"] for own in stage["workers"]]
        before = sum(worker.io_counters().write_chars for worker in workers)
        trials.check(server, NO_OP, TENSORS)
        copies = (sum(worker.io_counters().write_chars for worker in workers) - before) / TENSORS / TENSOR_BYTES
    return ["Bytes written for a tensor that three branches read ÷ its size", copies, "under 2", _verdict(copies < 2)]


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = options.parser("graphs", __doc__)
    parser.add_argument("--callers", nargs="+", type=options.positive, default=[1, 64, 256])
    parser.add_argument("--repeats", type=options.positive, default=3)
    flags = parser.parse_args(arguments)
    options.prepare_process()

    rows = [lone_job(flags.repeats), *diamond(flags.callers, flags.repeats)]
    if sys.platform == "linux":
        rows.append(copies_of_a_tensor())
    report.save(flags.name, report.table(["Figure", "Measured", "Target", ""], rows, labels=1), rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
