"""Builds the JSON that only the dashboard reads. These shapes are not public, and change with the page."""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from pipeline.core.bottleneck import Finding
from pipeline.core.config import StageConfig
from pipeline.core.counters import StageSnapshot
from pipeline.core.graph import Graph
from pipeline.core.jobs import RESULTS_A_READ, Job, Sample, Status
from pipeline.core.states import Failure
from pipeline.http.dashboard.plot_points import Point
from pipeline.index.contract import Jobs

_FAILURES_SHOWN = 5
_LONGEST_MESSAGE = 300
_BAD_ENDINGS: tuple[Status, ...] = ("failed", "timed_out")


class WorkerView(Struct):
    pid: int
    host: str
    state: str
    hardware: str
    is_remote: bool
    load: float | None
    memory: int | None
    load_seconds: float | None
    batch_size: int | None
    max_wait: float | None


class StageView(Struct):
    name: str
    after: list[str]
    waiting: int
    delayed: int
    running: int
    oldest_seconds: float
    workers: list[WorkerView]
    functions: list[str]
    restarts: dict[str, int]
    is_on_demand: bool


class Overview(Struct):
    now: float
    started_at: float
    is_draining: bool
    trouble: str | None
    """Why a job could not be stored now."""
    finding: Finding
    stages: list[StageView]
    jobs: dict[Status, int]
    is_team: bool
    points: Sequence[Point]


class FormView(Struct):
    """The example. Its JSON is written here, because a browser would round the large integers."""

    name: str
    texts: list[str] | None
    inputs: str
    params: str
    has_files: bool
    largest_body: int


class JobView(Struct):
    """A job without its results. The public routes round times to milliseconds, which is all that some jobs take."""

    id: str
    status: Status
    done: int
    total: int
    queue_position: int | None
    created_at: float
    finished_at: float | None
    after: dict[str, list[str]] = {}
    """The sources of each of its stages."""


class FailureView(Struct):
    id: str
    status: Status
    finished_at: float
    stage: str
    code: str
    message: str
    failed: int
    total: int


def job(summary: Job, graph: Graph) -> JobView:
    """A job is not stored with its graph, so one that went through other stages is shown as a chain."""
    if summary.stages != graph.names:
        graph = Graph(dict.fromkeys(summary.stages, StageConfig()))
    after = {name: graph.after(at) for at, name in enumerate(graph.names)}
    return replace(msgspec.convert(summary, JobView, from_attributes=True), after=after)


def form(sample: Sample, folder: str, largest_body: int) -> FormView:
    texts = sample.inputs if all(isinstance(value, str) for value in sample.inputs) else None
    inputs = "[\n" + ",\n".join(f"  {_as_json(value)}" for value in sample.inputs) + "\n]" if sample.inputs else ""
    params = _as_json(sample.params) if sample.params else ""
    return FormView(sample.name or folder, texts, inputs, params, sample.has_files, largest_body)


class Failures:
    """Finding why a job failed reads all its results, so each is read once."""

    def __init__(self, team: int | None) -> None:
        self._team = team
        self._known: dict[tuple[str, float | None], FailureView | None] = {}

    def latest(self, jobs: Jobs) -> list[FailureView]:
        listed = [job for status in _BAD_ENDINGS for job in jobs.page(status, None, _FAILURES_SHOWN, self._team).jobs]
        listed.sort(key=lambda job: job.finished_at or 0.0, reverse=True)
        shown = {(job.id, job.finished_at): job for job in listed[:_FAILURES_SHOWN]}
        self._known = {key: self._known.get(key) or _failure(jobs, job) for key, job in shown.items()}
        return [view for view in self._known.values() if view]


def _failure(jobs: Jobs, job: Job) -> FailureView | None:
    """None if the job was retried or forgotten since it was listed."""
    first, count = None, 0
    for start in range(0, job.total, RESULTS_A_READ):
        found = jobs.results(job.id, start, min(RESULTS_A_READ, job.total - start))
        if found is None or found.finished_at != job.finished_at:
            return None
        bad = [(result.stage, result.outcome) for result in found.results if isinstance(result.outcome, Failure)]
        first, count = first or next(iter(bad), None), count + len(bad)
    if first is None or job.finished_at is None:
        return None
    stage, failure = first
    message = failure.message[:_LONGEST_MESSAGE]
    return FailureView(job.id, job.status, job.finished_at, job.stages[stage], failure.code, message, count, job.total)


def stage_view(stage: StageSnapshot, after: list[str], on_demand: Collection[str]) -> StageView:
    workers = [
        replace(msgspec.convert(worker, WorkerView, from_attributes=True), state=stage.state_of(worker))
        for worker in stage.workers
    ]
    functions = sorted({function for worker in stage.workers for function in worker.functions})
    counters = stage.counters
    return StageView(
        counters.name,
        after,
        stage.waiting,
        stage.delayed,
        stage.running,
        stage.oldest_seconds,
        workers,
        functions,
        counters.restarts,
        counters.name in on_demand,
    )


def _as_json(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
