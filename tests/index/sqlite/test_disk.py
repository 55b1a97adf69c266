import os
from types import SimpleNamespace

import pytest

from pipeline.core.records import Chunk, Report
from pipeline.index.contract import DiskFull
from tests.index.sqlite import child


def test_a_write_that_the_disk_refuses_changes_nothing_and_can_be_repeated(state):
    [(attempts, ended_well)] = child.run_together(child.write_past_a_size_limit, state)
    assert attempts == [[[[0, 2]], []]] * 4
    assert ended_well


@pytest.fixture
def leave(rig, monkeypatch):
    statvfs = os.statvfs

    def leave(free):
        disk = {"f_blocks": 10**12, "f_bavail": free, "f_frsize": 1}
        monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_flag=statvfs(path).f_flag, **disk))
        rig.time += 1

    leave(10**9)
    rig.restart()
    return leave


def test_an_input_that_ended_in_a_stream_still_counts_as_committed_after_a_later_chunk_is_refused(rig, leave):
    rig.submit(b"a", b"b")
    worker, batch = rig.hold()
    rig.index.emit(worker, batch, [], Report([b"A", None], 0.1))
    leave(10_000_000)
    with pytest.raises(DiskFull):
        rig.index.emit(worker, batch, [Chunk(1, b"2")], Report([None, None], 0.1))
    leave(10**9)
    committed = rig.index.finish(worker, batch, Report([None, b"B"], 0.1)).committed
    assert sorted(committed) == [record.id for record in batch.records]


def test_new_jobs_stop_before_outputs_and_outputs_before_deleting(rig, leave):
    id, unwanted = rig.submit(b"a"), rig.submit(b"b", priority=-1)
    leave(100_000_000)
    with pytest.raises(DiskFull, match="100 MB are free"):
        rig.submit(b"c")
    rig.run(0)
    held = rig.hold(1)
    leave(10_000_000)
    with pytest.raises(DiskFull):
        rig.finish(*held)
    assert rig.index.delete(unwanted)
    leave(10**9)
    rig.finish(*held)
    assert (rig.outcomes(id), rig.depths()) == ([b"a01"], [(0, 0), (0, 0)])


@pytest.mark.parametrize(("durability", "level", "syncs"), [("process", 1, 0), ("power", 2, 2)])
def test_power_durability_syncs_each_commit_and_each_file_with_its_name(rig, monkeypatch, durability, level, syncs):
    synced, fsync = [], os.fsync
    rig.restart(durability=durability)
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(fsync(descriptor)))
    id = rig.submit(bytes(20_000))
    assert (rig.index._db.connection.pragma("synchronous"), len(synced)) == (level, syncs)
    rig.drain()
    assert rig.outcomes(id) == [bytes(20_000) + b"01"]
