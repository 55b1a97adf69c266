"""Kills and freezes a server at random, under jobs that mix its features with poison. Exits 1 if any job suffers."""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path

from benchmarks.chaos.entries import MIXED
from benchmarks.chaos.run import run
from benchmarks.options import prepare_process


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000, help="default: %(default)s")
    parser.add_argument("--faults", type=int, default=200, help="default: %(default)s")
    parser.add_argument("--deadly", type=int, default=10, help="inputs that crash a worker; default: %(default)s")
    parser.add_argument(
        "--mixed",
        type=float,
        default=MIXED,
        help="the share of jobs with parts, streams, files, To or Done; default: %(default)s",
    )
    parser.add_argument("--callers", dest="crowd", type=int, default=512, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=1, help="default: %(default)s")
    parser.add_argument(
        "--index",
        choices=["sqlite", "postgres"],
        default="sqlite",
        help="PostgreSQL is restarted, frozen and cut off too",
    )
    prepare_process()
    with tempfile.TemporaryDirectory(prefix="chaos-") as parent:
        verdict = asyncio.run(run(Path(parent), **vars(parser.parse_args())))
    print(f"{verdict.jobs} jobs in {verdict.seconds:.0f} s: {dict(verdict.statuses)}")
    print(f"{verdict.faults.total()} faults: {dict(verdict.faults)}")
    print(f"mixes: {dict(verdict.mixes)}")
    print(f"wrong: {dict(verdict.wrongs) or 'nothing'}", *verdict.examples, sep="\n")
    return int(bool(verdict.wrongs))


if __name__ == "__main__":
    sys.exit(main())
