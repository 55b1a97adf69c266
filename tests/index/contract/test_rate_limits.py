"""One rate over all of a stage's workers."""

import pytest

from pipeline.core.backlog import Offer
from pipeline.core.config import Limits, Rate, StageConfig
from pipeline.core.records import Batch, Idle, ManyOutput
from tests.index.rig import Take, stages, values


def calls_in(rig, seconds, *, late=0.0, most=100):
    """The time and size of each call, when three workers take turns and each asks `late` seconds after it may."""
    workers, calls, until = [rig.worker() for _ in range(3)], [], rig.time + seconds
    while rig.time < until:
        workers.append(worker := workers.pop(0))
        if isinstance(turn := rig.index.claim(worker, Take(most)), Idle):
            rig.time += turn.wait + late + 1e-9
        else:
            calls.append((rig.time, len(turn.records)))
            rig.finish(worker, turn)
    return calls


@pytest.mark.parametrize(
    ("batch_size", "most", "late"), [(None, 100, 0.0), (None, 1, 0.008), (None, 100, 0.3), (8, 8, 0.008)]
)
@pytest.mark.slow_on_postgres
def test_inputs_stay_under_the_rate_in_every_second_and_use_most_of_it(rig, batch_size, most, late):
    rig.restart(stages=stages("one", rate_limit=Rate(1 / 25), batch_size=batch_size))
    rig.submit(*[b"x"] * 120)
    calls = calls_in(rig, 3, late=late, most=most)
    for start, first in calls:
        assert sum(size for at, size in calls if start <= at <= start + 1) <= 25 + first
    counted = calls[:-1] if batch_size else calls[1:]
    assert (0.85 if late > 0.1 else 0.95) * 25 <= sum(size for _, size in counted) / (calls[-1][0] - calls[0][0]) <= 25
    if late < 0.1:
        assert {size for _, size in calls[1:]} == {batch_size or 1}


def test_a_rate_of_calls_leaves_batches_their_size(rig):
    rig.restart(stages=stages("one", rate_limit=Rate(10.0, counts_calls=True)))
    rig.submit(*[b"x"] * 100)
    assert [size for _, size in calls_in(rig, 25, most=20)] == [20] * 3


def test_a_quiet_hour_saves_up_one_seconds_batch_at_most(rig):
    rig.restart(stages=stages("one", rate_limit=Rate(0.1)))
    rig.time += 3600
    rig.submit(*[b"x"] * 100)
    assert [size for _, size in calls_in(rig, 0.05)] == [9]


def test_other_calls_take_their_turns_among_the_claims(rig):
    rig.restart(stages=stages("one", rate_limit=Rate(10.0), batch_size=4))
    rig.submit(*[b"x"] * 8)
    worker, _ = rig.hold(most=4)
    assert rig.index.reserve_call(worker, 1, 5.0) is None
    assert [rig.index.reserve_call(worker, 2) for _ in range(2)] == pytest.approx([40, 60], rel=0.01)
    assert rig.hold()[1].wait == pytest.approx(80, rel=0.01)


def test_an_idle_worker_is_not_handed_a_batch_past_the_rate(rig):
    rig.restart(stages=stages("one", rate_limit=Rate(10.0)))
    worker, chooser = rig.worker(), Take(offer=Offer(8, True))
    rig.index.reserve_call(worker, 1)
    assert rig.index.claim(worker, chooser) == Idle()
    rig.submit(b"a")
    assert rig.index.wait(worker, 0) is None
    assert not isinstance(rig.index.claim(worker, chooser), Batch)


def test_a_restart_gives_no_fresh_allowance_but_a_higher_rate_counts_at_once(rig):
    rig.restart(stages=stages("one", rate_limit=Rate(3600.0)))
    rig.submit(b"a", b"b")
    assert rig.run(0) == [b"a"]
    rig.restart()
    assert rig.hold()[1].wait == pytest.approx(3600, rel=0.01)
    rig.restart(stages=stages("one", rate_limit=Rate(1.0)))
    rig.time += 1.1
    assert rig.run(0) == [b"b"]


def test_other_stages_and_the_joining_of_parts_are_not_held_back(rig):
    rig.restart(stages={"one": StageConfig(), "two": StageConfig(rate_limit=Rate(60.0))})
    rig.submit(b"a")
    rig.run(0, ManyOutput([b"1"]))
    assert rig.run(1) == [b"1"]
    assert isinstance(rig.hold(1)[1], Batch)
    rig.submit(b"b", b"c")
    assert (rig.run(0), values(rig.hold(1)[1])) == ([b"b", b"c"], [])


def test_a_full_queue_says_how_long_the_excess_takes_at_the_rate(rig):
    rig.restart(stages=stages("one", rate_limit=Rate(10.0)), limits=Limits(queued=2))
    rig.submit(b"a", b"b")
    assert rig.submit(b"c", b"d").retry_after == 20
