"""The flags that the benchmarks share, and the set-up that each needs before it starts a server."""

import argparse
import resource
import signal
import sys
from collections.abc import Callable, Mapping, Sequence

from benchmarks import contenders, report
from benchmarks.workloads import WORKLOADS

OPEN_FILES = 8192


def parser(name: str, description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    flags.add_argument("--name", default=name, help="write results/NAME.* (default: %(default)s)")
    return flags


def add_workloads(flags: argparse.ArgumentParser, default: Sequence[str]) -> None:
    flags.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=default, help="default: %(default)s")


def add_servers(flags: argparse.ArgumentParser, default: Sequence[str]) -> None:
    flags.add_argument("--servers", nargs="+", choices=contenders.NAMES, default=default, help="default: %(default)s")
    flags.add_argument("--reuse", action="store_true", help="take the peers' batch sizes from earlier sweeps")
    flags.add_argument("--batch-size", type=positive, help="give the peers this size instead of sweeping")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, got {text}")
    return int(text)


def prepare_process() -> None:
    # Without this SIGTERM would skip the `finally` blocks that stop the servers.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    # Servers inherit the limit, and an open loop holds a connection for every job that is waiting.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def run_parts(
    name: str,
    description: str,
    parts: Mapping[str, Callable[[int], list[list[object]]]],
    arguments: Sequence[str] | None,
) -> int:
    """For a benchmark whose parts each give rows of a figure, its unit, its value and its target."""
    own = parser(name, description)
    own.add_argument("--parts", nargs="+", choices=parts, default=list(parts), help="default: %(default)s")
    own.add_argument("--repeats", type=positive, default=3, help="default: %(default)s")
    flags = own.parse_args(arguments)
    prepare_process()
    rows = [row for part in flags.parts for row in parts[part](flags.repeats)]
    report.save(flags.name, report.table(["Figure", "Unit", "Measured", "Target"], rows, labels=2), rows)
    return 0
