"""Deciding which of a group of new jobs get in, and writing those."""

import os
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from pipeline.core.graph import INPUT
from pipeline.core.jobs import Admission, KeyReused, NewJob, Options, UnknownFunction
from pipeline.core.records import Record
from pipeline.core.states import Flag
from pipeline.core.teams import NO_TEAM, stored_priority
from pipeline.index.spool import Draft
from pipeline.index.sql import tasks
from pipeline.index.sql.jobs.ids import TOKEN_LENGTH, public_id
from pipeline.index.sql.jobs.quotas import Quotas
from pipeline.index.sql.records import fan_out
from pipeline.index.sql.records.part_pages import Cell
from pipeline.index.sql.task_kinds import Kind, Task
from pipeline.index.sql.transaction import Transaction
from pipeline.index.sql.workers import direct_dispatch

_INSERT_JOB = """
INSERT INTO jobs (
    id, token, stage_list, total, open, state, keep_briefly, phase, due, opened_at, queue_timeout, created_at,
    key, fingerprint, has_options, team, metadata
) VALUES (?1, ?2, ?3, ?4, ?4, 0, ?5, 0, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14)
"""
_INSERT_RECORD = """
INSERT INTO records (id, queue_order, job, stage, priority, deadline, since, size, file, value, flags)
VALUES (?1, ?1, ?2, 0, ?3, ?4, ?5, ?6, ?7, ?8, ?9)
"""
_STEPS_AT_ONCE = 4
_WITH_KEY = "SELECT token, id, fingerprint FROM jobs WHERE key = ?"


