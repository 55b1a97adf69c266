import contextlib

import pytest

from pipeline.core.records import Report
from pipeline.core.states import Cause, Code, Loss, State
from pipeline.index.contract import LeaseLost
from tests.index.rig import BROKEN, Take

LATE_OUTCOMES = [b"late", BROKEN, Loss(Cause.TIMEOUT), None]


def test_a_retired_worker_can_do_nothing(rig):
    id = rig.submit(b"a")
    worker, batch = rig.hold()
    rig.retire(worker, Cause.SILENT)
    with pytest.raises(LeaseLost):
        rig.finish(worker, batch, b"late")
    with pytest.raises(LeaseLost):
        rig.index.claim(worker, Take())
    with pytest.raises(LeaseLost):
        rig.index.heartbeat(worker)
    rig.drain()
    assert (rig.outcomes(id), rig.index.workers()) == ([b"a01"], [])


def test_a_worker_of_the_last_server_can_finish_nothing(rig):
    rig.submit(b"a")
    held = rig.hold()
    rig.restart()
    with pytest.raises(LeaseLost):
        rig.finish(*held)
    assert rig.depths() == [(1, 0), (0, 0)]


def test_a_finish_after_a_cancel_counts_only_for_the_other_jobs(rig):
    for late in LATE_OUTCOMES:
        cancelled, other = rig.submit(b"a"), rig.submit(b"b")
        held = rig.hold()
        rig.index.cancel(cancelled)
        rig.finish(*held, late, b"B")
        rig.drain()
        assert (rig.outcomes(cancelled), rig.outcomes(other)) == ([Code.CANCELLED], [b"B1"]), late


def test_a_finish_after_a_cancel_and_a_retry_is_void(rig):
    for late in LATE_OUTCOMES:
        id = rig.submit(b"a")
        old = rig.hold()
        rig.index.cancel(id)
        rig.index.retry(id)
        new = rig.hold()
        rig.finish(*old, late)
        assert rig.depths() == [(0, 1), (0, 0)], late
        rig.finish(*new)
        rig.drain()
        assert rig.outcomes(id) == [b"a01"], late


def test_a_finish_after_a_delete_reaches_no_later_job(rig):
    for late in LATE_OUTCOMES:
        deleted = rig.submit(b"a")
        held = rig.hold()
        rig.index.delete(deleted)
        later = rig.submit(b"b")
        rig.finish(*held, late)
        rig.drain()
        assert (rig.job(deleted), rig.outcomes(later)) == (None, [b"b01"]), late


def test_a_second_finish_is_void(rig):
    for late in LATE_OUTCOMES:
        id = rig.submit(b"a")
        held = rig.hold()
        rig.finish(*held)
        rig.finish(*held, late)
        rig.drain()
        assert rig.outcomes(id) == [b"a01"], late
    assert rig.index.snapshot().stages[0].counters.batch_seconds.sum == 0.5 * len(LATE_OUTCOMES)


@pytest.mark.direct_only
def test_an_old_claim_cannot_finish_the_same_workers_new_one(rig):
    rig.submit(b"a")
    worker, old = rig.hold()
    rig.finish(worker, old, None)
    with contextlib.closing(rig.connect()) as reconnected:
        new = reconnected.claim(worker, Take())
        rig.finish(worker, old, b"late")
        reconnected.finish(worker, new, Report([b"A"], 0.1))
    assert rig.run(1) == [b"A"]


@pytest.mark.parametrize(
    ("cancel_first", "state", "outcome"), [(True, State.CANCELLED, Code.CANCELLED), (False, State.SUCCEEDED, b"a01")]
)
def test_a_cancel_and_a_finish_have_one_outcome_in_either_order(rig, cancel_first, state, outcome):
    id = rig.submit(b"a")
    rig.run(0)
    held = rig.hold(1)
    if not cancel_first:
        rig.finish(*held)
    assert rig.index.cancel(id)
    if cancel_first:
        rig.finish(*held)
    assert (rig.job(id).status, rig.outcomes(id)) == (state.name.lower(), [outcome])
    assert rig.index.snapshot().counters.jobs == [
        int(each is state) for each in State if State.OPEN <= each <= State.CANCELLED
    ]
