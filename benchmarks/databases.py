"""SQLite beside PostgreSQL: whole pipelines, more workers, one commit, a distant database, and one that has aged."""

import argparse
import contextlib
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from typing import Any
from urllib.parse import urlsplit

import psycopg

from benchmarks import options, report, servers, trials
from benchmarks.places import BENCHMARKS
from benchmarks.postgres import Postgres, query
from benchmarks.report import progress, table
from benchmarks.workloads import WORKLOADS, Workload, numbers, scratch_copy
from pipeline.core.backlog import Backlog, Choice
from pipeline.core.config import Config, Limits, StageConfig
from pipeline.core.jobs import NewJob
from pipeline.core.records import Batch, Report, Worker
from pipeline.processes.open_index import open_index, prepare_index

SLEEPING = Workload("sleeping", BENCHMARKS / "stages" / "sleeping", lambda: numbers()[:8], {}, seconds=5, sweep_from=8)
BATCH, SLEEP, GOAL = 8, 0.1, 0.8
FAR_BATCH, FAR_SLEEP, ROUND_TRIP_MS = 4, 0.05, 10
INDEXES = ("sqlite", "postgres")
_USE = """
SELECT (SELECT last_value FROM job_ids),
    (SELECT blks_hit + blks_read FROM pg_stat_database WHERE datname = current_database()),
    sum(pg_total_relation_size(oid))::bigint
FROM pg_class WHERE relkind = 'r' AND relnamespace = current_schema()::regnamespace
"""
"""The jobs so far, the pages that were read, and the bytes of the tables and indexes."""

IndexMaker = Callable[[str], str]
"""From a name in INDEXES to the `index` setting for an empty one."""


@dataclass(frozen=True)
class Section:
    title: str
    header: Sequence[str]
    rows: list[list[Any]]


@dataclass(frozen=True)
class Take:
    window: int
    offer = None
    is_busy = False

    def choose(self, backlog: Backlog, now: float) -> Choice:
        return Choice(range(len(backlog.sizes)))


@contextlib.contextmanager
def serving(workload: Workload, index: str, config: str = "", sleep: float = 0.0) -> Iterator[servers.Server]:
    with scratch_copy(workload) as folder:
        if config:
            (folder / "config.yaml").write_text(config)
        with servers.ours(folder, {"PIPELINE_INDEX": index, "SLEEP_SECONDS": str(sleep)}) as server:
            yield server


def timed(server: servers.Server, workload: Workload, callers: int, flags: argparse.Namespace) -> trials.Trial:
    trials.warm_up(server, workload, callers)
    return trials.median([trials.measure(server, workload, callers, flags.seconds) for _ in range(flags.repeats)])


@contextlib.contextmanager
def sleeping(index: str, workers: int, batch: int, seconds: float) -> Iterator[servers.Server]:
    config = f"stages:\n  default:\n    workers: {workers}\n    batch_size: {batch}\n"
    with serving(SLEEPING, index, config, seconds) as server:
        while [worker["state"] for worker in server.get("/stages")["stages"][0]["workers"]] != ["idle"] * workers:
            time.sleep(0.1)
        yield server


def pipelines(fresh: IndexMaker, flags: argparse.Namespace) -> Section:
    """The two servers take turns."""
    rows = []
    for workload in map(WORKLOADS.__getitem__, flags.workloads):
        with serving(workload, fresh("sqlite")) as first, serving(workload, fresh("postgres")) as second:
            for callers in flags.callers:
                for server in (first, second):
                    trials.warm_up(server, workload, callers)
                measure = partial(trials.measure, workload=workload, callers=callers, seconds=flags.seconds)
                runs = trials.in_turns([first, second], measure, flags.repeats)
                sqlite, postgres = map(trials.median, runs)
                share = postgres.jobs_per_second / sqlite.jobs_per_second
                rates = [report.spread([trial.jobs_per_second for trial in own]) for own in runs]
                figures = *rates, share, sqlite.p50_ms, postgres.p50_ms
                rows.append([workload.name, callers, *figures])
                progress(f"{workload.name}, {callers} callers: PostgreSQL gives {share:.2f} of SQLite's rate")
    header = [
        "Workload",
        "Callers",
        "SQLite jobs/s",
        "PostgreSQL jobs/s",
        "Ratio",
        "SQLite p50 ms",
        "PostgreSQL p50 ms",
    ]
    return Section("Whole pipelines", header, rows)


