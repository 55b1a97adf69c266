"""The operations that only read. None of them waits for a writer."""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import msgspec

from pipeline.core.counters import JobTimes, Snapshot, StageSnapshot
from pipeline.core.file_references import File
from pipeline.core.job_records import FailedInput, JobDetails
from pipeline.core.jobs import (
    ENDINGS,
    DatedNotice,
    Events,
    Job,
    Page,
    Result,
    ResultRange,
    Sample,
    Status,
)
from pipeline.core.records import Worker
from pipeline.core.schemas import StageSchemas
from pipeline.core.states import Failure, State
from pipeline.core.teams import team_of
from pipeline.index.spool import SpooledValue
from pipeline.index.sql.database import Database, Reading
from pipeline.index.sql.job_progress import BRIEF, KEPT, OWING
from pipeline.index.sql.jobs import stream_events
from pipeline.index.sql.jobs.ids import number_and_token, number_of, public_id
from pipeline.index.sql.jobs.queue_positions import FROM_RECORDS, QUEUED_PRIORITY, queue_positions
from pipeline.index.sql.workers import registration
from pipeline.index.sql.workers.queue import read_example

_JOB = """
j.id, j.token, j.stage_list, j.total, j.phase = 0, j.open, j.state, j.created_at, j.finished_at,
CASE WHEN j.has_options <> 0 THEN (SELECT names FROM options WHERE job = j.id) END, j.metadata
"""
_BY_NUMBER = "carray(?) c CROSS JOIN jobs j ON j.id = c.value"
_JOBS = f"SELECT {_JOB}, {QUEUED_PRIORITY} FROM {_BY_NUMBER}"
_JOBS_WITHOUT_PRIORITY = f"SELECT {_JOB}, NULL FROM {_BY_NUMBER}"
_RESULT = "r.job, r.stage, r.size, r.timings, r.failure, r.file, CASE r.state WHEN 1 THEN r.value END"
_RESULTS = f"""
SELECT {_RESULT} FROM {_BY_NUMBER} AND j.phase <> 0 AND j.total <= CAST(? AS bigint)
CROSS JOIN records r ON r.id >= j.id AND r.id < j.id + j.total
"""
_RANGE = f"SELECT {_RESULT} FROM records r WHERE id >= ? AND id < ? ORDER BY id"
_ABOVE_ALL = 1 << 62
_DETAILS = """
SELECT id, total, stage_list, metadata, params, function, webhook, webhook_outcome
FROM jobs LEFT JOIN options ON job = id WHERE id = ? AND token = ?
"""
_OF_JOB = "FROM records WHERE id >= ? AND id < ?"
_FAILED = f"SELECT id, size, file, value {_OF_JOB} AND state = {State.FAILED:d} ORDER BY id LIMIT ?"
_OPEN_BEFORE = "SELECT id FROM jobs INDEXED BY jobs_due WHERE phase = 0 AND created_at <= ? LIMIT 1"
_UNTRIED_BEFORE = "SELECT job FROM webhooks w JOIN jobs j ON j.id = w.job WHERE tries = 0 AND created_at <= ? LIMIT 1"
_FEWEST_OPEN = 256
"""How many open jobs a listing of the queued ones looks at in one step, since it has to pass over those that run."""
# The ids are scattered over the remainders of a prime, so that no pattern in the jobs' sizes can bias the sample.
_PRIME = 1009
_JOB_TIMES = f"""
SELECT due, due - opened_at FROM jobs INDEXED BY jobs_due
WHERE phase IN ({BRIEF}, {KEPT}, {OWING}) AND due > ? AND id % {_PRIME} * 623 % {_PRIME} < ? ORDER BY due DESC LIMIT ?
"""


