"""The flags that the benchmarks share, and the set-up that each needs before it starts a server."""

import argparse
import resource
import signal
import sys
from collections.abc import Sequence

from benchmarks import contenders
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