def scaling(fresh: IndexMaker, flags: argparse.Namespace) -> Section:
    """Linear is what the sleep alone allows, which is stricter than a multiple of one worker's rate."""
    rows = []
    for index, workers in itertools.product(INDEXES, flags.workers):
        with sleeping(fresh(index), workers, BATCH, SLEEP) as server:
            rate = timed(server, SLEEPING, 3 * BATCH * workers, flags).jobs_per_second
        share = rate / (workers * BATCH / SLEEP)
        rows.append(["sleeping", index, workers, rate, f"{share:.0%}", "met" if share >= GOAL else "missed"])
        progress(f"{index}, {workers} workers: {share:.0%} of linear")
    header = ["Workload", "Index", "Workers", "Jobs/s", "Of linear", f"Goal of {GOAL:.0%}"]
    return Section(f"A stage that sleeps {1000 * SLEEP:g} ms for each batch of {BATCH}", header, rows)


def distance(fresh: IndexMaker, flags: argparse.Namespace) -> Section:
    """All of the database's traffic goes through `benchmarks.delay`."""
    rows: list[list[Any]] = []
    for workers in flags.workers:
        url, port = fresh("postgres"), servers.free_port()
        target = urlsplit(url).port
        proxy = subprocess.Popen([sys.executable, "-m", "benchmarks.delay", *map(str, (port, target, ROUND_TRIP_MS))])
        try:
            with sleeping(url.replace(f":{target}/", f":{port}/"), workers, FAR_BATCH, FAR_SLEEP) as server:
                rate = timed(server, SLEEPING, 4 * FAR_BATCH * workers, flags).jobs_per_second
        finally:
            proxy.kill()
            proxy.wait()
        rows.append(["sleeping", workers, rate, rate / (rows[0][2] if rows else rate), workers * FAR_BATCH / FAR_SLEEP])
        progress(f"{workers} workers at {ROUND_TRIP_MS} ms: {rate:.0f}/s")
    title = f"PostgreSQL {ROUND_TRIP_MS} ms away, with calls of {1000 * FAR_SLEEP:g} ms on batches of {FAR_BATCH}"
    return Section(title, ["Workload", "Workers", "Jobs/s", "Times the first row", "The model allows"], rows)


def ageing(fresh: IndexMaker, flags: argparse.Namespace) -> Section:
    """No-op jobs in eighths, during the third and fourth of which another session keeps a transaction open.

    The pages that the database reads for each job do not depend on what else the machine is doing.
    """
    url, workload, rows, jobs = fresh("postgres"), WORKLOADS["no-op"], [], 0
    with serving(workload, url) as server, psycopg.connect(url) as other:
        trials.warm_up(server, workload, 256)
        other.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        for eighth in range(8):
            if is_open := eighth in (2, 3):
                other.execute("SELECT count(*) FROM jobs")
            else:
                other.rollback()
            [(jobs_before, pages_before, _)], rates = query(url, _USE), []
            while not rates or jobs < (eighth + 1) * flags.aged_jobs / 8:
                rates.append(trials.measure(server, workload, 256, 2).jobs_per_second)
                [(jobs, pages, size)] = query(url, _USE)
            lone = trials.measure(server, workload, 1, 2)
            figures = statistics.median(rates), lone.p50_ms, (pages - pages_before) / (jobs - jobs_before), size / 1e6
            rows.append([f"{jobs:,}", "open" if is_open else "", *figures])
            progress(f"{rows[-1]}")
    header = ["After jobs", "Long transaction", "Jobs/s, 256 callers", "Lone job, p50 ms", "Pages a job", "Size, MB"]
    return Section("PostgreSQL as it ages", header, rows)


