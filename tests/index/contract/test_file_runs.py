"""Files of requests: each line gets one job and one result, however many servers work on it."""

import concurrent.futures
import contextlib
import time

import pytest
from msgspec.structs import replace

from pipeline.core.config import Limits
from pipeline.core.jobs import Options
from pipeline.core.request_files import FileRun, LineJob, LineResult, StoredFile, new_id
from tests.index.rig import BROKEN, new_job

pytestmark = pytest.mark.direct_only


def started(rig, total, keep=3600):
    key, path = rig.index.files.create()
    path.write_bytes(b"lines")
    now = time.time()
    rig.index.add_file(file := StoredFile(new_id("file-"), 0, "a", 5, now, now + 3600, key))
    run = FileRun(new_id("batch_"), 0, file.id, key, "/", None, keep, "in_progress", {}, now + 3600, total)
    assert rig.index.add_run(run)
    return run


def lines(start, stop):
    return [LineJob(at, b"%d" % at, new_job(b"%d" % at, options=Options(is_of_file=True))) for at in range(start, stop)]


def collect(index, run):
    ended = index.open_lines(run.id, 7, only_ended=True)
    return index.settle_lines(run.id, [LineResult(own.position, own.position % 2 == 1, own.context) for own in ended])


def results(rig, id):
    [file] = [own for own in rig.index.kept(StoredFile, None, ("", "~"), 10, rising=True) if own.id == id]
    return [int(line.content) for line in rig.index.result_lines(file, 0, 1000)]


def test_racing_servers_feed_and_settle_each_line_once(rig):
    run, ran = started(rig, 60), []

    def serve():
        with contextlib.closing(rig.connect()) as index:
            own = run
            while sum(own.counts) < 60:
                if own.fed < 60:
                    index.feed(run.id, lines(own.fed, min(60, own.fed + 5)))
                own = collect(index, run)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        servers = [pool.submit(serve) for _ in range(3)]
        while not all(own.done() for own in servers):
            ran += rig.run(0)
            rig.run(1)
    assert [own.result() for own in servers] == [None] * 3
    good, bad = rig.index.change_run(run.id, lambda run: run.moved_to("completed")).files
    assert sorted(map(int, ran)) == list(range(60))
    assert (results(rig, good), results(rig, bad)) == (list(range(0, 60, 2)), list(range(1, 60, 2)))


def test_a_line_keeps_its_job_until_it_has_its_result_and_leaves_half_the_queue(rig):
    rig.restart(limits=Limits(queued=10), keep_results=1.0)
    run = started(rig, 20)
    assert rig.index.feed(run.id, lines(0, 20)).fed == 5
    rig.drain()
    rig.time += 10_000
    rig.index.sweep()
    assert [rig.outcomes(own.job) for own in rig.index.open_lines(run.id, 1, only_ended=True)] == [[b"001"]]
    collect(rig.index, run)
    rig.index.sweep()
    assert rig.stored_rows() == {"files": 1}


def test_what_has_expired_is_deleted_but_a_file_that_is_being_read_stays(rig, tiny_steps):
    def sweep():
        while rig.index.sweep_files():
            pass
        return [
            rig.index._db.rows(f"SELECT count(*) FROM {table}")[0][0]
            for table in ("files", "stored_files", "file_runs", "run_lines")
        ]

    run = started(rig, 9, keep=-1)
    rig.index.feed(run.id, [LineResult(at, False, b"0") for at in range(9)])
    rig.index.expire_file(run.input_file)
    assert not rig.index.add_run(replace(run, id=new_id("batch_")))
    assert sweep() == [1, 1, 1, 9]
    rig.index.change_run(run.id, lambda run: run.moved_to("completed"))
    assert sweep() == [0, 0, 0, 0]


def test_a_job_that_is_retried_after_its_line_has_its_result_is_forgotten_in_time(rig):
    rig.index.feed((run := started(rig, 1)).id, lines(0, 1))
    [line] = rig.index.open_lines(run.id, 1, only_ended=False)
    rig.run(0, BROKEN)
    collect(rig.index, run)
    assert rig.index.retry(line.job)
    rig.drain()
    rig.time += 10_000
    rig.index.sweep()
    assert rig.job(line.job) is None
