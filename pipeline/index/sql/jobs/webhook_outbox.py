"""The webhooks that are owed, and the notices."""

import math

import msgspec

from pipeline.core.counters import WEBHOOK_OUTCOMES
from pipeline.core.jobs import DatedNotice
from pipeline.core.text import encodable, timestamp
from pipeline.core.webhooks import Webhook
from pipeline.index.sql.database import Database, Reading
from pipeline.index.sql.job_progress import KEPT, OWING, owe_webhook
from pipeline.index.sql.jobs.ids import public_id
from pipeline.index.sql.transaction import Transaction

_NOTICES_KEPT = 100
_DUE = """
SELECT w.id, url, tries, (SELECT token FROM jobs WHERE id = w.job), job, body,
    coalesce((SELECT webhook_format FROM options WHERE job = w.job), '')
FROM webhooks w
WHERE receiver = ? AND w.due <= ? ORDER BY w.due LIMIT ?
"""
_OUTCOMES = {
    "delivered": "delivered",
    "failed": "failed, and is tried again after {1} s: {0}",
    "given_up": "given up: {0}",
}
_LOCK_JOB = "SELECT 1 FROM jobs WHERE id = (SELECT job FROM webhooks WHERE id = ?) /* FOR UPDATE */"
_NOTE_OUTCOME = "UPDATE options SET webhook_outcome = ? WHERE job = (SELECT job FROM webhooks WHERE id = ?)"
_NO_LONGER_OWING = f"""
UPDATE jobs SET phase = CASE phase WHEN {OWING} THEN {KEPT} ELSE phase END
WHERE id = (SELECT job FROM webhooks WHERE id = ?)
"""


class SqlWebhooks:
    def __init__(self, db: Database) -> None:
        self._db = db

    def announce(self, notice: DatedNotice, url: str | None) -> None:
        with Transaction(self._db) as tx:
            sql = "INSERT INTO notices (time, source, text) VALUES (?, ?, ?) RETURNING id"
            [(id,)] = tx.db.rows(sql, (notice.time, notice.source, notice.text))
            tx.db.rows("DELETE FROM notices WHERE id <= ?", (id - _NOTICES_KEPT,))
            if url is not None:
                body = {
                    "type": "notice",
                    "timestamp": timestamp(notice.time),
                    "source": notice.source,
                    "text": notice.text,
                } | ({"pipeline": name} if (name := tx.db.config.listed_as) else {})
                owe_webhook(tx.db, tx.now, url, None, msgspec.json.encode(body))

    def due_webhooks(self, most: int) -> list[Webhook]:
        due, receiver = [], ""
        with Reading(self._db) as db:
            while receiver := db.rows("SELECT min(receiver) FROM webhooks WHERE receiver > ?", (receiver,))[0][0]:
                for id, url, tries, token, job, body, format in db.rows(_DUE, (receiver, db.now(), most)):
                    due.append(Webhook(id, url, receiver, tries, job and public_id(token, job), body, format))
        return due

    def lease_webhook(self, webhook: Webhook, seconds: float, *, renews: bool = False) -> bool:
        with Transaction(self._db) as tx:
            tx.summary_changed = False
            sql = "UPDATE webhooks SET due = ? WHERE id = ? AND tries = ? AND due <= ? RETURNING 1"
            return bool(tx.db.rows(sql, (tx.now + seconds, webhook.id, webhook.tries, math.inf if renews else tx.now)))

    def settle_webhook(self, id: str, again_in: float | None, failure: str | None = None) -> None:
        outcome = "delivered" if failure is None else "given_up" if again_in is None else "failed"
        words = _OUTCOMES[outcome].format(encodable(failure or "").replace("\0", " ")[:500], again_in)
        with Transaction(self._db) as tx:
            tx.summary.counters.webhooks[WEBHOOK_OUTCOMES.index(outcome)] += 1
            tx.db.rows(_LOCK_JOB, (id,))  # First, as a retry does, or the two could deadlock.
            tx.db.rows(_NOTE_OUTCOME, (words, id))
            if again_in is not None:
                tx.db.rows("UPDATE webhooks SET tries = tries + 1, due = ? WHERE id = ?", (tx.now + again_in, id))
            else:
                tx.db.rows(_NO_LONGER_OWING, (id,))
                tx.db.rows("DELETE FROM webhooks WHERE id = ?", (id,))