def commits(fresh: IndexMaker, flags: argparse.Namespace) -> Section:
    rows = []
    with ProcessPoolExecutor(4, get_context("spawn")) as pool:
        for index, size, workers in itertools.product(INDEXES, (1, 32), (1, 4)):
            with tempfile.TemporaryDirectory(prefix="bench-", dir="/var/tmp") as state:
                stages = {"first": StageConfig(), "second": StageConfig()}
                config = Config(state=state, index=fresh(index), stages=stages, limits=Limits(queued=sys.maxsize))
                prepare_index(config)
                with contextlib.closing(open_index(config)) as handle:
                    handle.start()
                    for _ in range(size):
                        handle.submit([NewJob([b"J1"], 0, 3600.0)] * flags.commits)
                    begin_at = time.time() + 2
                    work = [pool.submit(commit_all, config, str(name), size, begin_at) for name in range(workers)]
                    spans = [span for share in work for span in share.result()]
            rate = len(spans) / (max(end for _, end in spans) - min(start for start, _ in spans))
            median_ms = 1000 * statistics.median(end - start for start, end in spans)
            rows.append(["commit", index, size, workers, median_ms, rate, rate * size])
            progress(f"{index}, batches of {size}, {workers} workers: {rate:,.0f} commits/s")
    header = ["Workload", "Index", "Batch", "Workers", "p50 ms", "Commits/s", "Records/s"]
    return Section("One commit, which finishes a batch and claims the next", header, rows)


def commit_all(config: Config, name: str, size: int, begin_at: float) -> list[tuple[float, float]]:
    """When each commit began and ended."""
    worker, spans = Worker(name, 0, 0, "host", "cpu", "ready"), []
    with contextlib.closing(open_index(config)) as index:
        index.register(worker)
        time.sleep(max(0.0, begin_at - time.time()))
        turn = index.claim(worker, Take(size))
        while isinstance(turn, Batch):
            began = time.monotonic()
            turn = index.finish(worker, turn, Report([b"J2"] * len(turn.records), 0.001), Take(size))
            spans.append((began, time.monotonic()))
    return spans


PARTS = {"pipelines": pipelines, "scaling": scaling, "commits": commits, "distance": distance, "ageing": ageing}


def main(arguments: Sequence[str] | None = None) -> int:
    parser, whole = options.parser("databases", __doc__), options.positive
    options.add_workloads(parser, ["no-op", "accelerator"])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--callers", nargs="+", type=whole, default=[1, 64, 256], help="default: %(default)s")
    parser.add_argument("--workers", nargs="+", type=whole, default=[1, 2, 4, 8], help="default: %(default)s")
    parser.add_argument("--commits", type=whole, default=2000, help="for each row (default: %(default)s)")
    parser.add_argument("--aged-jobs", type=whole, default=1_000_000, help="default: %(default)s")
    parser.add_argument("--seconds", type=whole, default=4, help="of one timed run (default: %(default)s)")
    parser.add_argument("--repeats", type=whole, default=3, help="default: %(default)s")
    flags = parser.parse_args(arguments)
    options.prepare_process()

    schemas = itertools.count()
    with contextlib.closing(Postgres(syncs=True)) as database:
        database.start()

        def fresh(index: str) -> str:
            return index if index == "sqlite" else database.url_for(next(schemas))

        sections = [PARTS[name](fresh, flags) for name in flags.only]
    tables = [f"### {section.title}\n\n{table(section.header, section.rows, labels=2)}" for section in sections]
    note = "PostgreSQL shares the cores, over loopback TCP, and syncs every commit to the disk. SQLite does not sync."
    report.save(flags.name, "\n\n".join([*tables, note]), sections)
    return 0


if __name__ == "__main__":
    sys.exit(main())
