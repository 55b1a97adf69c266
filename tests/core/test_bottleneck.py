import pytest
import yaml

from pipeline.core.bottleneck import find_bottleneck
from pipeline.core.config import Rate, StageConfig
from pipeline.core.counters import StageCounters, StageSnapshot
from pipeline.core.records import Worker
from pipeline.core.settings.load import load_config
from pipeline.core.stage_discovery import find_folder
from tests.served import run_command


def stage(name, *states, utilisation=0.0, waiting=0, oldest=0.0, size=8, pace=0.05):
    workers = [
        Worker(f"{name}.{i}", 0, i, "host", "cpu", "loading" if state == "loading" else "ready", batch_size=size)
        for i, state in enumerate(states)
    ]
    busy = {worker.name for worker, state in zip(workers, states, strict=True) if state == "busy"}
    counters = StageCounters(name, recent_busy=utilisation, recent_up=1.0, pace=pace)
    return StageSnapshot(counters, waiting, len(busy), oldest, workers, busy)


QUEUE = {"waiting": 500, "oldest": 30}
CHAINS = {
    "at rest": ([stage("a", "idle"), stage("b", "idle")], "idle", None),
    "light work": ([stage("a", "idle", utilisation=0.3), stage("b", "idle")], "clear", None),
    "a wait for the batch in front": ([stage("a", "busy", waiting=3, oldest=0.2)], "clear", None),
    "a batch that is being filled": ([stage("a", "idle", waiting=3, oldest=4)], "clear", None),
    "the busiest": ([stage("a", "busy", utilisation=0.95), stage("b", "busy", utilisation=0.85)], "full", "a"),
    "a long first call": ([stage("a", "busy", **QUEUE), stage("b", "idle")], "queueing", "a"),
    "two queues": ([stage("a", "busy", **QUEUE), stage("b", "busy", waiting=40, oldest=2)], "queueing", "b"),
    "paused for the next": ([stage("a", "idle", **QUEUE), stage("b", "busy", utilisation=0.9)], "full", "b"),
    "one of two loading": ([stage("a", "busy", "loading", **QUEUE)], "queueing", "a"),
    "loading": ([stage("a", "busy", **QUEUE), stage("b", "loading")], "loading", "b"),
    "no worker": ([stage("a", "loading"), stage("b"), stage("c")], "unstaffed", "b"),
}


@pytest.mark.parametrize("chain", CHAINS)
def test_the_stage_that_is_named(chain):
    stages, kind, name = CHAINS[chain]
    finding = find_bottleneck(stages, {})
    assert (finding.kind, finding.stage) == (kind, name)
    assert finding.summary.startswith(f"{name} ") if name else not finding.remedies


BRANCHES = {"c": StageConfig(after=("a",)), "e": StageConfig(after=("b", "d"))}
"""a is read by b and by c, d follows c, and e joins b and d."""


@pytest.mark.parametrize(
    ("waits", "name"),
    [
        ({"b": 30, "c": 5}, "b"),
        ({"b": 5, "c": 30}, "c"),
        ({"a": 60, "b": 5}, "b"),
        ({"b": 10, "c": 30, "d": 5}, "b"),
        ({"b": 30, "d": 30, "e": 2}, "e"),
    ],
)
def test_of_queues_side_by_side_the_oldest_is_named_and_otherwise_the_later(waits, name):
    stages = [stage(own, "busy", waiting=9 * (own in waits), oldest=waits.get(own, 0)) for own in "abcde"]
    assert find_bottleneck(stages, BRANCHES).stage == name


def test_a_stage_that_has_paused_for_one_of_its_readers_is_not_named():
    stages = [stage("a", "idle", **QUEUE), stage("b", "busy", utilisation=0.9), *(stage(own, "idle") for own in "cde")]
    assert find_bottleneck(stages, BRANCHES).stage == "b"


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (StageConfig(workers=3), [{"workers": 4}]),
        (StageConfig(batch_size=8), [{"batch_size": "auto"}, {"workers": 2}]),
        (StageConfig(max_batch_size=8), [{"max_batch_size": 16}, {"workers": 2}]),
        (StageConfig(batch_size=16), [{"workers": 2}]),  # Memory has held it to 8.
    ],
)
def test_only_a_setting_that_binds_is_offered(config, changes):
    remedies = find_bottleneck([stage("a", "busy", **QUEUE)], {"a": config}).remedies
    assert [yaml.safe_load(remedy.setting) for remedy in remedies] == [{"a": change} for change in changes]


def test_a_larger_batch_is_not_offered_without_inputs_to_fill_it():
    finding = find_bottleneck([stage("a", "busy", waiting=2, oldest=5)], {"a": StageConfig(batch_size=8)})
    assert [remedy.setting for remedy in finding.remedies] == ["a: {workers: 2}"]


@pytest.mark.parametrize("now", [stage("a"), stage("a", "busy", **QUEUE)])
def test_a_stage_whose_workers_start_elsewhere_gets_a_command(now):
    [remedy] = find_bottleneck([now], {"a": StageConfig(workers=0)}).remedies
    assert (remedy.setting, remedy.command) == (None, "pipeline worker --stage a")


def test_tiny_calls_are_merged_only_with_a_neighbour_that_no_other_edge_needs():
    def advice(names, tiny, settings):
        stages = [stage(name, "busy", pace=1e-5, **QUEUE) if name == tiny else stage(name, "idle") for name in names]
        return find_bottleneck(stages, settings).remedies[0].text.partition("Merge it with ")[2]

    assert [advice("abc", tiny, {}) for tiny in "abc"] == ["b.", "a or c.", "b."]
    assert advice("a", "a", {}) == ""
    assert [advice("abcde", tiny, BRANCHES) for tiny in "abcde"] == ["", "", "d.", "c.", ""]


def test_a_listed_pipeline_is_advised_of_no_variable():
    [remedy] = find_bottleneck([stage("a", "busy", **QUEUE)], {}, listed_as="embed").remedies
    assert (remedy.setting, remedy.variable) == ("a: {workers: 2}", None)
    assert "this line" not in remedy.text


def test_each_remedy_works_as_shown_beside_the_config_from_init(tmp_path):
    run_command("init", tmp_path / "model").check_returncode()
    queue, folder = [stage("predictor_2", "busy", **QUEUE)], find_folder(tmp_path / "model")
    settings = [StageConfig(batch_size=8), StageConfig(max_batch_size=8)]
    remedies = [remedy for config in settings for remedy in find_bottleneck(queue, {"predictor_2": config}).remedies]
    before = {"PIPELINE_STAGES_DEFAULT_BATCH_SIZE": "8"}
    stages = load_config(folder, {}, before | dict(remedy.variable.split("=") for remedy in remedies)).stages
    figures = [(config.batch_size, config.workers) for config in stages.values()]
    assert (figures, stages["predictor_2"].max_batch_size) == ([(8, 1), (None, 2)], 16)


@pytest.mark.parametrize(
    ("utilisation", "told", "remedy"), [(0.3, "keeps to its rate_limit", "rate_limit"), (1.0, "all busy", "`16`")]
)
def test_a_queue_is_laid_to_the_rate_limit_only_while_calls_are_to_spare(utilisation, told, remedy):
    settings = {"a": StageConfig(concurrency=8, rate_limit=Rate(0.1))}
    finding = find_bottleneck([stage("a", "busy", utilisation=utilisation, **QUEUE)], settings)
    assert told in finding.summary
    assert remedy in finding.remedies[0].text
