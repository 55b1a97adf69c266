"""What traced or logged jobs have done, from the commit that knows it until a server exports it.

So every kind of worker is traced alike, a crash loses no span that was committed, and no commit waits for a collector.
"""

import time
from collections import defaultdict
from collections.abc import Mapping

import msgspec

from pipeline.core.job_records import LoggedJob, LoggedJobs
from pipeline.core.records import Batch, Record, Worker
from pipeline.core.traces import StageRun, Traced, decode_trace
from pipeline.index.sql.database import Database, Reading

_TAKE = """
DELETE FROM reports WHERE id IN (SELECT id FROM reports ORDER BY id LIMIT ? /* FOR UPDATE SKIP LOCKED */)
RETURNING content
"""
_TO_LOG = """
SELECT j.id, j.metadata, r.timings FROM carray(?) c CROSS JOIN jobs j ON j.id = c.value
CROSS JOIN records r ON r.id >= j.id AND r.id < j.id + j.total
"""


def add(db: Database, report: Traced | LoggedJobs) -> None:
    db.rows("INSERT INTO reports (content) VALUES (?)", (msgspec.msgpack.encode(report),))


def add_runs(db: Database, now: float, worker: Worker, batch: Batch, seconds: float, errors: Mapping[int, str]) -> None:
    """`errors` has the codes of those that failed, by record."""
    traces, to_unix, stage = batch.traces or {}, time.time() - now, db.graph.names[worker.stage]
    by_job: dict[int, list[Record]] = defaultdict(list)
    for record in batch.records:
        if record.job in traces:
            by_job[record.job].append(record)
    began = max(batch.claimed_at, now - seconds)
    for job, own in by_job.items():
        times = (to_unix + at for at in (min(began, *(record.since for record in own)), began, max(began, now)))
        came_at, began_at, ended_at = times
        error = next(filter(None, (errors.get(record.id) for record in own)), "")
        sizes = len(own), len(batch.records)
        trace = decode_trace(traces[job])
        add(db, StageRun(trace, stage, batch.number, worker.name, came_at, began_at, ended_at, *sizes, error))


def add_to_log(db: Database, jobs: Mapping[int, tuple[str, str, int, float]]) -> None:
    """For jobs that end now: the id, the status, the team and the seconds of each, by its number."""
    timings, metadata = defaultdict[int, set[bytes]](set), dict[int, bytes | None]()
    for job, metadata[job], own in db.rows(_TO_LOG, (db.bound(jobs),)):
        timings[job].add(own)
    logged = [LoggedJob(*facts, metadata.get(job), list(timings[job])) for job, facts in jobs.items()]
    add(db, LoggedJobs(tuple(db.graph.names), logged))


def renew_trace(db: Database, job: int) -> None:
    """For a job that is retried."""
    for (trace,) in db.rows("SELECT trace FROM options WHERE job = ? AND length(trace) > 0", (job,)):
        db.rows(
            "UPDATE options SET trace = ? WHERE job = ?", (msgspec.msgpack.encode(decode_trace(trace).retried()), job)
        )


def has_any(db: Database) -> bool:
    with Reading(db):
        return bool(db.rows("SELECT id FROM reports ORDER BY id DESC LIMIT 1"))


def take(db: Database, most: int) -> list[Traced | LoggedJobs]:
    return [msgspec.msgpack.decode(content, type=Traced | LoggedJobs) for (content,) in db.rows(_TAKE, (most,))]
