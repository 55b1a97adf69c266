"""Turns a snapshot of one pipeline into Prometheus's metrics."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from pipeline.core.child_protocol.specs import ServedPipeline
from pipeline.core.counters import SECONDS, SIZES, WEBHOOK_OUTCOMES, Counters, Histogram, Snapshot, TeamCounters
from pipeline.core.jobs import ENDINGS
from pipeline.core.teams import NO_TEAM, Team, plain_keys


def families_of(snapshot: Snapshot, served: ServedPipeline, only_team: int | None = None) -> list[Metric]:
    counters, name = snapshot.counters, served.config.listed_as
    jobs = CounterMetricFamily("pipeline_jobs", "Jobs that have ended.", labels=["status"])
    for state, status in ENDINGS.items():
        jobs.add_metric([status], counters.jobs[state])
    seconds = HistogramMetricFamily("pipeline_job_seconds", "Time from a job's submission to its end.")
    _add_histogram(seconds, [], SECONDS, counters.job_seconds)
    webhooks = CounterMetricFamily("pipeline_webhook_tries", "Tries to deliver a webhook.", labels=["outcome"])
    for outcome, count in zip(WEBHOOK_OUTCOMES, counters.webhooks, strict=True):
        webhooks.add_metric([outcome], count)
    families = [jobs, seconds, webhooks, *_counters(snapshot), *_gauges(snapshot, served), *_histograms(snapshot)]
    if teams := served.config.teams.values():
        shown = [team for team in (plain_keys(), *teams) if team.may_call(name) and only_team in (None, team.number)]
        families += _usage(snapshot, shown)
    for family in families if name else ():
        family.samples = [sample._replace(labels={"pipeline": name, **sample.labels}) for sample in family.samples]
    return families


def up(pipelines: Mapping[str, bool]) -> Metric:
    family = GaugeMetricFamily("pipeline_up", "Whether it is served, and its index answers.", labels=["pipeline"])
    for name, is_up in pipelines.items():
        family.add_metric([name], is_up)
    return family


def _counters(snapshot: Snapshot) -> list[Metric]:
    records = CounterMetricFamily("pipeline_records", "Records that have left the stage.", labels=["stage", "outcome"])
    invalid = CounterMetricFamily(
        "pipeline_invalid_inputs", "Failed records that were their callers' mistakes.", labels=["stage"]
    )
    busy = CounterMetricFamily("pipeline_busy_seconds", "Time that workers spent in the predictor.", labels=["stage"])
    up = CounterMetricFamily("pipeline_up_seconds", "Time for which workers were loaded.", labels=["stage"])
    restarts = CounterMetricFamily("pipeline_worker_restarts", "Workers replaced.", labels=["stage", "reason"])
    for counters in snapshot.counters.stages:
        for state, outcome in ENDINGS.items():
            records.add_metric([counters.name, outcome], counters.records[state])
        invalid.add_metric([counters.name], counters.invalid)
        busy.add_metric([counters.name], counters.batch_seconds.sum)
        up.add_metric([counters.name], counters.up_seconds)
        for reason, count in counters.restarts_by_reason().items():
            restarts.add_metric([counters.name, reason], count)
    return [records, invalid, busy, up, restarts]


def _gauges(snapshot: Snapshot, served: ServedPipeline) -> list[Metric]:
    depth = GaugeMetricFamily("pipeline_queue_depth", "Records that wait for the stage.", labels=["stage"])
    delayed = GaugeMetricFamily("pipeline_queue_delayed", "Those that a Retry has put back.", labels=["stage"])
    oldest = GaugeMetricFamily("pipeline_queue_oldest_seconds", "Wait of the oldest record.", labels=["stage"])
    workers = GaugeMetricFamily("pipeline_workers", "Workers, by what they are doing.", labels=["stage", "state"])
    wanted = GaugeMetricFamily("pipeline_workers_wanted", "Workers that the stage should have.", labels=["stage"])
    versions = GaugeMetricFamily("pipeline_workers_loaded", "Loaded workers, by version.", labels=["stage", "version"])
    for stage in snapshot.stages:
        loaded = Counter(worker.version for worker in stage.workers if worker.state == "ready")
        for version in sorted(loaded or filter(None, [served.versions.get(stage.counters.name)])):
            versions.add_metric([stage.counters.name, version], loaded[version])
        wanted.add_metric([stage.counters.name], served.workers_wanted(stage.counters.name))
        depth.add_metric([stage.counters.name], stage.waiting)
        delayed.add_metric([stage.counters.name], stage.delayed)
        oldest.add_metric([stage.counters.name], stage.oldest_seconds)
        states = list(map(stage.state_of, stage.workers))
        for state in ("loading", "idle", "busy"):
            workers.add_metric([stage.counters.name, state], states.count(state))
    return [depth, delayed, oldest, workers, wanted, versions]


def _histograms(snapshot: Snapshot) -> list[Metric]:
    wait = HistogramMetricFamily("pipeline_queue_wait_seconds", "Wait of a record for its batch.", labels=["stage"])
    size = HistogramMetricFamily("pipeline_batch_size", "Records in a batch.", labels=["stage"])
    seconds = HistogramMetricFamily("pipeline_batch_seconds", "Time of a batch in the predictor.", labels=["stage"])
    for counters in snapshot.counters.stages:
        _add_histogram(wait, [counters.name], SECONDS, counters.queue_wait)
        _add_histogram(size, [counters.name], SIZES, counters.batch_size)
        _add_histogram(seconds, [counters.name], SECONDS, counters.batch_seconds)
    return [wait, size, seconds]


def _usage(snapshot: Snapshot, teams: Iterable[Team]) -> list[Metric]:
    inputs = CounterMetricFamily("pipeline_team_inputs", "Inputs that were accepted.", labels=["team"])
    jobs = CounterMetricFamily("pipeline_team_jobs", "Jobs that have ended.", labels=["team", "status"])
    busy = CounterMetricFamily(
        "pipeline_team_busy_seconds", "The team's part of the predictors' time.", labels=["team"]
    )
    refused = CounterMetricFamily("pipeline_team_refusals", "Jobs that a quota refused.", labels=["team", "quota"])
    unfinished = GaugeMetricFamily("pipeline_team_unfinished_inputs", "Inputs that have not ended.", labels=["team"])
    for team in teams:
        used = snapshot.counters.of_team(team.number) if team.number else _of_plain_keys(snapshot.counters)
        inputs.add_metric([team.name], used.inputs)
        for state, status in ENDINGS.items():
            jobs.add_metric([team.name, status], used.jobs[state])
        busy.add_metric([team.name], used.busy_seconds)
        refused.add_metric([team.name, "queued"], used.past_queued)
        refused.add_metric([team.name, "rate_limit"], used.past_rate_limit)
        unfinished.add_metric([team.name], snapshot.unfinished.get(team.number, 0))
    return [inputs, jobs, busy, refused, unfinished]


def _of_plain_keys(counters: Counters) -> TeamCounters:
    teams = sum(counters.teams.values(), TeamCounters())
    jobs = [total - of_teams for total, of_teams in zip(counters.jobs, teams.jobs, strict=True)]
    seconds = sum(stage.batch_seconds.sum for stage in counters.stages) - teams.busy_seconds
    # Unrounded, the difference would wobble, and Prometheus takes any fall of a counter for a restart.
    return TeamCounters(counters.of_team(NO_TEAM).inputs, jobs, max(0.0, round(seconds, 2)))


def _add_histogram(family: HistogramMetricFamily, labels: list[str], bounds: Sequence[float], kept: Histogram) -> None:
    edges = [*(str(float(bound)) for bound in bounds), "+Inf"]
    family.add_metric(labels, list(zip(edges, accumulate(kept.counts), strict=True)), kept.sum)
