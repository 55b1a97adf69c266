import pytest

from pipeline.core.jobs import BRIEF_SECONDS
from pipeline.core.states import Cause, Code
from tests.index.rig import BROKEN, new_job


@pytest.mark.parametrize("stage", [0, 1])
@pytest.mark.parametrize("found_by", ["expire", "claim"])
def test_a_record_that_waits_too_long_at_any_stage_never_runs(rig, stage, found_by):
    late, patient = rig.submit(b"a", queue_timeout=10), rig.submit(b"b", queue_timeout=11)
    if stage:
        rig.run(0)
    rig.time += 10
    if found_by == "expire":
        rig.index.expire()
        assert rig.job(late).status == "timed_out"
    assert len(rig.run(stage)) == 1
    rig.drain()
    assert (rig.outcomes(late), rig.job(late).results[0].stage) == ([Code.QUEUE_TIMEOUT], stage)
    assert rig.outcomes(patient) == [b"b01"]


def test_a_held_record_is_not_expired(rig):
    id = rig.submit(b"a", b"b", queue_timeout=10)
    rig.run(0)
    held = rig.hold(1, most=1)
    rig.time += 60
    assert not rig.index.expire()
    rig.finish(*held)
    assert (rig.job(id).status, rig.outcomes(id)) == ("timed_out", [b"a01", Code.QUEUE_TIMEOUT])


def test_an_overdue_record_that_its_worker_lets_go_is_expired(rig):
    id = rig.submit(b"a", queue_timeout=10)
    worker, _ = rig.hold()
    rig.time += 60
    rig.retire(worker, Cause.SILENT)
    rig.index.expire()
    assert rig.job(id).status == "timed_out"


def test_a_retry_has_a_fresh_deadline(rig):
    id = rig.submit(b"a", queue_timeout=10)
    rig.time += 10
    rig.index.expire()
    rig.index.retry(id)
    rig.time += 9
    rig.index.expire()
    assert rig.run(0) == [b"a"]
    rig.time += 1
    rig.index.expire()
    assert rig.job(id).status == "timed_out"


def test_expiring_and_sweeping_go_on_past_held_records_until_all_is_done(rig):
    ids = rig.index.submit([new_job(b"a", queue_timeout=1)] * 900)
    rig.hold(most=300)
    rig.time += 1
    while rig.index.expire():
        pass
    assert rig.index.ended(ids) == ids[300:]
    rig.time += rig.config.keep_results
    while rig.index.sweep():
        pass
    assert {job.id for job in rig.index.read(ids)} == set(ids[:300])


def test_a_job_is_kept_from_when_it_ended(rig):
    id = rig.submit(b"a")
    rig.time += 2 * rig.config.keep_results
    rig.index.sweep()
    rig.drain()
    rig.time += rig.config.keep_results - 1
    rig.index.sweep()
    assert rig.outcomes(id) == [b"a01"]
    rig.time += 1
    rig.index.sweep()
    assert rig.job(id) is None


def test_only_the_success_of_a_brief_job_goes_early(rig):
    brief, failed, kept_while_open, kept_after = rig.index.submit([new_job(b"a", brief=True)] * 4)
    empty = rig.submit(brief=True)
    rig.index.keep([kept_while_open])
    rig.run(0, b"A", BROKEN, b"A", b"A")
    rig.run(1)
    rig.index.keep([kept_after])
    rig.time += BRIEF_SECONDS
    rig.index.sweep()
    left = rig.index.read([brief, empty, failed, kept_while_open, kept_after])
    assert {job.id for job in left} == {failed, kept_while_open, kept_after}


@pytest.mark.parametrize("downtime", [1e6, -900.0], ids=["long stop", "reboot"])
def test_the_clock_stands_still_between_servers(rig, downtime):
    rig.restart(keep_results=100)
    waiting, ended = rig.submit(b"a", queue_timeout=100), rig.submit()
    rig.time += 60
    rig.index.attend()
    rig.time += downtime
    rig.restart()
    for seconds, status, is_kept in [(39, "queued", True), (1, "timed_out", False)]:
        rig.time += seconds
        rig.index.expire()
        rig.index.sweep()
        assert (rig.job(waiting).status, rig.job(ended) is not None) == (status, is_kept)
