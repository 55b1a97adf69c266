"""The decision on simulated loads, and the limits of the machine."""

import itertools
import math
import random

import pytest

from pipeline.core.config import StageConfig
from pipeline.supervisor.scaling import capacity
from pipeline.supervisor.scaling.decision import Limits, Reading, State, decide

STEP = 0.05


class Simulated:
    """A stage whose calls take `call` seconds, and longer once more than `parallel` run at once."""

    def __init__(self, limits, *, call=0.1, batch_size=4, start=0.5, parallel=math.inf, room=None, seed=1):
        self.limits, self.call, self.batch_size, self.start = limits, call, batch_size, start
        self.parallel, self.room, self.chance = parallel, room, random.Random(seed)
        self.state, self.time, self.waiting = State(limits.least), 0.0, 0
        self.ready_at, self.calls = [0.0] * limits.least, []
        self.records = self.batches = self.busy_seconds = 0
        self.changes, self.longest_queue = [], 0

    def run(self, seconds, rate=lambda time: 0, callers=0):
        """Inputs arrive at random at that rate, and `callers` each send another when theirs is done."""
        for step in range(round(seconds / STEP)):
            self.time += STEP
            self.waiting += self._arrivals(rate(self.time))
            self._work(callers)
            self.longest_queue = max(self.longest_queue, self.waiting)
            if step % 8 == 0:
                self._decide()
        return self

    @property
    def workers(self):
        return sum(at <= self.time for at in self.ready_at)

    @property
    def running(self):
        return sum(size for _, size in self.calls)

    def _arrivals(self, rate):
        count, left = 0, STEP
        while rate and (left := left - self.chance.expovariate(rate)) > 0:
            count += 1
        return count

    def _work(self, callers):
        progress = STEP * min(1, self.parallel / max(1, len(self.calls)))
        self.busy_seconds += STEP * len(self.calls)
        ended = [size for left, size in self.calls if left <= progress + 1e-9]
        self.calls = [(left - progress, size) for left, size in self.calls if left > progress + 1e-9]
        self.records, self.batches = self.records + sum(ended), self.batches + len(ended)
        self.waiting = max(self.waiting, callers - self.running)
        while self.waiting and len(self.calls) < self.workers:
            self.waiting -= (size := min(self.waiting, self.batch_size))
            self.calls.append((self.call * self.chance.choice([0.5, 1, 1, 1, 1, 1.5]), size))

    def _decide(self):
        counts = self.waiting, self.waiting + self.running, min(len(self.calls), self.workers), self.batch_size, 1
        totals = self.records, self.batches, self.busy_seconds
        before = self.state.wanted
        self.state = decide(
            self.limits, self.state, Reading(self.time, self.workers, *counts, *totals, self.start, self.room)
        )
        if (wanted := self.state.wanted) != before:
            assert self.state.reason
            self.changes.append((self.time, wanted))
        self.ready_at = (self.ready_at + [self.time + self.start] * wanted)[:wanted]

    @property
    def counts(self):
        return [wanted for _, wanted in self.changes]


seeds = pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])


@seeds
def test_a_burst_gets_every_worker_within_seconds_and_gives_them_back_within_a_minute(seed):
    stage = Simulated(Limits(1, 8), seed=seed).run(5)
    stage.waiting = 10_000
    assert stage.run(9).workers == 8
    while stage.waiting:
        stage.run(2)
    assert stage.run(55).counts == [2, 4, 8, 1]


def test_a_burst_that_is_over_before_a_model_would_have_loaded_starts_none():
    stage = Simulated(Limits(1, 8), start=60)
    stage.waiting = 2000
    assert (stage.run(120).counts, stage.waiting) == ([], 0)


@seeds
def test_callers_who_wait_keep_a_short_queue_up_and_get_workers_too(seed):
    assert Simulated(Limits(1, 8), seed=seed).run(300, callers=64).counts == [2, 4, 8]


@seeds
def test_a_ramp_only_ever_adds_workers_and_its_queue_stays_short(seed):
    stage = Simulated(Limits(1, 16), seed=seed).run(600, lambda time: time * 0.8)
    assert stage.counts == sorted(stage.counts)
    assert (stage.workers, stage.longest_queue < 400) == (16, True)


