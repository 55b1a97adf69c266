"""What `validate` costs on small records: one stage that does no work, with and without it, in alternating runs."""

import dataclasses
import json
import statistics
import sys
from collections.abc import Sequence
from functools import partial

from benchmarks import options, report, trials, wrk
from benchmarks.client import Client, drive
from benchmarks.features import PATIENCE, Row, serving
from benchmarks.servers import Server, ServerError

RECORD = {"id": 7, "text": "It came on time, but the lid broke.", "stars": 2.5, "tags": ["kitchen", "glass"]}
CALLERS = 64
TARGET_PERCENT = 10


def _with_jobs_of(server: Server, count: int, arrives_as: str) -> Server:
    """Also checks that the predictor gets what it should."""
    dialect = dataclasses.replace(server.dialect, wrap=lambda value: {"inputs": [value] * count})

    async def ask() -> bytes:
        with Client(server) as client:
            return await client.predict(dialect.body(RECORD))

    if (outputs := json.loads(drive(ask(), PATIENCE))["outputs"]) != [arrives_as] * count:
        raise ServerError(f"the inputs should arrive as {arrives_as}, but came as {outputs[0]}")
    return dataclasses.replace(server, dialect=dialect)


def _rate(count: int, side: tuple[Server, str]) -> float:
    server, arrives_as = side
    load = wrk.run(_with_jobs_of(server, count, arrives_as), [RECORD], CALLERS, 1)
    _with_jobs_of(server, count, arrives_as)  # It waits behind the jobs that wrk abandoned.
    return count * load.jobs_per_second


def compare(kind: str, counts: Sequence[int], repeats: int) -> list[Row]:
    def settings(validates: bool) -> dict[str, str]:
        return {"RECORD": kind, "PIPELINE_STAGES_DEFAULT_VALIDATE": json.dumps(validates)}

    rows: list[Row] = []
    with serving("typed", settings(False)) as plain, serving("typed", settings(True)) as checking:
        for count in counts:
            both = trials.in_turns([(plain, "dict"), (checking, "Review")], partial(_rate, count), 1 + repeats)
            off, on = (rates[1:] for rates in both)  # The first is the warm-up.
            shares = [100 * after / before for before, after in zip(off, on, strict=True)]
            verdict = "met" if 100 - statistics.median(shares) < TARGET_PERCENT else "missed"
            rows.append([kind, count, statistics.median(off), statistics.median(on), report.spread(shares), verdict])
    return rows


def main(arguments: Sequence[str] | None = None) -> int:
    parser = options.parser("validation", __doc__)
    parser.add_argument("--records", nargs="+", choices=["dataclass", "pydantic"], default=["dataclass", "pydantic"])
    parser.add_argument("--inputs", nargs="+", type=options.positive, default=[1, 100], help="in each job")
    parser.add_argument("--repeats", type=options.positive, default=15, help="pairs of one-second runs")
    flags = parser.parse_args(arguments)
    options.prepare_process()

    rows = [row for kind in flags.records for row in compare(kind, flags.inputs, flags.repeats)]
    header = [
        "Record",
        "Inputs a job",
        "Inputs/s without",
        "With validate",
        "Share in %",
        f"Costs under {TARGET_PERCENT}%",
    ]
    report.save(flags.name, report.table(header, rows), rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
