"""Connections that break or go silent, and clients that stall."""

import contextlib
import os

import psycopg
import pytest
from msgspec.structs import replace

from pipeline.core.file_references import File
from pipeline.core.records import Report
from pipeline.index.contract import Unavailable
from pipeline.index.postgres.index import PostgresIndex
from tests.index.postgres.relay import Relay
from tests.index.rig import Take, content, values
from tests.served import until

LARGE = b"x" * 20_000


@pytest.fixture
def relay(rig, url):
    with contextlib.closing(Relay(url)) as relay:
        rig.restart(index=relay.url)
        yield relay


@contextlib.contextmanager
def unanswered(relay):
    relay.loses_a_commit = True
    with pytest.raises(Unavailable, match="cannot reach the PostgreSQL database postgres at "):
        yield


def is_working(call):
    with contextlib.suppress(Unavailable):
        return call() or True
    return False


def test_a_finish_whose_commit_was_not_answered_can_be_repeated(rig, relay, sql):
    id = rig.submit(b"a", b"b")
    worker, batch = rig.hold()
    key, draft = rig.index.files.create()
    draft.write_bytes(b"file")
    report = Report([LARGE, b"B"], 0.1, files={1: [File(key, "name")]})
    with unanswered(relay):
        rig.index.finish(worker, batch, report)
    assert rig.depths() == [(0, 0), (2, 0)]
    assert list(rig.index.finish(worker, batch, report).committed) == [record.id for record in batch.records]
    rig.index.files.discard([key])
    rig.index.tidy()
    assert sql("SELECT (SELECT count(*) FROM file_pieces), (SELECT count(*) FROM unused_files)") == [(2, 0)]
    assert (rig.run(1), rig.index.files.path(key).read_bytes()) == ([LARGE, b"B"], b"file")
    assert (rig.job(id).status, rig.index.snapshot().stages[0].counters.batch_size.sum) == ("succeeded", 2)


@pytest.mark.parametrize("by", ["claim", "finish"])
def test_a_batch_that_its_worker_never_heard_of_is_claimed_again(rig, relay, by):
    rig.submit(b"a", b"b")
    worker, batch = rig.hold(most=1)

    def claim():
        if by == "claim":
            return rig.index.claim(worker, Take())
        return rig.index.finish(worker, batch, Report([b"A"], 0.1), Take())

    with unanswered(relay):
        claim()
    assert rig.depths()[0][0] == 0
    assert values(claim()) == [b"b"]


def test_a_submission_whose_commit_was_not_answered_is_found_by_its_key(rig, relay):
    with unanswered(relay):
        rig.submit(LARGE, key="k", fingerprint=b"1")
    id = rig.submit(LARGE, key="k", fingerprint=b"1")
    assert rig.run(0) == [LARGE]
    assert [job.id for job in rig.index.page(None, None, 10).jobs] == [id]


def test_connections_that_were_closed_while_idle_cost_no_error(rig, url, sql):
    rig.restart(index=f"{url}&application_name=idle")
    rig.index.updates_descriptor()
    id = rig.submit(LARGE)
    worker, batch = rig.hold()
    sql("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE application_name = 'idle'")
    assert content(batch.records[0].value) == LARGE
    rig.finish(worker, batch)
    assert rig.job(id).status == "running"
    until(lambda: rig.submit() and rig.index.updated_jobs(), "the listener to come back")


def test_while_the_database_is_away_everything_says_so(rig, relay):
    rig.submit(LARGE)
    worker, batch = rig.hold()
    relay.close()
    calls = rig.index.snapshot, batch.records[0].value.load, lambda: rig.index.files.path("a" * 24), rig.index.tidy
    for call in (*calls, lambda: rig.finish(worker, batch, b"A"), lambda: rig.submit(LARGE)):
        with pytest.raises(Unavailable) as caught:
            call()
        assert "\n" not in str(caught.value)
    assert os.listdir(f"{rig.config.state}/spool") == []


def test_a_handle_gives_up_on_silence_and_then_connects_again(rig, relay, monkeypatch):
    with contextlib.closing(PostgresIndex(rig.config)) as handle:
        handle.workers()
        monkeypatch.setattr(handle._db.pool._stock.idle[0].session, "_patience", 0.1)
        relay.is_silent = True
        with pytest.raises(Unavailable, match="silent"):
            handle.workers()
        relay.is_silent = False
        until(lambda: is_working(handle.workers))


def test_results_outlast_an_outage_for_those_who_waited_through_it(rig, relay):
    with unanswered(relay):
        rig.submit(brief=True)
    rig.time += 100
    rig.index.sweep()
    assert len(rig.index.page(None, None, 10).jobs) == 1


@pytest.mark.slow
@pytest.mark.parametrize("where", ["between statements", "in the middle of sending"])
def test_a_client_that_stalls_holds_up_only_who_needs_its_lock_and_then_loses_it(way, rig, elsewhere, where):
    db = elsewhere._db
    db.statements.begin()
    db.lock_keys(["k"])
    db.statements.send()
    if where == "in the middle of sending":
        libpq = db.statements._connection.session._libpq
        libpq.send_query_params(b"SELECT", None)
        libpq.send_flush_request()
        libpq.flush()
    id = rig.submit(b"a")
    rig.drain()
    assert rig.job(id).status == "succeeded"
    with pytest.raises(Unavailable, match="another client keeps"):
        rig.submit(b"a", key="k")
    until(lambda: is_working(lambda: rig.submit(b"a", key="k")), "the lock", 20)
    with pytest.raises(Unavailable):
        db.statements.commit()


@pytest.mark.slow
def test_a_worker_that_stalls_in_its_commit_can_be_retired_and_commits_nothing(way, rig, elsewhere, monkeypatch):
    rig.submit(b"a")
    batch = elsewhere.claim(worker := rig.worker(), Take())
    statements = elsewhere._db.statements
    commit = statements.commit

    def stall(*after):
        statements.send()
        until(lambda: is_working(lambda: rig.retire(worker)), "the worker's row", 20)
        commit(*after)

    monkeypatch.setattr(statements, "commit", stall)
    with pytest.raises(Unavailable):
        elsewhere.finish(worker, batch, Report([b"late"], 0.1))
    assert (rig.run(0), rig.run(1)) == ([b"a"], [b"a0"])


@pytest.mark.slow
def test_a_lock_that_an_operator_holds_is_left_alone(rig, url):
    rig.submit(b"a")
    with psycopg.connect(url) as operator:
        operator.execute("SELECT FROM shares FOR UPDATE")
        for _ in range(3):  # By then, a client of ours would have been evicted.
            with pytest.raises(Unavailable, match="another client keeps"):
                rig.submit(b"a")
        operator.execute("SELECT")
    assert rig.job(rig.submit(b"a")).status == "queued"


def test_commits_are_synchronous_whatever_the_server_prefers(rig, url):
    for theirs, ours in (("off", "on"), ("remote_apply", "remote_apply")):
        config = replace(rig.config, index=f"{url}%20-csynchronous_commit%3D{theirs}")
        with contextlib.closing(PostgresIndex(config)) as index:
            assert index._db.rows("SELECT current_setting('synchronous_commit')") == [(ours,)]
