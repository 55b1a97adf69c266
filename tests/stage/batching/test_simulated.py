"""The automatic choice against the best fixed setting, on costs and loads of many shapes."""

from dataclasses import replace

import pytest

from tests.stage.batching import simulation
from tests.stage.batching.simulation import MS, Scenario, Simulation, best_fixed, flat, light, merit

# Each cost, with a rate of arrivals that keeps one stage of it busy.
SHAPES = {
    "flat": (flat, 600),
    "linear": (simulation.linear, 300),
    "padded": (simulation.padded, 250),
    "unpadded": (simulation.unpadded, 700),
    "quadratic": (simulation.quadratic, 200),
    "crowded": (simulation.crowded, 450),
    "steps of 8": (simulation.stepped(8), 450),
    "steps of 50": (simulation.stepped(50), 900),
    "noisy": (simulation.noisy, 700),
    "drifting": (simulation.drifting, 400),
}


def loads(cost, rate):
    """Each with the fixed sizes that can differ under it."""
    return {
        "a few callers, three stages": (Scenario([cost] * 3, callers=12), (1, 2, 4, 6, 12)),
        "many callers, two stages": (Scenario([light, cost], callers=70), (2, 4, 8, 12, 32, 50, 70)),
        "open loop": (Scenario([cost], rate=rate), (1, 2, 4, 8, 12, 50)),
    }


@pytest.mark.parametrize(
    "load", [pytest.param(load, marks=[pytest.mark.slow] * ("a few" not in load)) for load in loads(flat, 1)]
)
@pytest.mark.parametrize("shape", SHAPES)
def test_it_comes_within_a_tenth_of_the_best_fixed_setting(shape, load):
    scenario, sizes = loads(*SHAPES[shape])[load]
    # Where the rare slow calls happen to fall moves one noisy run by 15%, whichever chooser it has.
    scenario = replace(scenario, seconds=4.0, runs=4 if shape == "noisy" else 1)
    assert merit(scenario) >= 0.9 * best_fixed(scenario, sizes)[0]


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario([flat] * 3, callers=4),
        Scenario([flat], callers=24, workers=2),
        Scenario([flat], rate=15, burst=10),
        Scenario([flat], rate=60),
        Scenario([simulation.linear] * 3, callers=1, inputs=16),
        Scenario([simulation.affine] * 3, callers=1, inputs=16),
    ],
    ids=["one caller more than stages", "two workers", "bursts", "sparse", "one job, linear", "one job, mostly fixed"],
)
@pytest.mark.slow
def test_it_does_so_under_awkward_loads_too(scenario):
    assert merit(scenario) >= 0.9 * best_fixed(scenario, (1, 2, 4, 8, 12, 24))[0]


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_lone_caller_never_waits(shape, stages):
    outcome = Simulation(Scenario([SHAPES[shape][0]] * stages, callers=1, seconds=1.0)).run()
    assert outcome.latencies
    assert outcome.waits == 0


def test_a_short_wait_brings_returning_callers_into_one_batch():
    assert merit(Scenario([light, flat], callers=32, seconds=2.0)) > 0.9 * 32 / (13.5 * MS)


def test_grouping_by_size_beats_any_fixed_setting_on_a_padding_model():
    scenario = Scenario([simulation.padded], callers=64, seconds=3.0)
    assert merit(scenario) > 1.5 * best_fixed(scenario, (1, 2, 4, 8, 16, 64))[0]


@pytest.mark.parametrize(("disturb", "share"), [(lambda cost: cost, 0.9), (simulation.with_a_neighbour, 0.8)])
@pytest.mark.slow
def test_a_deep_queue_does_not_tempt_it_into_large_batches_that_pad(disturb, share):
    scenario = Scenario([light, disturb(simulation.truncating)], callers=16, inputs=32, seconds=30.0, runs=3)
    assert merit(scenario) >= share * best_fixed(scenario, (1, 4), (0.0,))[0]


def test_noise_does_not_hold_batches_below_the_top_of_a_step():
    def cost(lengths, progress, rng):
        return simulation.stepped(32)(lengths, progress, rng) + rng.expovariate(1 / (0.4 * MS))

    runs = [Simulation(Scenario([cost] * 3, callers=128, seed=seed)).run() for seed in range(3)]
    counts = [count for run in runs for time, _, count in run.batches if time > 2.0]
    assert counts.count(32) > 0.8 * len(counts)


def test_waiting_stops_soon_after_the_other_callers_leave():
    busy = Simulation(Scenario([flat], callers=32, seconds=1.0))
    assert busy.run().waits > 0
    batcher = busy.workers[0][0].chooser
    quiet = Simulation(Scenario([flat], callers=1, seconds=1.5), lambda _: batcher)
    assert max(quiet.run().latencies) < 11 * MS