class SubmissionGroup:
    """Jobs that are committed together. They must come in the order of the draft's values."""

    def __init__(self, tx: Transaction, draft: Draft, jobs: Sequence[NewJob]) -> None:
        self._tx = tx
        self._draft = draft
        self._tokens = os.urandom(len(jobs) * TOKEN_LENGTH // 2).hex()
        self._created_at = time.time()
        self._end = 0
        self._jobs: list[tuple[Any, ...]] = []
        self._records: list[tuple[Any, ...]] = []
        self._keys: dict[str, tuple[str, bytes | None]] = {}
        self._is_plain = not (draft.written or _forks(tx))
        self._inputs_a_step = tx.db.records_a_step(INPUT)
        if keys := {_stored_key(job) for job in jobs if job.key is not None}:
            tx.db.lock_keys(keys)
            self._stored_keys = {key: tx.db.rows(_WITH_KEY, (key,)) for key in keys}
        teams = [job.team for job in jobs if job.team is not None]
        self._quotas, self._has_teams = Quotas(tx, teams), bool(teams)
        # Jobs that are refused leave a gap in the ids.
        self._next_id: int = tx.db.reserve_ids(sum([len(job.inputs) or 1 for job in jobs]) or 1, for_parts=False)[0][0]
        tx.load()

    def admit(self, job: NewJob) -> Admission:
        tx, draft, total, key, options = (
            self._tx,
            self._draft,
            len(job.inputs),
            job.key and _stored_key(job),
            job.options,
        )
        summary, now, start = tx.summary, tx.now, self._end
        end = self._end = start + total
        if key is not None and (known := self._keys.get(key) or self._job_with_key(key)):
            return known[0] if known[1] == job.fingerprint else KeyReused()
        if options and options.function and isinstance(lack := summary.lacks(options.function), UnknownFunction):
            return lack
        if full := self._quotas.take(total, job.team, leaves_half=options is not None and options.is_of_file):
            return full
        team = NO_TEAM if job.team is None else job.team.number
        priority = stored_priority(team, job.priority) if team else job.priority
        number, at = self._next_id, len(self._jobs) * TOKEN_LENGTH
        token = self._tokens[at : at + TOKEN_LENGTH]
        self._next_id += total or 1
        summary.count(0, priority, total, sum(draft.sizes[start:end]))
        flags = self._keep_options(number, options) if options else 0
        brief = job.brief and not (options and options.files)
        times = now + job.queue_timeout, now, job.queue_timeout, self._created_at
        self._jobs.append(
            (
                number,
                token,
                summary.stage_list,
                total,
                brief,
                *times,
                key,
                job.fingerprint,
                bool(options),
                team,
                job.metadata,
            )
        )
        shared = number, priority, now + job.queue_timeout, now
        if total > _STEPS_AT_ONCE * self._inputs_a_step and not tx.db.is_concurrent:
            end = start + _STEPS_AT_ONCE * self._inputs_a_step
            self._add_later(number, number - start, end, (*shared, flags))
        for at in range(start, end):
            self._records.append(
                (number + at - start, *shared, draft.sizes[at], draft.files[at], draft.cells[at], flags)
            )
        id = public_id(token, number)
        if key is not None:
            self._keys[key] = (id, job.fingerprint)
        if not total:
            tx.jobs.end(number)
        return id

    def write(self) -> None:
        tx, records = self._tx, self._records
        tx.summary_changed = bool(self._jobs) or self._has_teams  # A team's refusals are counted.
        tx.db.each(_INSERT_JOB, self._jobs)
        if records:
            _insert(tx, records)
            if self._is_plain and direct_dispatch.is_wanted(tx, 0, len(records)):
                direct_dispatch.dispatch(tx, 0, [(*row[:2], 0, *row[2:6], b"", row[7]) for row in records])

    def _add_later(self, job: int, offset: int, start: int, shared: tuple[Any, ...]) -> None:
        """Leaves the job's inputs from `start` on as tasks, where writing them would hold up every other writer."""
        tx, draft = self._tx, self._draft
        for first in range(start, self._end, self._inputs_a_step):
            page = slice(first, min(first + self._inputs_a_step, self._end))
            content = shared, draft.sizes[page], draft.files[page], draft.cells[page]
            tasks.add(tx, job, Kind.ADD_INPUTS, first + offset, content=content)
        for file in draft.written:
            tasks.add(tx, job, Kind.RELEASE_FILE, file=file)

    def _keep_options(self, number: int, options: Options) -> int:
        """Returns the flags for the job's records."""
        names = None if options.names is None else msgspec.msgpack.encode(options.names)
        row = (
            number,
            options.function,
            options.webhook,
            options.params,
            names,
            options.webhook_format,
            options.is_of_file,
            options.trace,
        )
        self._tx.db.rows("INSERT INTO options VALUES (?, ?, ?, ?, ?, ?, ?, '', ?)", row)
        if options.files:
            self._tx.attach(number, options.files)
        self._is_plain = False
        return (
            Flag.PARAMS * bool(options.params) | Flag.NAMED * bool(options.function) | Flag.TRACED * bool(options.trace)
        )

    def _job_with_key(self, key: str) -> tuple[str, bytes | None] | None:
        return next(((public_id(token, id), fingerprint) for token, id, fingerprint in self._stored_keys[key]), None)


def add_inputs(tx: Transaction, task: Task) -> None:
    """They were counted when their job was admitted."""
    (*shared, flags), *columns = msgspec.msgpack.decode(task.content or b"")
    values = list(zip(*columns, strict=True))
    _insert(tx, [(id, *shared, *value, flags) for id, value in enumerate(values, task.record)])
    tx.budget -= len(values)


def _stored_key(job: NewJob) -> str:
    """Each team has keys of its own. No header can hold the line break, so no plain key can pass for a team's."""
    return f"{job.team.number}\n{job.key}" if job.team and job.team.number else job.key or ""


def _forks(tx: Transaction) -> bool:
    return len(tx.db.graph.readers[INPUT]) > 1


def _insert(tx: Transaction, rows: Sequence[tuple[Any, ...]]) -> None:
    """For inputs that have been counted at the first stage."""
    tx.db.each(_INSERT_RECORD, rows)
    tx.wakeups.add(0)
    if _forks(tx):
        inputs = []
        for id, job, priority, deadline, since, size, file, value, flags in rows:
            tx.summary.count(0, priority, -1, -size)
            record = Record(id, job, INPUT, priority, deadline, since, size, b"", b"", flags)
            inputs.append((record, Cell(size, file, value)))
        fan_out.fork(tx, inputs, [row[0] for row in rows])
