from msgspec.structs import replace

from pipeline.core.states import Cause
from tests.index.rig import BROKEN


def test_counts_outlive_their_jobs_and_their_server(rig):
    ids = [rig.submit(b"a"), rig.submit(b"b"), rig.submit(b"c", queue_timeout=0)]
    rig.index.expire()
    rig.time += 2
    rig.run(0, b"A", BROKEN)
    rig.run(1)
    rig.retire(rig.worker(), Cause.CRASHED, replaced=True)
    rig.index.delete(rig.submit(b"d"))
    tally = rig.index.snapshot().tally
    first = tally.stages[0]
    assert (tally.jobs, first.records, tally.stages[1].records) == ([0, 1, 1, 1, 1], [0, 1, 1, 1, 1], [0, 1, 0, 0, 0])
    assert (tally.job_seconds.sum, first.queue_wait.sum, first.batch_size.sum) == (4, 4, 2)
    assert first.restarts == {"crashed": 1}
    rig.time += rig.config.keep_results
    rig.index.sweep()
    rig.restart()
    assert (rig.index.read(ids), rig.index.snapshot().tally) == ([], tally)


def test_up_time_counts_only_loaded_workers(rig):
    worker = rig.worker()
    for state, seconds in [("loading", 50), ("ready", 3), ("ready", 4), ("ready", 0)]:
        rig.index.heartbeat(replace(worker, state=state))
        rig.time += seconds
    assert rig.index.snapshot().stages[0].tally.up_seconds == 7


def test_a_snapshot_shows_who_works_and_what_has_waited_longest(rig):
    rig.submit(b"held")
    busy, _ = rig.hold()
    idle = rig.worker()
    for priority in (-1, 3):
        rig.time += 5
        rig.submit(b"a", priority=priority)
    rig.time += 1
    first, second = rig.index.snapshot().stages
    assert (first.waiting, first.running, first.oldest_seconds) == (2, 1, 6)
    assert {worker.name: first.state_of(worker) for worker in first.workers} == {busy.name: "busy", idle.name: "idle"}
    assert (second.oldest_seconds, list(second.workers)) == (0, [])
