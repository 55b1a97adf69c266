"""Finds the stage that holds the pipeline back, and suggests remedies."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from pipeline.core.config import MOST_CONCURRENCY, StageConfig
from pipeline.core.counters import StageSnapshot
from pipeline.core.graph import Graph
from pipeline.core.records import Worker
from pipeline.core.settings.environment import variable_for

_NEARLY_FULL = 0.8
_IDLE = 0.02
_LASTING_SECONDS = 1.0
"""A shorter wait is the ordinary one for the batch in front."""
_TINY_CALL_SECONDS = 0.002
_SLOW_DOWN = "See that the service which it calls is up. If that limits its callers, set `rate_limit` just below."


class Remedy(Struct, frozen=True):
    """One thing to try."""

    text: str
    setting: str | None = None
    """The stage and its new setting, in YAML. It has to be merged into what config.yaml has under `stages:`."""
    command: str | None = None
    variable: str | None = None
    """The same setting as NAME=VALUE. A variable beats the file, so this works whatever config.yaml holds."""


class Finding(Struct, frozen=True):
    """What limits the pipeline now. The remedies come likeliest first."""

    kind: Literal["idle", "clear", "full", "queueing", "loading", "unstaffed"]
    stage: str | None
    summary: str
    remedies: Sequence[Remedy] = ()


def find_bottleneck(
    stages: Sequence[StageSnapshot],
    settings: Mapping[str, StageConfig],
    on_demand: Collection[str] = (),
    listed_as: str = "",
) -> Finding:
    """The stages that are `on_demand` need no worker until an input waits for them.

    A pipeline that is `listed_as` one of several is advised of no variable, since that would apply to all of them.
    """

    def config(stage: StageSnapshot) -> StageConfig:
        return settings.get(stage.counters.name, StageConfig())

    graph = Graph({stage.counters.name: config(stage) for stage in stages})
    unloaded = [stage for stage in stages if stage.counters.name in on_demand and not (stage.workers or stage.waiting)]
    lacking = [stage for stage in stages if not _loaded(stage) and stage not in unloaded]
    # A stage that is loading needs only patience, so one with no worker at all is named first.
    if lacking := sorted(lacking, key=lambda stage: bool(stage.workers)):
        return _without_workers(lacking[0], config(lacking[0]))
    findings = [_queueing(stage, config(stage), graph, listed_as) for stage in stages]
    queues = {at: finding for at, finding in enumerate(findings) if finding}
    # Of two stages with queues the later is the slower, since it fell behind what the earlier let through. Of two that
    # are side by side, it is the one whose inputs have waited longer, however many they are.
    if last := [at for at in queues if not any(graph.leads_to(at, other) for other in queues)]:
        return queues[max(last, key=lambda at: stages[at].oldest_seconds)]
    stages = list(filter(_loaded, stages))
    stage = max(stages, key=lambda stage: stage.counters.utilisation, default=None)
    if stage and stage.counters.utilisation >= _NEARLY_FULL:
        summary = f"{stage.counters.name} is the bottleneck: its workers are nearly always busy."
        return Finding("full", stage.counters.name, summary, _remedies(stage, config(stage), graph, listed_as))
    if any(stage.waiting or stage.running or stage.counters.utilisation > _IDLE for stage in stages):
        return Finding("clear", None, "No bottleneck: no queue is building up.")
    if names := ", ".join(stage.counters.name for stage in unloaded):
        return Finding("idle", None, f"There is nothing to do. Unloaded until the next input comes: {names}.")
    return Finding("idle", None, "Every stage is loaded, and has next to nothing to do.")


def _loaded(stage: StageSnapshot) -> list[Worker]:
    return [worker for worker in stage.workers if worker.state == "ready"]


def _queueing(stage: StageSnapshot, config: StageConfig, graph: Graph, listed_as: str) -> Finding | None:
    """Utilisation cannot tell, because a call counts only once it ends.

    A queue before an idle worker is no sign: the stage is filling a batch, or has paused for a reader. What
    waits at a join for another branch is in no queue.
    """
    is_lasting = stage.waiting > stage.delayed and stage.oldest_seconds >= _LASTING_SECONDS
    if stage.delayed > stage.waiting / 2:
        cause, remedies = "its predictor answers with Retry", [Remedy(_SLOW_DOWN)]
    elif is_lasting and config.rate_limit and stage.counters.utilisation < _NEARLY_FULL:
        cause, remedies = "it keeps to its rate_limit", [Remedy("If its service allows more, raise `rate_limit`.")]
    elif is_lasting and all(worker.name in stage.busy for worker in _loaded(stage)):
        cause, remedies = "its workers are all busy", _remedies(stage, config, graph, listed_as)
    else:
        return None
    name, waiting = stage.counters.name, "1 input waits" if stage.waiting == 1 else f"{stage.waiting:,} inputs wait"
    return Finding("queueing", name, f"{name} is the bottleneck: {cause}, and {waiting}.", remedies)


def _without_workers(stage: StageSnapshot, config: StageConfig) -> Finding:
    name = stage.counters.name
    if stage.workers:
        return Finding("loading", name, f"{name} is loading. Jobs are accepted, and wait for it.")
    if config.workers:
        remedy = Remedy("One is being started. If this lasts, the notices and the log say why.")
    else:
        remedy = _start_elsewhere(name, "The server starts none for it, so start one yourself.")
    return Finding("unstaffed", name, f"{name} has no worker, so nothing gets past it.", [remedy])


def _remedies(stage: StageSnapshot, config: StageConfig, graph: Graph, listed_as: str) -> list[Remedy]:
    name, remedies = stage.counters.name, []
    size = max(worker.batch_size or 1 for worker in _loaded(stage))

    def change(text: str, key: str, value: object) -> None:
        text, setting = f"{text} Set this stage's `{key}` to `{value}` in", f"{name}: {{{key}: {value}}}"
        if listed_as:
            remedies.append(Remedy(f"{text} this pipeline's config.yaml, and then restart.", setting))
        else:
            text += " config.yaml, or run this line, and then restart:"
            remedies.append(Remedy(text, setting, variable=f"{variable_for(('stages', name, key))}={value}"))

    # A worker that takes fewer than it may has found no gain in more, or has run out of memory.
    if stage.waiting > size == config.batch_size:
        change(f"Batches are fixed at {size}, and more are waiting. Let it find the best size.", "batch_size", "auto")
    elif stage.waiting > size >= config.max_batch_size and config.batch_size is None:
        change(f"Batches have reached their limit of {size}. Raise it.", "max_batch_size", 2 * size)
    if 0 < stage.counters.pace * size < _TINY_CALL_SECONDS and (others := " or ".join(_can_merge_with(name, graph))):
        remedies.append(Remedy(f"Its calls cost about as little as the commit after each. Merge it with {others}."))
    if 1 < config.concurrency <= MOST_CONCURRENCY // 2:
        change("If what it waits for can take more, make more calls at once.", "concurrency", 2 * config.concurrency)
    if config.workers and config.max_workers:
        if len(stage.workers) >= config.max_workers:
            change("It has grown as far as it may. Let it grow further.", "max_workers", 2 * config.max_workers)
    elif config.workers:
        change("With a core or device memory to spare, add a worker.", "workers", config.workers + 1)
    else:
        remedies.append(_start_elsewhere(name, "Start another worker."))
    return remedies


def _can_merge_with(name: str, graph: Graph) -> list[str]:
    """Its neighbours along an edge that is the only way out of one stage and the only way into the other."""
    own = graph.names.index(name)
    edges = [(at, reader) for at in range(graph.end - 1) for reader in graph.readers[at]]
    lone = [(at, reader) for at, reader in edges if len(graph.readers[at]) == 1 == len(graph.sources[reader])]
    return [graph.names[at] for edge in lone if own in edge for at in edge if at != own]


def _start_elsewhere(name: str, text: str) -> Remedy:
    return Remedy(f"{text} Run this in the pipeline's folder:", command=f"pipeline worker --stage {name}")
