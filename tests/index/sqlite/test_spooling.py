import json
import mmap
import os
from pathlib import Path

import pytest

from pipeline.index.contract import LeaseLost
from tests.index.rig import BROKEN, content, new_job
from tests.index.sqlite import child

LARGE, MAPPED = b"x" * 20_000, b"y" * 300_000


def test_a_file_goes_with_the_last_record_that_needs_it(rig, spooled):
    rig.submit(LARGE, LARGE)
    [inputs] = spooled()
    rig.run(0, b"small", most=1)
    assert spooled() == [inputs]
    rig.run(0, LARGE)
    assert len(spooled()) == 1
    assert not inputs.exists()
    rig.run(1, b"small", LARGE)
    assert len(spooled()) == 1
    rig.time += rig.config.keep_results
    rig.index.sweep()
    assert spooled() == []


def test_a_failed_input_keeps_its_file_until_its_job_is_deleted(rig, spooled):
    id = rig.submit(LARGE)
    rig.run(0, BROKEN)
    assert len(spooled()) == 1
    rig.index.delete(id)
    assert spooled() == []


def test_values_that_are_not_kept_leave_no_file(rig, spooled):
    id = rig.submit(b"a", key="k", fingerprint=b"1")
    rig.submit(LARGE, key="k", fingerprint=b"2")
    worker, batch = rig.hold()
    rig.index.cancel(id)
    rig.finish(worker, batch, LARGE)
    rig.retire(worker)
    with pytest.raises(LeaseLost):
        rig.finish(worker, batch, LARGE)
    assert spooled() == []


def test_many_middling_values_share_one_file(rig, spooled):
    inputs = [bytes([number]) * 10_000 for number in range(100)]
    rig.index.submit(list(map(new_job, inputs)))
    assert (len(spooled()), rig.run(0)) == (1, inputs)


def test_litter_is_removed_and_nothing_else(rig, state, spooled):
    rig.submit(LARGE)
    rig.index.files.create()
    for name in ("notes", "notes.draft"):
        (state / "spool" / name).touch()
    wanted = spooled()
    for name in ("b" * 24, f"{'c' * 24}.{os.getpid()}.draft"):
        (state / "spool" / name).touch()
    rig.index.tidy()
    assert spooled() == wanted


def test_drafts_and_scratch_last_as_long_as_their_process_whoever_starts(rig, state, spooled):
    with child.started(child.leave_files, state) as process:
        os.write(process.stdin.fileno(), b"!")
        left = list(map(Path, json.loads(process.stdout.readline())))
        rig.restart()
        rig.index.tidy()
        assert [path.exists() for path in left] == [True, True]
    rig.restart()
    assert [path.exists() for path in left] == [False, False]
    assert os.listdir(state / "owners") == []


@pytest.mark.parametrize("value", [LARGE, MAPPED], ids=["read", "mapped"])
@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 19_999)], ids=["gone", "cut short"])
def test_a_harmed_file_raises_and_its_job_can_still_be_deleted(rig, spooled, value, harm):
    id = rig.submit(value)
    harm(*spooled())
    [record] = rig.hold()[1].records
    with pytest.raises(OSError, match=record.value.file):
        record.value.load()
    assert (rig.index.delete(id), spooled()) == (True, [])


@pytest.mark.parametrize(("value", "kind"), [(LARGE, bytearray), (MAPPED, mmap.mmap)], ids=["read", "mapped"])
def test_a_loaded_value_is_writable_and_private_and_outlives_its_file(rig, value, kind):
    id = rig.submit(LARGE, value)
    stored = rig.hold()[1].records[1].value
    [piece] = stored.load()
    piece[:3] = b"new"
    assert isinstance(piece.obj, kind)
    assert content(stored) == value
    rig.index.delete(id)
    assert piece == b"new" + value[3:]


def test_values_that_a_predictor_keeps_do_not_use_up_descriptors(rig):
    rig.submit(MAPPED)
    [record] = rig.hold()[1].records
    before = len(os.listdir("/dev/fd"))
    kept = [record.value.load() for _ in range(300)]
    assert len(os.listdir("/dev/fd")) - before <= 256
    assert kept[-1] == [MAPPED]