class SqlQueries:
    _named: Callable[[bytes], bytes]

    def __init__(self, db: Database) -> None:
        self._db = db
        self._stage_lists: dict[int, tuple[str, ...]] = {}

    def read(self, ids: Collection[str], most: int = sys.maxsize) -> list[Job]:
        if not (wanted := set(ids)):
            return []
        with Reading(self._db) as db:
            numbers = db.bound(set(map(number_of, wanted)))
            rows, results = db.rows(_JOBS, (numbers,)), db.rows(_RESULTS, (numbers, most)) if most else ()
            jobs = self._jobs(rows, queue_positions(db, rows), self._results(results))
        return [job for job in jobs if job.id in wanted]

    def read_ended(self, ids: Collection[str], most: int) -> dict[str, Job | None]:
        if not (found := dict[str, Job | None].fromkeys(ids)):
            return {}
        with Reading(self._db) as db:
            numbers = db.bound(set(map(number_of, found)))
            rows, results = db.rows(_JOBS_WITHOUT_PRIORITY, (numbers,)), db.rows(_RESULTS, (numbers, most))
            jobs = self._jobs(rows, {}, self._results(results))
        for job in jobs:
            if job.finished_at is None:
                found.pop(job.id, None)
            elif job.id in found:
                found[job.id] = job
        return found

    def results(self, id: str, start: int, most: int) -> ResultRange | None:
        number, token = number_and_token(id)
        with Reading(self._db) as db:
            job = db.rows("SELECT total, finished_at FROM jobs WHERE id = ? AND token = ?", (number, token))
            rows = db.rows(_RANGE, (number + start, number + start + most))
        for total, finished_at in job:
            return ResultRange(total, finished_at, () if finished_at is None else self._results(rows)[number])
        return None

    def details(self, id: str, most_failed: int) -> JobDetails | None:
        with Reading(self._db) as db:
            for number, total, stage_list, metadata, *options in db.rows(_DETAILS, number_and_token(id)):
                timings = db.rows(f"SELECT DISTINCT timings {_OF_JOB}", (number, number + total))
                failed = [
                    FailedInput(record - number, size, SpooledValue(db.spool, file, value) if file else value)
                    for record, size, file, value in db.rows(_FAILED, (number, number + total, most_failed))
                ]
                params, function, webhook, outcome = options
                texts = function or "", webhook or "", outcome or ""
                return JobDetails(
                    self._stages(stage_list),
                    metadata,
                    params or b"",
                    *texts,
                    [self._named(own) for (own,) in timings],
                    failed,
                )
        return None

    def has_work_from_before(self, time: float) -> bool:
        with Reading(self._db) as db:
            return bool(db.rows(_OPEN_BEFORE, (time,)) or db.rows(_UNTRIED_BEFORE, (time,)))

    def ended(self, ids: Collection[str]) -> list[str]:
        if not ids:
            return []
        with Reading(self._db) as db:
            rows = db.rows(f"SELECT j.token, j.id FROM {_BY_NUMBER} WHERE phase = 0", (db.bound(map(number_of, ids)),))
        open = {public_id(*row) for row in rows}
        return [id for id in ids if id not in open]

    def of_team(self, ids: Collection[str], team: int) -> list[str]:
        with Reading(self._db) as db:
            rows = db.rows(
                f"SELECT j.token, j.id FROM {_BY_NUMBER} WHERE team = ?", (db.bound(map(number_of, ids)), team)
            )
        own = {public_id(*row) for row in rows if row[0]}
        return [id for id in ids if id in own]

    def events(self, id: str, after: int) -> Events | None:
        return stream_events.read(self._db, id, after, self._stages)

    def file(self, id: str, key: str) -> File | None:
        sql = "SELECT name FROM jobs j JOIN files ON job = j.id WHERE j.id = ? AND token = ? AND files.key = ?"
        rows = self._db.rows(sql, (*number_and_token(id), key)) if key.isascii() else None
        return File(key, rows[0][0]) if rows else None

    def page(self, status: Status | None, start: int | None, limit: int, team: int | None = None) -> Page:
        jobs: list[Job] = []
        with Reading(self._db) as db:
            below = _ABOVE_ALL if start is None else min(max(start + 1, 0), _ABOVE_ALL)
            step = max(limit + 1, _FEWEST_OPEN if status == "queued" else 0)
            while numbers := _numbers(db, status, team, below, step):
                rows = db.rows(_JOBS, (db.bound(numbers),))
                listed = self._jobs(rows, queue_positions(db, rows), {})
                jobs += [job for job, row in zip(listed, rows, strict=True) if row[1] and status in (None, job.status)]
                if len(jobs) > limit:
                    return Page(jobs[:limit], number_of(jobs[limit].id))
                if len(numbers) < step:
                    break
                below = numbers[-1]
        return Page(jobs, None)

    def updates_descriptor(self) -> int:
        (wakeup := self._db.updates()).renew()
        return wakeup.descriptor

    def updated_jobs(self) -> list[str]:
        return self._db.updates().answer().decode().split()

    def workers(self) -> list[Worker]:
        with Reading(self._db) as db:
            return registration.read(db)

    def notices(self) -> list[DatedNotice]:
        with Reading(self._db) as db:
            return [DatedNotice(*row) for row in db.rows("SELECT time, source, text FROM notices ORDER BY id DESC")]

    def sample(self) -> Sample:
        with Reading(self._db) as db:
            example = read_example(db, 0)
        return msgspec.json.decode(example.sample, type=Sample) if example and example.sample else Sample()

    def schemas(self) -> dict[int, StageSchemas]:
        with Reading(self._db) as db:
            rows = db.rows("SELECT stage, content FROM schemas")
        return {stage: msgspec.json.decode(content, type=StageSchemas) for stage, content in rows}

    def snapshot(self) -> Snapshot:
        with Reading(self._db) as db:
            summary, totals, workers = db.summary(), db.counters(), registration.read(db)
            now, busy, stages = db.now(), db.claims.holders(), []
            for stage, (counters, load) in enumerate(zip(totals.stages, summary.loads, strict=True)):
                held = db.claims.held(stage)
                own = [worker for worker in workers if worker.stage == stage]
                arrivals = db.claims.first_arrivals(stage, held) if load.records > len(held) else ()
                oldest = max(0.0, now - min(arrivals, default=now))
                waiting = load.records + load.delayed - len(held)
                stages.append(StageSnapshot(counters, waiting, len(held), oldest, own, busy, load.delayed))
        return Snapshot(totals, stages, summary.unfinished_by_team())

    def job_times(self, earlier: JobTimes | None, most: int) -> JobTimes:
        with Reading(self._db) as db:
            histogram, now = db.counters().job_seconds, db.now()
            if earlier is None or now < earlier.until:
                return JobTimes(histogram, (), now)
            ended = sum(histogram.counts) - sum(earlier.histogram.counts)
            rows = db.rows(_JOB_TIMES, (earlier.until, _PRIME * most // ended + 1, ended)) if ended > 0 else ()
        return JobTimes(histogram, [seconds for _, seconds in rows], rows[0][0] if rows else earlier.until)

    def _results(self, rows: Sequence[Any]) -> dict[int, list[Result]]:
        results: dict[int, list[Result]] = defaultdict(list)
        named: dict[bytes, bytes] = {}
        for job, stage, size, timings, failure, file, outcome in rows:
            if failure is not None:
                outcome = msgspec.msgpack.decode(failure, type=Failure)
            elif file is not None:
                outcome = SpooledValue(self._db.spool, file, outcome)
            results[job].append(
                Result(stage, size, named.get(timings) or named.setdefault(timings, self._named(timings)), outcome)
            )
        return results

    def _jobs(self, rows: Sequence[Any], positions: dict[int, int], results: dict[int, list[Result]]) -> list[Job]:
        jobs = []
        for number, token, stage_list, total, is_open, open, state, created_at, finished_at, names, metadata, _ in rows:
            id, stages = public_id(token, number), self._stages(stage_list)
            names = names and msgspec.msgpack.decode(names)
            if is_open:
                position = positions.get(number)
                status: Status = "running" if position is None else "queued"
                jobs.append(
                    Job(id, status, total, total - open, created_at, None, stages, (), position, names, metadata)
                )
            else:
                own = results.get(number, ())
                jobs.append(
                    Job(id, ENDINGS[state], total, total, created_at, finished_at, stages, own, None, names, metadata)
                )
        return jobs

    def _stages(self, stage_list: int) -> tuple[str, ...]:
        if known := self._stage_lists.get(stage_list):
            return known
        [(stages,)] = self._db.rows("SELECT stages FROM stage_lists WHERE id = ?", (stage_list,))
        return self._stage_lists.setdefault(stage_list, tuple(msgspec.json.decode(stages)))


def _numbers(db: Database, status: Status | None, team: int | None, below: int, limit: int) -> list[int]:
    """The next row numbers, highest first, of jobs that may have that status."""
    claimed: Sequence[Any] = ()
    of_team, teams = ("", ()) if team is None else ("AND team > 0 AND team = ?", (team,))
    if status is None:
        source = "WHERE true"
    elif status == "queued":
        source = "INDEXED BY jobs_due WHERE phase = 0"
    elif status == "running":
        source = f"INDEXED BY jobs_due WHERE phase = 0 AND {QUEUED_PRIORITY} IS NULL"
        if held := db.claims.held(0):
            holders = db.rows(f"SELECT DISTINCT job, priority {FROM_RECORDS} WHERE job < ?", (db.bound(held), below))
            claimed = [(job,) for job, priority in holders if team in (None, team_of(priority))]
    else:
        state = State[status.upper()]
        source = f"WHERE state = {state:d} AND phase > 0 {'AND state > 1' if state > State.SUCCEEDED else ''}"
    rows = db.rows(
        f"SELECT id FROM jobs j {source} {of_team} AND id < ? ORDER BY id DESC LIMIT ?", (*teams, below, limit)
    )
    return sorted({number for (number,) in (*rows, *claimed)}, reverse=True)[:limit]
