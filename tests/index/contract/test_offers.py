import pytest

from pipeline.core.backlog import BATCH_BYTES, Offer
from pipeline.core.records import Idle
from pipeline.core.states import Cause, Code, Loss
from tests.index.rig import Take, stages, values

pytestmark = pytest.mark.sqlite_only


def offering(rig, stage=0, most=4, lone=False):
    worker = rig.worker(stage)
    assert rig.index.claim(worker, Take(offer=Offer(most, lone))) == Idle()
    return worker


def test_a_commit_claims_for_a_worker_that_offered_and_the_batch_is_like_any_other(rig):
    first, second = offering(rig, 0), offering(rig, 1)
    id = rig.submit(b"a", b"b")
    assert rig.depths() == [(0, 2), (0, 0)]
    rig.finish(first, rig.index.wait(first, 0))
    batch = rig.index.wait(second, 0)
    assert values(batch) == [b"a0", b"b0"]
    rig.finish(second, batch)
    assert rig.outcomes(id) == [b"a01", b"b01"]
    assert rig.depths() == [(0, 0), (0, 0)]


@pytest.mark.parametrize("inputs", [[b"a"] * 5, [b"a" * 100_000]], ids=["too many", "too large"])
def test_what_does_not_fit_the_offer_waits_to_be_claimed(rig, inputs):
    worker = offering(rig)
    rig.submit(*inputs)
    rig.submit(b"later")
    assert rig.index.wait(worker, 0) is None
    assert values(rig.index.claim(worker, Take())) == [*inputs, b"later"]


def test_an_offer_is_good_for_one_batch(rig):
    worker = offering(rig)
    rig.submit(b"a")
    rig.submit(b"b")
    assert values(rig.index.wait(worker, 0)) == [b"a"]
    assert rig.depths()[0] == (1, 1)


@pytest.mark.parametrize("others", [0, 1])
def test_an_offer_for_a_lone_record_holds_only_in_an_empty_pipeline(rig, others):
    rig.submit(*[b"x"] * others)
    rig.run(0)
    worker = offering(rig, most=0, lone=True)
    rig.submit(b"a")
    assert values(rig.index.wait(worker, 0)) == ([] if others else [b"a"])


def test_a_worker_that_missed_the_ring_gets_the_records_once(rig):
    worker = offering(rig)
    id = rig.submit(b"a")
    batch = rig.index.claim(worker, Take())
    assert values(batch) == [b"a"]
    rig.finish(worker, batch)
    rig.index.claim(worker, Take(offer=Offer(4, False)))
    assert rig.index.wait(worker, 0) is None
    rig.drain()
    assert rig.outcomes(id) == [b"a01"]


def test_a_cancel_fences_a_batch_that_was_handed_over(rig):
    worker = offering(rig)
    id = rig.submit(b"a")
    rig.index.cancel(id)
    rig.finish(worker, rig.index.wait(worker, 0))
    assert rig.outcomes(id) == [Code.CANCELLED]


@pytest.mark.parametrize("handed", [False, True])
def test_a_lost_worker_takes_neither_its_offer_nor_its_batch_along(rig, handed):
    worker = offering(rig)
    if handed:
        rig.submit(b"a")
    rig.retire(worker, Cause.SILENT)
    successor = rig.worker()
    if not handed:
        rig.submit(b"a")
    assert rig.index.wait(successor, 0) is None
    assert values(rig.index.claim(successor, Take())) == [b"a"]


def test_an_overdue_record_is_not_handed_over(rig):
    second = offering(rig, 1)
    id = rig.submit(b"a", queue_timeout=5)
    first, batch = rig.hold(0)
    rig.time += 10
    rig.finish(first, batch)
    assert rig.index.wait(second, 0) is None
    rig.index.claim(second, Take())
    assert rig.outcomes(id) == [Code.QUEUE_TIMEOUT]


def test_a_paused_stage_is_handed_nothing(rig):
    rig.submit(b"a")
    rig.run(0, bytes(BATCH_BYTES + 1))
    worker = offering(rig)
    rig.submit(b"b")
    assert rig.index.wait(worker, 0) is None


@pytest.mark.parametrize(("between_calls", "status"), [(True, "queued"), (False, "failed")])
def test_a_batch_that_was_handed_to_a_dead_worker_uses_no_attempt(rig, between_calls, status):
    rig.restart(stages=stages("one", attempts=1))
    worker = offering(rig)
    id = rig.submit(b"a")
    rig.index.retire(worker.name, 0, Loss(Cause.CRASHED, "", between_calls), replaced=True)
    assert rig.job(id).status == status
