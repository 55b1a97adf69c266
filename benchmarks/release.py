"""This checkout against an earlier commit, on a chain with no settings: its rate, start time, memory and streams."""

import argparse
import compileall
import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter, truediv
from pathlib import Path

from benchmarks import features, options, report, servers, trials
from benchmarks.places import REPOSITORY
from benchmarks.report import progress, spread
from benchmarks.workloads import NO_OP, WORKLOADS, Workload, scratch_copy

RELEASE = "4060e5e"


@contextlib.contextmanager
def package_at(commit: str) -> Iterator[Path]:
    archive = subprocess.run(["git", "archive", commit, "pipeline"], cwd=REPOSITORY, stdout=subprocess.PIPE, check=True)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
        yield Path(folder)


def row(what: str, earlier: Sequence[float], now: Sequence[float]) -> list[str]:
    progress(str(cells := [what, spread(earlier), spread(now), spread(list(map(truediv, now, earlier)))]))
    return cells


def under_load(roots: Sequence[Path], workload: Workload, flags: argparse.Namespace) -> Iterator[list[str]]:
    with contextlib.ExitStack() as stack:
        folders = [stack.enter_context(scratch_copy(workload)) for _ in roots]
        pair = [
            stack.enter_context(servers.ours(folder, {"PYTHONPATH": str(root)}))
            for folder, root in zip(folders, roots, strict=True)
        ]
        for callers in flags.callers or workload.targets:
            for server in pair:
                trials.warm_up(server, workload, callers)
            seconds = 1 if workload.uniform else workload.seconds
            both = trials.in_turns(pair, lambda s, n=callers, t=seconds: trials.measure(s, workload, n, t), flags.turns)
            figures = {"jobs a second": "jobs_per_second"} | ({} if workload.uniform else {"p99 in ms": "p99_ms"})
            for name, field in figures.items():
                yield row(f"{workload.name}, {callers}: {name}", *[list(map(attrgetter(field), own)) for own in both])


def at_rest(roots: Sequence[Path], turns: int) -> Iterator[list[str]]:
    def restart(side: tuple[Path, Path]) -> tuple[float, float]:
        with servers.ours(side[0], {"PYTHONPATH": str(side[1])}) as server:
            trials.check(server, NO_OP, count=1)
            return server.ready_seconds, server.tree.memory_mb()

    with contextlib.ExitStack() as stack:
        sides = [(stack.enter_context(scratch_copy(NO_OP)), root) for root in roots]
        both = [own[1:] for own in trials.in_turns(sides, restart, turns + 1)]  # The first start measures batch sizes.
    for at, name in enumerate(["Seconds to be ready after a restart", "MB of memory, all processes"]):
        yield row(name, *[[figures[at] for figures in own] for own in both])


def streaming(roots: Sequence[Path], turns: int) -> Iterator[list[str]]:
    for count, steps, pause in ((1, 100, 0.01), (64, 100, 0.01), (64, 1000, 0)):
        measure = partial(features.time_streams, count, steps, pause)
        both = trials.in_turns([{"PYTHONPATH": str(root)} for root in roots], measure, turns)
        for at, name in enumerate(["a chunk's delay in ms", "chunks a second"]):
            what = f"Streams, {count} at once, with steps of {1000 * pause:g} ms: {name}"
            yield row(what, *[[figures[at] for figures in own] for own in both])


def main(arguments: Sequence[str] | None = None) -> int:
    parser = options.parser("release", __doc__)
    options.add_workloads(parser, list(WORKLOADS))
    parser.add_argument("--commit", default=RELEASE, help="default: the last release, %(default)s")
    parser.add_argument("--callers", nargs="+", type=options.positive, help="default: those that have a target")
    parser.add_argument("--turns", type=options.positive, default=9, help="default: %(default)s")
    flags = parser.parse_args(arguments)
    options.prepare_process()

    with package_at(flags.commit) as earlier:
        roots = earlier, REPOSITORY
        for root in roots:
            compileall.compile_dir(root / "pipeline", quiet=1)
        rows = [*at_rest(roots, flags.turns), *streaming(roots, flags.turns)]
        for name in flags.workloads:
            rows += under_load(roots, WORKLOADS[name], flags)
    report.save(flags.name, report.table(["Figure", flags.commit, "Now", "Ratio, turn by turn"], rows), rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
