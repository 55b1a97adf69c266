"""Another session's long transaction keeps dead rows in place. Claims and sweeps must not visit them each time."""

import contextlib
import itertools
import select

import psycopg
import pytest

from pipeline.core.records import Batch, Report
from pipeline.index.postgres import cleanup, dead_rows
from tests import postgres
from tests.index.postgres.opening import connect
from tests.index.rig import BROKEN, Rig, Take, new_job, stages, values
from tests.served import until

_VISITED = """
SELECT sum(pg_stat_get_tuples_returned(oid))::bigint FROM pg_class WHERE relnamespace = current_schema()::regnamespace
"""
_names = itertools.count()


@pytest.fixture
def url(url):
    """A database of its own, since a transaction holds back all the schemas of its database."""
    name = f"long_transactions_{next(_names)}"
    postgres.query(url, f"CREATE DATABASE {name} STRATEGY file_copy")
    yield url.replace("/postgres?", f"/{name}?")
    postgres.query(url, f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def rig(url, tmp_path, monkeypatch):
    monkeypatch.setattr(dead_rows, "MANY", 200)
    with contextlib.closing(Rig(connect, tmp_path / "state", index=url, stages=stages("only"))) as rig:
        yield rig


@pytest.fixture
def other(rig, url):
    with psycopg.connect(url) as other:
        other.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        other.execute("SELECT 1")
        yield other


@pytest.fixture
def worker(rig):
    return rig.worker()


def work(rig, worker, rounds, jobs=20):
    """Jobs of two priorities come, run and are deleted, and the deadlines of earlier ones pass."""
    for _ in range(rounds):
        rig.index.submit([new_job(b"a", priority=n % 2, queue_timeout=0.05, brief=True) for n in range(jobs)])
        assert rig.depths() == [(jobs, 0)]
        batch = rig.index.claim(worker, Take())
        assert len(batch.records) == jobs
        rig.index.finish(worker, batch, Report([b"b"] * jobs, 0.1), Take())
        rig.time += 0.1
        rig.index.expire(), rig.index.sweep()


def visited(rig, sql, action):
    """How many rows and index entries, dead or alive, the action reads."""

    def total():
        rig.index._db.rows("SELECT pg_stat_force_next_flush()::text")
        rig.index._db.rows("SELECT 1")
        return sql(_VISITED)[0][0]

    before = total()
    action()
    return total() - before


def usual_round(rig, sql, worker):
    """Once a second, a round also makes full scans."""
    return sorted(visited(rig, sql, lambda: work(rig, worker, 1)) for _ in range(7))[3]


def claim_when_woken(rig, worker):
    """As a worker does, except that it never asks just because time has passed."""
    descriptor = rig.index.wakeup(0)
    while not isinstance(turn := rig.index.claim(worker, Take(1)), Batch):
        assert select.select([descriptor], [], [], 5)[0], "a record waits, and its worker was not woken"
        rig.index.wait(worker, 0)
    return turn


@pytest.mark.slow
def test_the_cost_of_a_job_stays_level_and_the_dead_rows_go_afterwards(rig, sql, other, worker, monkeypatch):
    work(rig, worker, 120)
    early = usual_round(rig, sql, worker)
    work(rig, worker, 3 * 64)
    assert 0 < usual_round(rig, sql, worker) < 1.1 * early

    other.rollback()
    work(rig, worker, 25)
    assert usual_round(rig, sql, worker) < early
    assert rig.index._db.claims._fronts[0].ranges is None
    monkeypatch.setattr(cleanup, "_DEAD_ROWS", 100)
    dead = "SELECT max(pg_stat_get_dead_tuples(name::regclass)) FROM unnest(ARRAY['records', 'jobs', 'shares']) name"
    assert sql(dead)[0][0] > 5000
    until(lambda: rig.index.tidy() or sql(dead)[0][0] <= 100, "a vacuum")


def test_a_claim_that_outlasts_many_later_ones_is_still_counted(rig, worker):
    rig.submit(*[b"a"] * 150)
    rig.index.claim(worker, Take(1))
    for _ in range(140):
        rig.finish(worker, rig.index.claim(worker, Take(1)))
    assert rig.depths() == [(9, 1)]


def failed_long_ago(rig, worker):
    id = rig.submit(b"old")
    rig.finish(worker, rig.index.claim(worker, Take()), BROKEN)
    work(rig, worker, 25, jobs=80)
    assert rig.index._db.claims._fronts[0].ranges is not None
    return id


def test_a_record_far_behind_the_front_of_a_short_queue_is_found_at_once(rig, other, worker):
    rig.index.retry(failed_long_ago(rig, worker))
    assert values(claim_when_woken(rig, worker)) == [b"old"]


def test_in_a_long_queue_it_is_found_by_the_next_full_scan(rig, other, worker):
    id = failed_long_ago(rig, worker)
    rig.submit(*[b"new"] * 1500)
    rig.index.retry(id)
    rig.time += 1
    assert [b"old"] in [values(rig.index.claim(worker, Take(1))) for _ in range(2)]


def test_new_jobs_keep_their_order_whatever_their_priority(rig, other, worker):
    failed_long_ago(rig, worker)
    for priority in (0, -3, 1, 7, 0, 2):
        rig.submit(b"%d" % priority, priority=priority)
    assert values(rig.index.claim(worker, Take())) == [b"7", b"2", b"1", b"0", b"0", b"-3"]


def test_a_job_whose_time_lies_behind_the_last_sweep_is_deleted_all_the_same(rig, sql, other, worker):
    id = failed_long_ago(rig, worker)
    rig.time += 20
    while rig.index.sweep():
        pass
    rig.time += 1
    rig.index.sweep()
    assert rig.index._due_jobs[1]._full_scans.are_costly
    sql("UPDATE jobs SET phase = 1")
    rig.time += 1
    rig.index.sweep()
    assert rig.job(id) is None