@seeds
def test_a_daily_wave_turns_only_where_the_load_does(seed):
    day = 1800
    stage = Simulated(Limits(1, 8), seed=seed).run(2 * day, lambda time: 120 - 119 * math.cos(2 * math.pi * time / day))
    rises = [after > before for before, after in itertools.pairwise([1, *stage.counts])]
    assert [rising for rising, _ in itertools.groupby(rises)] == [True, False, True, False]
    assert (max(stage.counts), stage.counts[-1] <= 2, stage.longest_queue < 400) == (8, True, True)


@seeds
@pytest.mark.parametrize("share", [0.3, 0.6, 0.7, 0.8, 0.95, 1.1, 1.9])
@pytest.mark.parametrize(("call", "batch_size"), [(0.1, 4), (1.0, 1)])
def test_a_steady_load_does_not_flap(share, call, batch_size, seed):
    stage = Simulated(Limits(1, 8), call=call, batch_size=batch_size, seed=seed)
    stage.run(900, lambda _: share * batch_size / call)
    assert len(stage.counts) <= 4, stage.changes


@seeds
def test_a_stage_that_gains_nothing_goes_back_and_tries_ever_more_seldom(seed):
    stage = Simulated(Limits(1, 8), parallel=1, seed=seed).run(2400, callers=500)
    assert stage.counts == [2, 1] * 4
    tries = [time for time, wanted in stage.changes if wanted == 2]
    assert [round((later - earlier) / 300) for earlier, later in itertools.pairwise(tries)] == [1, 2, 4]


def test_a_stage_stops_where_more_workers_stop_helping():
    assert Simulated(Limits(1, 32), parallel=4).run(120, callers=2000).counts == [2, 4, 8, 4]


def test_slow_calls_are_measured_for_long_enough():
    assert Simulated(Limits(1, 4), call=10, batch_size=1).run(400, callers=100).counts == [2, 4]


def test_it_grows_no_further_than_the_machine_has_room():
    assert Simulated(Limits(1, 8), room=3).run(60, callers=500).counts == [2, 3]


def test_an_idle_stage_is_unloaded_and_one_input_brings_back_its_usual_workers():
    stage = Simulated(Limits(2, 2, unload_after=20), call=50)
    stage.waiting = 1
    assert stage.run(24).counts == []
    assert stage.run(80).counts == [0]
    stage.waiting = 30
    assert stage.run(1).counts == [0, 2]


def test_workers_that_others_have_started_are_wanted_while_they_are_in_use():
    state = State(1)
    for time in range(20):
        state = decide(Limits(1, 1024), state, Reading(time, 6, busy_workers=5, busy_seconds=5.0 * time))
    assert state.wanted == 6


@pytest.mark.parametrize(
    ("stage", "each", "expected"),
    [
        (StageConfig(), capacity.Usage(0.01, 100), (8, "free memory")),
        (StageConfig(), capacity.Usage(0.98, 1), (4, "cores")),
        (StageConfig(), capacity.Usage(3.9, 1), (2, "cores")),
        (StageConfig(devices=(0, 1, 2, 3, 4, 5), ranks=2), capacity.Usage(0, 1), (3, "devices")),
        (StageConfig(devices=()), capacity.Usage(0, 1000), (2, "free memory")),
    ],
)
def test_room_is_the_least_that_memory_cores_and_devices_allow(stage, each, expected):
    assert capacity.room(stage, 2, each, cores=4, free=1000) == expected


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "5000\n", "memory.current": "4000\n", "memory.stat": "anon 3\ninactive_file 500\n"},
        {"memory/memory.limit_in_bytes": "5000", "memory/memory.usage_in_bytes": "3500", "memory.max": "max\n"},
    ],
)
def test_free_memory_is_within_the_cgroups_limit(tmp_path, files):
    assert capacity.free_memory(tmp_path) > 1500
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert capacity.free_memory(tmp_path) == 1500
