"""No transaction grows with a job. The call decides the matter for good, and `advance` does the rest in steps."""

import pytest

from pipeline.core.config import StageConfig
from pipeline.core.encoded_values import INLINE
from pipeline.core.jobs import Options
from pipeline.core.records import Chunk, ManyOutput, Report
from pipeline.core.states import Code
from pipeline.index.contract import Conflict
from pipeline.index.sql import task_runner
from tests.index.rig import BROKEN, Take, content, stages, values

pytestmark = pytest.mark.direct_only

MANY = 5000
FEWEST_STEPS = 5
"""So many records take at least this many transactions after the call, whatever is done to them."""
NUMBERS = [b"%d" % number for number in range(MANY)]


@pytest.fixture
def split(rig):
    """A job whose one input waits in many parts before a gather."""
    rig.restart(stages={"one": StageConfig(), "two": StageConfig(), "three": StageConfig(gather=True)}, keep_results=50)
    id = rig.submit(b"a", queue_timeout=100, key="k")
    rig.run(0, ManyOutput(NUMBERS))
    assert rig.depths()[1] == (MANY, 0)
    assert rig.settle() >= FEWEST_STEPS
    return id


def gathered(rig):
    while rig.run(1, most=1000):
        pass
    worker, batch = rig.hold(2)
    rig.finish(worker, batch, b"whole")
    return [content(part) for part in batch.records[0].value]


def test_many_parts_come_together_in_order_and_leave_nothing(rig, split):
    assert gathered(rig) == [number + b"1" for number in NUMBERS]
    assert rig.outcomes(split) == [b"whole"]
    assert rig.settle() >= FEWEST_STEPS
    assert rig.stored_rows() == {"jobs": 1, "records": 1}


def test_parts_that_have_no_rows_yet_outlast_a_crash_with_their_file(rig):
    parts = [*NUMBERS, bytes(2 * INLINE)]
    rig.submit(b"a")
    rig.run(0, ManyOutput(parts))
    rig.restart()
    rig.index.tidy()
    rig.settle()
    rig.index.tidy()
    assert rig.run(1, most=MANY + 1) == parts


def test_a_small_job_ends_while_a_large_one_is_still_being_split(rig):
    rig.submit(b"a")
    rig.run(0, ManyOutput(NUMBERS * 4))
    small = rig.submit(b"b")
    rig.run(0)
    rig.run(1)
    assert rig.outcomes(small) == [b"b01"]
    assert rig.index.advance()


@pytest.mark.parametrize("how", ["cancelled", "timed_out", "failed"])
@pytest.mark.slow_on_postgres
def test_a_split_input_stops_in_steps_and_can_be_retried(rig, split, how):
    running = rig.hold(1, most=1)
    if how == "cancelled":
        rig.index.cancel(split)
    elif how == "failed":
        rig.run(1, BROKEN, most=1)
    else:
        rig.time += 101
        rig.index.expire()
    with pytest.raises(Conflict):
        rig.index.retry(split)
    rig.finish(*running)
    rig.restart()
    assert rig.settle() >= FEWEST_STEPS
    assert (rig.job(split).status, rig.job(split).results[0].stage, rig.depths()) == (how, 1, [(0, 0)] * 3)

    assert rig.index.retry(split)
    assert rig.job(split).status == "running"
    assert rig.settle() >= FEWEST_STEPS
    assert gathered(rig) == [number + b"1" for number in NUMBERS]
    assert rig.restart() == 0


@pytest.mark.slow_on_postgres
def test_many_inputs_are_cancelled_and_retried_in_steps(rig):
    id = rig.submit(*NUMBERS)
    rig.index.cancel(id)
    assert rig.settle() >= FEWEST_STEPS
    assert rig.outcomes(id) == [Code.CANCELLED] * MANY
    rig.index.retry(id)
    rig.index.cancel(id)  # Before most of them have been opened again.
    rig.settle()
    assert (rig.outcomes(id), rig.depths()) == ([Code.CANCELLED] * MANY, [(0, 0)] * 2)
    rig.index.retry(id)
    rig.settle()
    assert rig.run(0, most=MANY) == NUMBERS


def test_a_timeout_spares_the_running_inputs_of_a_large_job(rig):
    id = rig.submit(*NUMBERS, queue_timeout=5)
    worker, batch = rig.hold(0, most=2)
    rig.time += 6
    rig.index.expire()
    rig.settle()
    assert (rig.depths(), rig.job(id).done, rig.index.expire()) == ([(0, 2), (0, 0)], MANY - 2, False)
    rig.finish(worker, batch, BROKEN, BROKEN)
    assert rig.outcomes(id) == [Code.PREDICTOR_ERROR] * 2 + [Code.QUEUE_TIMEOUT] * (MANY - 2)


