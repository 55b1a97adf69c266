"""What a worker does between batches, about once a second."""

import contextlib
import time

from pipeline.core.link import Dismissed, Learnt, Link, Pulse
from pipeline.index.contract import DiskFull, LeaseLost, Queue, Unavailable
from pipeline.stage.batching.batchers import Batchers
from pipeline.stage.lease import Lease
from pipeline.stage.threads import Threads

BEAT_EVERY = 1.0
"""Also the slow poll behind the doorbell."""
_SAVE_EVERY = 10.0


class Chores:
    """Make it after the predictor has loaded, as `Threads` asks."""

    def __init__(self, queue: Queue, lease: Lease, batchers: Batchers, link: Link) -> None:
        self.due_at = 0.0
        self._queue = queue
        self._lease = lease
        self._batchers = batchers
        self._link = link
        self._threads, self._thread_limit = Threads(), 0.0
        self._save_at = 0.0
        self._saved: str | None = None

    def do(self) -> None:
        now, batcher, lease, pulse = time.monotonic(), self._batchers.usual, self._lease, self._link.pulse
        pulse.beat()
        self.due_at = now + 0.9 * BEAT_EVERY
        lease.amend(batch_size=batcher.batch_size, max_wait=batcher.max_wait)
        with contextlib.suppress(DiskFull, LeaseLost, Unavailable):  # The next claim or finish meets it too.
            if lease.is_sound and self._queue.heartbeat(lease.worker):
                self._link.send(Dismissed())
        if (limit := pulse.cells[Pulse.THREADS]) != self._thread_limit:
            self._thread_limit = limit
            self._threads.limit(int(limit))
        if now >= self._save_at:
            self._save_at = now + _SAVE_EVERY
            self.save_profile()

    def save_profile(self) -> None:
        if (profile := self._batchers.profile()) != self._saved:
            self._saved = profile
            self._link.send(Learnt(profile))
