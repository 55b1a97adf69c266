"""Workers as the operator and a gateway see them, and what the index keeps for the operator."""

import contextlib
import select

import msgspec
import pytest

from pipeline.core.jobs import DatedNotice, Options, Sample
from pipeline.core.records import Example, Worker
from pipeline.core.states import Cause, Loss
from pipeline.index.contract import LeaseLost
from tests import postgres
from tests.index.rig import Take, stages, values
from tests.served import PATIENCE


def test_registering_again_returns_what_was_held_at_no_cost_and_fences_its_finish(rig):
    rig.restart(stages=stages("one", attempts=1))
    id = rig.submit(b"a", b"b")
    worker, stale = rig.hold()
    rig.index.register(worker)
    fresh = rig.index.claim(worker, Take())
    assert values(fresh) == [b"a", b"b"]
    rig.finish(worker, stale, b"stale", b"stale")
    rig.finish(worker, fresh)
    assert (rig.outcomes(id), len(rig.index.workers())) == ([b"a0", b"b0"], 1)


def test_a_retired_worker_can_register_again(rig):
    rig.retire(worker := rig.worker(), Cause.SILENT)
    rig.submit(b"a")
    rig.index.register(worker)
    assert values(rig.index.claim(worker, Take())) == [b"a"]


def test_a_dismissed_worker_hears_of_it_even_after_registering_again_and_can_finish(rig):
    id = rig.submit(b"a")
    (worker, batch), other = rig.hold(), rig.worker()
    assert (rig.index.dismiss(worker.name), rig.index.dismiss("nobody\0")) == (True, False)
    assert (rig.index.heartbeat(worker), rig.index.heartbeat(other)) == (True, False)
    rig.finish(worker, batch)
    rig.index.register(worker)
    assert rig.index.heartbeat(worker)
    rig.drain()
    assert rig.outcomes(id) == [b"a01"]


@pytest.mark.direct_only
def test_a_gateways_name_stands_for_its_workers_alone(rig):
    workers = [Worker(name, 0, 1, "host", "cpu", "ready") for name in ("gate.a", "gate.b", "gateway.a")]
    for worker in workers:
        rig.submit(worker.name.encode())
        rig.index.register(worker)
        rig.index.claim(worker, Take())
    rig.index.retire("gate", 0, Loss(Cause.SILENT), replaced=False)
    assert (rig.index.workers(), rig.run(0)) == (workers[2:], [b"gate.a", b"gate.b"])
    with pytest.raises(LeaseLost):
        rig.index.heartbeat(workers[0])


def test_a_stages_wakeup_is_readable_once_there_is_work(rig):
    with contextlib.closing(rig.connect()) as other:
        wakeup = other.wakeup(1)
        other.wait(Worker("listener", 1, 1, "host", "cpu"), 0)
        rig.submit(b"a")
        if not postgres.IS_POOLED:  # Behind a pooler a timer wakes every stage, since nothing can be heard.
            assert not select.select([wakeup], [], [], 0)[0]
        rig.run(0)
        assert select.select([wakeup], [], [], PATIENCE)[0]


def test_the_last_hundred_notices_are_kept_newest_first(rig):
    notes = [DatedNotice(float(number), "one", f"é {number}") for number in range(103)]
    for note in notes:
        rig.index.announce(note, None)
    assert rig.index.notices() == notes[:2:-1]
    assert rig.index.due_webhooks(10) == []


def test_the_sample_is_that_of_the_first_stages_example(rig):
    sample = Sample("model", ["a", {"b": 1}], {"top": 2})
    rig.index.leave_example(1, Example([b"Jx"], code="1"))
    assert rig.index.sample() == Sample()
    rig.index.leave_example(0, Example([b"Jx"], code="1", sample=msgspec.json.encode(sample)))
    assert rig.index.sample() == sample


def test_one_server_at_a_time_has_a_webhooks_try(rig):
    index = rig.index
    rig.submit(options=Options(webhook="http://receiver.invalid/hook"))
    [first] = index.due_webhooks(10)
    assert [index.lease_webhook(first, 10), index.lease_webhook(first, 10), index.due_webhooks(10)] == [True, False, []]
    rig.time += 9
    assert index.lease_webhook(first, 10, renews=True)
    rig.time += 9
    assert index.due_webhooks(10) == []
    rig.time += 1
    assert (index.due_webhooks(10), index.lease_webhook(first, 10)) == ([first], True)
    index.settle_webhook(first.id, 0)
    assert [index.lease_webhook(first, 10), index.lease_webhook(first, 10, renews=True)] == [False, False]
    assert [webhook.tries for webhook in index.due_webhooks(10)] == [1]
