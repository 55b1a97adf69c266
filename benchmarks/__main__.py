"""Runs the benchmarks in turn, with their defaults. Each is also a module with flags of its own."""

import argparse
import sys

from benchmarks import (
    arrivals,
    calls,
    company,
    compare,
    cpu_time,
    databases,
    features,
    footprint,
    gap,
    graphs,
    growth,
    large_jobs,
    maintenance,
    openai_routes,
    polling,
    records,
    release,
    remote,
    validation,
    whole_file,
)
from benchmarks.report import progress
from benchmarks.servers import ServerError

SECTIONS = {
    "footprint": footprint.main,
    "release": release.main,
    "compare": compare.main,
    "cpu_time": cpu_time.main,
    "gap": gap.main,
    "arrivals": arrivals.main,
    "polling": polling.main,
    "growth": growth.main,
    "maintenance": maintenance.main,
    "features": features.main,
    "calls": calls.main,
    "company": company.main,
    "openai_routes": openai_routes.main,
    "records": records.main,
    "graphs": graphs.main,
    "validation": validation.main,
    "large_jobs": large_jobs.main,
    "remote": remote.main,
    "databases": databases.main,
    "whole_file": whole_file.main,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--reuse", action="store_true", help="take the peers' batch sizes from earlier sweeps")
    flags = parser.parse_args()

    reuse = ["--reuse"] if flags.reuse else []
    # The open loop takes the batch sizes that the comparison has just found.
    arguments = {"compare": reuse, "arrivals": ["--reuse"] if "compare" in flags.only else reuse}
    failed = False
    for name in (name for name in SECTIONS if name in flags.only):
        try:
            failed |= SECTIONS[name](arguments.get(name, [])) != 0
        except ServerError as error:
            progress(f"{name}: void: {error}")
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
