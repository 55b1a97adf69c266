"""Operations that would deadlock if they left the order at the top of `index/sql/database.py`."""

from concurrent.futures import ThreadPoolExecutor

import psycopg

from pipeline.core.jobs import Options
from tests.served import until


def test_a_webhook_that_waits_for_its_job_holds_nothing_that_a_retry_needs(rig, url, sql):
    rig.submit(b"a", options=Options(webhook="http://127.0.0.1/hook"))
    rig.drain()
    [webhook] = rig.index.due_webhooks(1)
    with ThreadPoolExecutor() as pool, psycopg.connect(url) as retrying:
        retrying.execute("SELECT FROM jobs FOR UPDATE")
        settled = pool.submit(rig.index.settle_webhook, webhook.id, None)
        blocked = "SELECT 1 FROM pg_stat_activity WHERE %s = ANY (pg_blocking_pids(pid))"
        until(lambda: sql(blocked, retrying.info.backend_pid), "the webhook to wait")
        retrying.execute("SELECT FROM options, webhooks FOR UPDATE NOWAIT")
    settled.result()
    assert not rig.index.due_webhooks(1)