def test_a_deleted_job_is_gone_at_once_and_its_rows_follow(rig, split):
    assert rig.index.delete(split)
    assert (rig.job(split), rig.index.page(None, None, 10).jobs, rig.index.ended([split])) == (None, [], [split])
    assert not rig.index.delete(split)
    rig.index.delete(again := rig.submit(b"b", key="k"))
    assert again != split
    assert rig.settle() >= FEWEST_STEPS
    assert (rig.stored_rows(), rig.depths()) == ({}, [(0, 0)] * 3)


def test_a_sweep_goes_in_steps_through_parts_inputs_and_events(rig, split):
    rig.index.cancel(split)
    streamed = rig.submit(b"s", options=Options(params=b"\x80"))
    worker, batch = rig.hold(0)
    rig.index.emit(worker, batch, [Chunk(0, number) for number in NUMBERS], Report([BROKEN], 0.1))
    rig.index.cancel(wide := rig.submit(*NUMBERS))
    rig.settle()
    rig.time += 51
    while rig.index.sweep() and rig.index.read([split, streamed, wide]):
        pass
    assert rig.settle() >= FEWEST_STEPS
    assert rig.stored_rows() == {}


def test_an_idle_worker_goes_on_adding_its_parts_without_a_supervisor(rig):
    rig.submit(b"a")
    worker, batch = rig.hold(0)
    turn = rig.index.finish(worker, batch, Report([ManyOutput(NUMBERS)], 0.1), Take())
    while turn.wait is not None:
        turn = rig.index.claim(worker, Take())
    assert values(rig.hold(1, most=MANY)[1]) == NUMBERS


def test_unfinished_jobs_are_cancelled_for_other_stages_with_parts_still_to_be_added(rig):
    rig.restart(stages=stages("one", "two", "three"))
    id = rig.submit(b"a")
    rig.run(0)
    rig.run(1, ManyOutput(NUMBERS))
    assert rig.restart(stages=stages("only"), cancel_unfinished=True) == 0
    assert (rig.outcomes(id), rig.depths()) == ([Code.CANCELLED], [(0, 0)])


@pytest.mark.parametrize("others", [[], [ManyOutput(NUMBERS[:600])]], ids=["alone", "beside a large one"])
def test_empty_splits_do_not_keep_a_cancel_from_ending(rig, others):
    rig.restart(stages=stages("one", "two", "three"))
    id = rig.submit(b"a")
    rig.run(0, ManyOutput(NUMBERS[: 40 + len(others)]))
    rig.run(1, *[ManyOutput([])] * 40, *others)
    rig.index.cancel(id)
    for _ in range(20):
        rig.index.advance()
    assert (rig.job(id).status, rig.depths(), rig.index.advance()) == ("cancelled", [(0, 0)] * 3, False)


def test_parts_that_wait_to_be_unparked_are_counted_at_their_own_gather(rig):
    rig.restart(
        stages={name: StageConfig(gather=name.startswith("gather")) for name in ["a", "b", "gather1", "gather2", "z"]}
    )
    id = rig.submit(b"x", b"y")
    rig.run(0, b"x", ManyOutput([b"p", ManyOutput([b"i"])]))
    rig.run(1, ManyOutput(NUMBERS * 2), b"p", b"i")
    worker, batch = rig.hold(2, most=1)
    rig.finish(worker, batch, ManyOutput([b"j"]))
    rig.index.cancel(id)
    rig.settle()
    assert (rig.job(id).status, rig.depths()) == ("cancelled", [(0, 0)] * 5)


def test_a_cancel_stops_the_last_running_inputs_of_a_large_job_at_once(rig):
    rig.restart(stages=stages("one"))
    id = rig.submit(*NUMBERS)
    rig.run(0, most=MANY - 100)
    running = rig.hold(0)
    rig.index.cancel(id)
    rig.finish(*running)
    assert (rig.job(id).status, rig.outcomes(id).count(Code.CANCELLED)) == ("cancelled", 100)


def test_a_timeout_spares_a_split_input_while_all_its_parts_are_running(rig):
    rig.restart(stages=stages("one", "two", "three"))
    id = rig.submit(b"a", queue_timeout=5)
    rig.run(0, ManyOutput([b"1", b"2"]))
    running = rig.hold(1)
    rig.time += 6
    assert not rig.index.expire()
    rig.finish(*running)
    assert rig.depths()[2] == (2, 0)
    rig.index.expire()
    assert (rig.job(id).status, rig.job(id).results[0].stage) == ("timed_out", 2)


def test_inputs_that_have_no_rows_yet_outlast_a_crash_with_their_file(rig, monkeypatch):
    inputs = [*NUMBERS, bytes(2 * INLINE)]
    monkeypatch.setattr(task_runner, "finish", lambda db, jobs: None)
    rig.submit(*inputs)
    assert rig.restart() == len(inputs)
    rig.index.tidy()
    rig.settle()
    assert rig.run(0, most=MANY + 1) == inputs
