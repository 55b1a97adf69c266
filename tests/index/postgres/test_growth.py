"""The work that a job costs the database does not grow with what it holds, or has held."""

import contextlib

import pytest

from pipeline.core.jobs import Options
from pipeline.core.records import Chunk, ManyOutput, Report
from pipeline.index.postgres import cleanup
from tests import postgres
from tests.index.rig import BROKEN, new_job
from tests.served import until

ROWS = 3000
_READ = """
SELECT relname, pg_stat_get_tuples_returned(oid) FROM pg_class WHERE relnamespace = current_schema()::regnamespace
"""


@pytest.fixture(params=["direct", "pooled"])
def pooler(request, rig, url):
    """With one connection, since a connection can flush only its own statistics."""
    with contextlib.ExitStack() as stack:
        if request.param == "pooled":
            pooler = postgres.PgBouncer(postgres.shared(), pool_mode="transaction", default_pool_size=1)
            rig.restart(index=stack.enter_context(contextlib.closing(pooler)).before(url))
        yield


def one_of_everything(rig, key):
    index = rig.index
    options = Options(params=b"M\x80", webhook="http://receiver.invalid/")
    id = rig.submit(b"a", bytes(20_000), priority=1, key=key, options=options)
    rig.job(id)
    worker, batch = rig.hold(most=2)
    index.emit(worker, batch, [Chunk(0, b"1")], Report([None, None], 0.1))
    rig.finish(worker, batch, ManyOutput([b"p", b"q"]), BROKEN)
    rig.run(1, most=2)
    rig.finish(*rig.hold(1), b"list")
    assert (len(index.events(id, 0).events), rig.job(id).status) == (1, "failed")
    index.retry(id), index.snapshot(), index.ended([id]), index.file(id, "a"), index.cancel(id), index.keep([id])
    index.page("cancelled", None, 5), index.due_webhooks(5), index.expire(), index.sweep(), index.delete(id)


def rows_read(rig, sql):
    rig.index._db.rows("SELECT pg_stat_force_next_flush()::text")
    rig.index._db.rows("SELECT 1")
    return dict(sql(_READ))


@pytest.mark.parametrize("analysed", ["never", "when empty"])
@pytest.mark.slow
def test_plans_made_for_empty_tables_still_use_the_right_indexes(rig, sql, analysed, pooler):
    if analysed == "when empty":
        sql("VACUUM ANALYZE jobs, records, options, events, splits, files, webhooks")
    one_of_everything(rig, "first")
    for statement in (
        "INSERT INTO jobs SELECT n, '', 1, 1, 1, 0, 0, 0, 1e9, 0, 0, 0, NULL, n::text, NULL, 0",
        "INSERT INTO records SELECT n, n, 0, 0, 0, n, 0, 0, 1e9, 0, 0, 0, 0, 1, '', NULL, n::text, ''",
        "INSERT INTO options SELECT n, '', '', '', NULL",
        "INSERT INTO splits SELECT n, n, 0, 0, 0, 0, 0, 0, ''",
        "INSERT INTO events (job, input, path, stage) SELECT n, 0, '', 0",
        "INSERT INTO files SELECT n::text, n, ''",
        "INSERT INTO webhooks SELECT n::text, '', 'other', 1e9, 0, n",
    ):
        sql(f"{statement} FROM generate_series(1000, {1000 + ROWS}) n")
    before = rows_read(rig, sql)
    one_of_everything(rig, "second")
    read = {name: count - before[name] for name, count in rows_read(rig, sql).items()}
    assert read["records_pkey"] > 0
    assert {name: count for name, count in read.items() if count > ROWS / 5} == {}


def test_dead_rows_are_vacuumed_without_waiting_for_autovacuum(rig, sql, monkeypatch, pooler):
    monkeypatch.setattr(cleanup, "_DEAD_ROWS", 100)
    sql("ALTER TABLE records SET (autovacuum_enabled = false)")
    rig.index.submit([new_job(*[b"a"] * 200)])
    rig.drain()
    rows_read(rig, sql)
    until(lambda: rig.index.tidy() or sql("SELECT pg_stat_get_vacuum_count('records'::regclass)")[0][0], "a vacuum")
