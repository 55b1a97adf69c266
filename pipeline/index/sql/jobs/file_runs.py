"""Files of requests, and their runs.

A line becomes a job in the transaction that counts it as fed, and gets its result in the one that lets that job go.
Both lock the run's row. So each line has exactly one result, whichever servers work on the run, and whenever they die.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from pipeline.core.file_references import File
from pipeline.core.request_files import OPEN_STATUSES, FileRun, LineJob, LineResult, OpenLine, StoredFile, new_id
from pipeline.index.sql import task_runner
from pipeline.index.sql.database import Database, Reading
from pipeline.index.sql.job_progress import BRIEF, KEPT, OPEN, OWING
from pipeline.index.sql.jobs.admission import SubmissionGroup
from pipeline.index.sql.jobs.ids import number_of, public_id
from pipeline.index.sql.transaction import Transaction

_Kept = TypeVar("_Kept", StoredFile, FileRun)
_TABLES = {StoredFile: "stored_files", FileRun: "file_runs"}
_NO_JOB = -(2**40)
"""Holds the uploaded files in the table `files`."""
_FOR_EVER = 1e18
_UNKNOWN = 2
"""The `is_error` of a line that has no result yet."""
_ADD_LINE = "INSERT INTO run_lines (run, position, job, is_error, content) VALUES (?, ?, ?, ?, ?)"
_OPEN_LINES = f"""
SELECT position, content, job, (SELECT token FROM jobs WHERE id = job) FROM run_lines INDEXED BY run_lines_open
WHERE run = ? AND job > 0 AND (? = 0 OR coalesce((SELECT phase FROM jobs WHERE id = job), {KEPT}) <> {OPEN})
ORDER BY position LIMIT ?
"""
_TAKE_LINE = f"DELETE FROM run_lines WHERE run = ? AND is_error = {_UNKNOWN} AND position = ? RETURNING job"
_LET_GO = f"""
UPDATE jobs SET phase = CASE WHEN phase <> {OWING} THEN phase WHEN state = 1 THEN {BRIEF} ELSE {KEPT} END WHERE id = ?
"""
_NO_LINE_WAITS = "UPDATE options SET is_of_file = 0 WHERE job = ?"
_OF_RESULTS = "FROM run_lines WHERE run = ?1 AND is_error = ?2"


class SqlFileRuns:
    def __init__(self, db: Database) -> None:
        self._db = db

    def add_file(self, file: StoredFile) -> None:
        self._db.spool.sync([file.key])
        with Transaction(self._db) as tx:
            tx.attach(_NO_JOB, [File(file.key, "requests.jsonl")])
            _add_file(tx, file)

    def expire_file(self, id: str) -> None:
        with Transaction(self._db) as tx:
            tx.db.rows("UPDATE stored_files SET kept_until = 0 WHERE id = ?", (id,))

    def add_run(self, run: FileRun) -> bool:
        with Transaction(self._db) as tx:
            sql = "SELECT 1 FROM stored_files WHERE id = ? AND kept_until > ? /* FOR UPDATE */"
            if has_file := bool(tx.db.rows(sql, (run.input_file, time.time()))):
                row = run.id, run.team, _FOR_EVER, msgspec.msgpack.encode(run)
                tx.db.rows("INSERT INTO file_runs VALUES (?, ?, ?, ?, 1)", row)
        return has_file

    def kept(
        self, kind: type[_Kept], team: int | None, between: tuple[str, str], most: int, *, rising: bool
    ) -> list[_Kept]:
        sql = f"""
        SELECT content FROM {_TABLES[kind]} WHERE id > ? AND id < ? AND kept_until > ? AND team = coalesce(?, team)
        ORDER BY id {"" if rising else "DESC"} LIMIT ?
        """
        with Reading(self._db) as db:
            return _decoded(kind, db.rows(sql, (*between, time.time(), team, most)))

    def open_runs(self) -> list[FileRun]:
        with Reading(self._db) as db:
            return _open_runs(db)

    def change_run(self, id: str, change: Callable[[FileRun], FileRun]) -> FileRun:
        with Transaction(self._db) as tx:
            if (run := _lock(tx, id)).status not in OPEN_STATUSES:
                return run
            if (run := change(run)).status not in OPEN_STATUSES:
                run = replace(run, files=(_result_file(tx, run, False), _result_file(tx, run, True)))
            _store(tx, run)
        return run

    def feed(self, id: str, lines: Sequence[LineJob | LineResult]) -> FileRun:
        db, jobs = self._db, [line.job for line in lines if isinstance(line, LineJob)]
        draft = db.draft([value for job in jobs for value in job.inputs], db.disk_space.for_jobs)
        with Transaction(db, draft, loads=False) as tx:
            run, rows, results = _lock(tx, id), list[tuple[Any, ...]](), list[LineResult]()
            group = SubmissionGroup(tx, draft, jobs)
            for line in lines if run.fed == lines[0].position else ():
                if isinstance(line, LineResult):
                    results.append(line)
                elif run.status == "in_progress" and isinstance(admission := group.admit(line.job), str):
                    rows.append((id, line.position, number_of(admission), _UNKNOWN, line.context))
                else:
                    break
            group.write()
            db.each(_ADD_LINE, rows)
            run = _add_results(tx, replace(run, fed=run.fed + len(rows) + len(results)), results)
        if tx.jobs_with_tasks:
            task_runner.finish(db, tx.jobs_with_tasks)
        return run

    def open_lines(self, id: str, most: int, *, only_ended: bool) -> list[OpenLine]:
        with Reading(self._db) as db:
            rows = db.rows(_OPEN_LINES, (id, int(only_ended), most))
        return [OpenLine(position, context, public_id(token or "", job)) for position, context, job, token in rows]

    def settle_lines(self, id: str, results: Sequence[LineResult]) -> FileRun:
        db = self._db
        db.disk_space.for_outputs(sum(len(result.content) for result in results), db.clock())
        with Transaction(db) as tx:
            run, taken = _lock(tx, id), [db.rows(_TAKE_LINE, (id, result.position)) for result in results]
            db.each(_LET_GO, jobs := sorted(row for rows in taken for row in rows))
            db.each(_NO_LINE_WAITS, jobs)  # Or one that is retried would be kept for its line again, and for good.
            return _add_results(tx, run, [result for result, rows in zip(results, taken, strict=True) if rows])

    def result_lines(self, file: StoredFile, start: int, most: int) -> list[LineResult]:
        sql = f"SELECT position, content {_OF_RESULTS} AND position >= ?3 ORDER BY position LIMIT ?4"
        with Reading(self._db) as db:
            rows = db.rows(sql, (file.run, int(file.has_errors), start, most))
        return [LineResult(position, file.has_errors, content) for position, content in rows]

    def sweep_files(self) -> bool:
        db, now = self._db, time.time()
        with Reading(db):
            in_use = {run.input_file for run in _open_runs(db)}
            rows = db.rows("SELECT content FROM stored_files WHERE kept_until < ? LIMIT ?", (now, len(in_use) + 1))
            has_old_runs = bool(db.rows("SELECT 1 FROM file_runs WHERE kept_until < ? LIMIT 1", (now,)))
        file = next((file for file in _decoded(StoredFile, rows) if file.id not in in_use), None)
        if file is None and not has_old_runs:
            return False
        with Transaction(db) as tx:
            db.rows("DELETE FROM file_runs WHERE kept_until < ?", (now,))
            if file is not None:
                _delete_some(tx, file)
        return file is not None


def _decoded(kind: type[_Kept], rows: Sequence[Any]) -> list[_Kept]:
    return [msgspec.msgpack.decode(content, type=kind) for (content,) in rows]


def _open_runs(db: Database) -> list[FileRun]:
    return _decoded(FileRun, db.rows("SELECT content FROM file_runs WHERE is_open = 1 ORDER BY id"))


def _lock(tx: Transaction, id: str) -> FileRun:
    return _decoded(FileRun, tx.db.rows("SELECT content FROM file_runs WHERE id = ? /* FOR UPDATE */", (id,)))[0]


def _store(tx: Transaction, run: FileRun) -> None:
    is_open = run.status in OPEN_STATUSES
    row = msgspec.msgpack.encode(run), int(is_open), _FOR_EVER if is_open else time.time() + run.keep_seconds, run.id
    tx.db.rows("UPDATE file_runs SET content = ?, is_open = ?, kept_until = ? WHERE id = ?", row)


def _add_file(tx: Transaction, file: StoredFile) -> None:
    row = file.id, file.team, file.expires_at, msgspec.msgpack.encode(file)
    tx.db.rows("INSERT INTO stored_files VALUES (?, ?, ?, ?)", row)


def _add_results(tx: Transaction, run: FileRun, results: Sequence[LineResult]) -> FileRun:
    tx.db.each(_ADD_LINE, [(run.id, own.position, 0, int(own.is_error), own.content) for own in results])
    good, bad = ([len(own.content) for own in results if own.is_error == kind] for kind in (False, True))
    counts, sizes = (
        (run.counts[0] + len(good), run.counts[1] + len(bad)),
        (run.sizes[0] + sum(good), run.sizes[1] + sum(bad)),
    )
    _store(tx, run := replace(run, counts=counts, sizes=sizes))
    return run


def _result_file(tx: Transaction, run: FileRun, has_errors: bool) -> str | None:
    if not run.counts[has_errors]:
        return None
    name, now = f"{run.id}_{'error' if has_errors else 'output'}.jsonl", time.time()
    file = StoredFile(
        new_id("file-"), run.team, name, run.sizes[has_errors], now, now + run.keep_seconds, "", run.id, has_errors
    )
    _add_file(tx, file)
    return file.id


def _delete_some(tx: Transaction, file: StoredFile) -> None:
    db, some = tx.db, f"SELECT position {_OF_RESULTS} ORDER BY position LIMIT ?3"
    if file.key:
        db.rows("DELETE FROM files WHERE key = ?", (file.key,))
        tx.released.add(file.key)
    elif db.rows(
        f"DELETE {_OF_RESULTS} AND position IN ({some}) RETURNING 1", (file.run, int(file.has_errors), db.rows_a_step)
    ):
        return
    db.rows("DELETE FROM stored_files WHERE id = ?", (file.id,))
