"""Wake-ups across machines: a commit NOTIFYs, and in each process that cares a thread writes to a local pipe.

Behind a pooler that thread cannot LISTEN, so it polls. With several pipelines, only the supervisor listens for the
stages, and its workers read the pipes, so that each of them takes one connection and not two.
"""

import contextlib
import select
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import ClassVar

import psycopg

from pipeline.core.errors import PipelineError
from pipeline.index.postgres.address import Address, ConfiguredConnection
from pipeline.index.postgres.connections import Pool
from pipeline.index.postgres.dialect import Statement, id_array
from pipeline.index.postgres.polling import UpdatePoller, claim_interval
from pipeline.index.postgres.schema import INDEX_OID, LOCK_SPACE
from pipeline.index.postgres.session import SET_SEARCH_PATH
from pipeline.index.wakeup import WakeupPipe

UPDATES = "updates"
CHANNEL = f"'pipeline_' || {INDEX_OID} || '_' || "
"""Channels belong to the whole database, which may hold other pipelines in other schemas."""

_BETWEEN_TRIES = 0.25
_FIRST_TRY = 5.0
_IDS_A_NOTE = 170  # A payload holds 8000 bytes.
_NOTIFY = f"SELECT pg_notify({CHANNEL} ?, ?)"
# Listeners are signalled after the lock is released. So whoever finds it taken is covered by the one who has it.
_WAKE = f"""
SELECT pg_notify(channel, '') FROM (SELECT {CHANNEL} c.value AS channel FROM carray(?) c) AS stages
WHERE pg_try_advisory_xact_lock({LOCK_SPACE + 1}, hashtext(channel))
"""


def notifying(stages: Collection[int], updated: Sequence[str]) -> list[Statement]:
    """Send them after the commit: inside it, NOTIFY would hold a lock of the whole server during the flush."""
    notes = [" ".join(updated[at : at + _IDS_A_NOTE]) for at in range(0, len(updated), _IDS_A_NOTE)]
    return [(_WAKE, (id_array(stages),))] * bool(stages) + [(_NOTIFY, (UPDATES, note)) for note in notes]


class Subscription:
    def __init__(self, address: Address, pool: Pool, topic: str, wakeup: WakeupPipe) -> None:
        """The topic is a stage's number, or UPDATES."""
        self.address = address
        self.topic = topic
        self.wakeup = wakeup
        self.poller = UpdatePoller(pool) if topic == UPDATES else None
        self.has_been_tried = threading.Event()


class Listener:
    """One connection to a database, for all the topics and all the pipelines of this process."""

    worked_at: ClassVar[float] = 0.0
    """When this process last moved a job on."""
    _all: ClassVar[dict[str, "Listener"]] = {}
    _guard = threading.Lock()

    def __init__(self, address: Address) -> None:
        self._address = address
        self._subscriptions: frozenset[Subscription] = frozenset()
        self._changed = WakeupPipe()
        threading.Thread(target=self._run, name="listener", daemon=True).start()

    @classmethod
    def subscribe(cls, subscription: Subscription, *, waits: bool) -> None:
        key = subscription.address.database
        with cls._guard:
            listener = cls._all[key] = cls._all.get(key) or cls(subscription.address)
            listener._subscriptions |= {subscription}
            listener._changed.send()
        if waits:
            subscription.has_been_tried.wait(_FIRST_TRY)
        if subscription.topic != UPDATES:
            subscription.wakeup.send()  # For whatever came before.

    @classmethod
    def unsubscribe(cls, subscription: Subscription) -> None:
        with cls._guard:
            listener = cls._all[subscription.address.database]
            listener._subscriptions -= {subscription}
            if not listener._subscriptions:
                del cls._all[subscription.address.database]
            listener._changed.send()

    def _run(self) -> None:
        while self._is_wanted():
            with contextlib.suppress(PipelineError, psycopg.Error):
                with contextlib.closing(self._address.connect()) as connection:
                    if not connection.is_pooled:
                        self._listen(connection)
                if connection.is_pooled:
                    self._poll()
            for subscription in self._subscriptions:
                subscription.has_been_tried.set()
            if self._is_wanted():
                time.sleep(_BETWEEN_TRIES)
        self._changed.close()

    def _is_wanted(self) -> bool:
        with self._guard:
            self._changed.answer()
            return bool(self._subscriptions)

    def _listen(self, connection: ConfiguredConnection) -> None:
        libpq, poller, channels = connection.pgconn, select.poll(), dict[Subscription, str]()
        poller.register(libpq.socket, select.POLLIN)
        poller.register(self._changed.descriptor, select.POLLIN)
        while self._is_wanted():
            channels = self._follow_subscriptions(connection, channels)
            while self._changed.descriptor not in dict(poller.poll()):
                libpq.consume_input()
                heard = defaultdict[str, list[str]](list)
                for note in iter(libpq.notifies, None):
                    heard[note.relname.decode()] += note.extra.decode().split()
                for subscription, channel in channels.items():
                    if channel in heard:
                        self._send(subscription, heard[channel])

    def _follow_subscriptions(
        self, connection: ConfiguredConnection, before: dict[Subscription, str]
    ) -> dict[Subscription, str]:
        """Returns each one's channel. A notification that comes meanwhile goes unheard, so all stages are woken."""
        channels, subscriptions = {}, self._subscriptions
        for own in subscriptions:
            with contextlib.suppress(psycopg.ProgrammingError):  # Its schema is gone, which concerns no other.
                channels[own] = before.get(own) or _listen_for(connection, own)
        for channel in set(before.values()) - set(channels.values()):
            connection.execute(f"UNLISTEN {channel}")
        for own in subscriptions:
            self._send(own, [])
            own.has_been_tried.set()
        return channels

    def _poll(self) -> None:
        """A worker's claim is its own poll, so waking it takes no connection."""
        claim_at = 0.0
        while self._is_wanted():
            now, subscriptions = time.monotonic(), self._subscriptions
            for own in subscriptions:
                own.has_been_tried.set()
                with contextlib.suppress(PipelineError, psycopg.Error):
                    if own.poller is not None or now >= claim_at:
                        self._send(own, own.poller.updated_jobs() if own.poller else [])
            if now >= claim_at:
                claim_at = now + claim_interval(now - self.worked_at)
            is_for_callers = any(own.poller for own in subscriptions)
            time.sleep(min(claim_at - now, UpdatePoller.INTERVAL) if is_for_callers else claim_at - now)

    def _send(self, subscription: Subscription, ids: list[str]) -> None:
        with self._guard:
            if subscription not in self._subscriptions:
                return  # Its pipe may be closed.
            if subscription.topic != UPDATES:
                subscription.wakeup.send()
            elif ids:
                subscription.wakeup.announce(ids)


def _listen_for(connection: ConfiguredConnection, subscription: Subscription) -> str:
    if path := subscription.address.search_path:
        psycopg.RawCursor(connection).execute(SET_SEARCH_PATH, (path,))
    [(channel,)] = connection.execute(f"SELECT {CHANNEL} %s", (subscription.topic,))
    connection.execute(f"LISTEN {channel}")
    return str(channel)
