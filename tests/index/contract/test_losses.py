import pytest

from pipeline.core.states import SERVER_DEATHS, Cause, Code, Loss
from tests.index.rig import Take, stages, values

FAULTS = [Cause.CRASHED, Cause.OUT_OF_MEMORY, Cause.TIMEOUT]


def lose(rig, cause, stage=0):
    worker, batch = rig.hold(stage)
    rig.retire(worker, cause)
    return values(batch)


@pytest.mark.parametrize("cause", [Cause.STOPPED, Cause.SILENT])
def test_a_blameless_loss_costs_nothing(rig, cause):
    rig.restart(stages=stages("one", attempts=1))
    rig.submit(b"a")
    assert lose(rig, cause) == [b"a"]
    rig.submit(b"b")
    assert [lose(rig, cause) for _ in range(3)] == [[b"a", b"b"]] * 3


@pytest.mark.parametrize("cause", FAULTS)
def test_suspects_come_alone_until_they_move_on(rig, cause):
    rig.restart(stages=stages("one", "two", attempts=1))
    rig.submit(b"a", b"b")
    lose(rig, cause)
    rig.submit(b"c", b"d")
    assert [rig.run(0) for _ in range(3)] == [[b"a"], [b"b"], [b"c", b"d"]]
    assert len(rig.run(1)) == 4


def test_a_suspect_joins_no_batch_that_overtakes_it(rig):
    rig.submit(b"a")
    lose(rig, Cause.CRASHED)
    rig.submit(b"b", priority=1)
    rig.submit(b"c")
    batches = [rig.run(0) for _ in range(3)]
    assert batches[0][0] == b"b"
    assert [b"a"] in batches


def test_a_timeout_alone_fails_the_input_at_once(rig):
    id = rig.submit(b"a")
    lose(rig, Cause.TIMEOUT)
    assert rig.outcomes(id) == [Code.STAGE_TIMEOUT]


@pytest.mark.parametrize(
    ("cause", "code"), [(Cause.CRASHED, Code.WORKER_CRASHED), (Cause.OUT_OF_MEMORY, Code.OUT_OF_MEMORY)]
)
def test_attempts_are_counted_across_restarts(rig, cause, code):
    id = rig.submit(b"a")
    for _ in range(3):
        assert lose(rig, cause) == [b"a"]
        rig.restart()
    assert rig.outcomes(id) == [code]


def test_each_stage_and_each_retry_has_fresh_attempts(rig):
    rig.restart(stages=stages("one", "two", attempts=2))
    id = rig.submit(b"a")
    lose(rig, Cause.CRASHED)
    rig.run(0)
    for _ in range(2):
        assert [lose(rig, Cause.CRASHED, 1) for _ in range(3)] == [[b"a0"], [b"a0"], []]
        rig.index.retry(id)


def test_an_input_whose_batch_was_cancelled_around_it_did_not_run_alone(rig):
    cancelled, other = rig.submit(b"hangs"), rig.submit(b"b")
    worker, _ = rig.hold()
    rig.index.cancel(cancelled)
    rig.retire(worker, Cause.TIMEOUT)
    rig.drain()
    assert rig.outcomes(other) == [b"b01"]


def test_a_loss_reported_for_one_record_blames_it_and_for_several_blames_none(rig):
    id = rig.submit(b"a", b"b", b"c")
    loss = Loss(Cause.TIMEOUT)
    rig.run(0, loss, None, None)
    rig.run(0, loss, loss)
    assert [rig.run(0), rig.run(0)] == [[b"b"], [b"c"]]
    rig.drain()
    assert rig.outcomes(id) == [Code.STAGE_TIMEOUT, b"b01", b"c01"]


@pytest.mark.slow_on_postgres
def test_only_the_input_that_ran_at_ten_server_deaths_fails(rig):
    rig.restart(stages=stages("one", attempts=1))
    id = rig.submit(b"a", b"b")
    for death in range(SERVER_DEATHS):
        assert values(rig.hold()[1]) == ([b"a"] if death else [b"a", b"b"])
        unfinished = rig.restart()
    rig.drain()
    assert (unfinished, rig.outcomes(id)) == (1, [Code.WORKER_CRASHED, b"b0"])


def test_retiring_twice_uses_one_attempt(rig):
    rig.restart(stages=stages("one", attempts=2))
    rig.submit(b"a")
    worker, _ = rig.hold()
    rig.retire(worker, Cause.CRASHED)
    rig.retire(worker, Cause.CRASHED)
    assert rig.run(0) == [b"a"]


@pytest.mark.parametrize(("running", "failed"), [((), 0), ((1,), 1), ((0, 1), 0), (None, 0)], ids=str)
def test_of_several_claims_only_one_that_ran_alone_is_blamed(rig, running, failed):
    rig.restart(stages=stages("one", attempts=1))
    id, worker = rig.submit(b"a", b"b", b"c"), rig.worker()
    batches = [rig.index.claim(worker, Take(1)) for _ in range(3)]
    loss = Loss(Cause.CRASHED, running=running and tuple(batches[position].number for position in running))
    rig.index.retire(worker.name, 0, loss, replaced=True)
    assert rig.job(id).done == failed
    again = [rig.hold(most=1)[1].is_suspect for _ in range(3 - failed)]
    assert again == {(): [False] * 3, (1,): [False] * 2, (0, 1): [True, True, False], None: [True] * 3}[running]


def test_a_worker_with_a_call_in_flight_gets_nothing_while_a_suspect_is_first_in_line(rig):
    rig.submit(b"in flight")
    (worker, _), busy = rig.hold(), Take()
    rig.submit(b"a")
    lose(rig, Cause.CRASHED)
    rig.submit(b"b")
    busy.is_busy = True
    assert values(rig.index.claim(worker, busy)) == []
    assert (values(rig.hold()[1]), values(rig.index.claim(worker, busy))) == ([b"a"], [b"b"])
