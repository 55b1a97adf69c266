"""The supervisor's loop. It never waits for an index or for a child."""

import os
import selectors
import time
from collections.abc import Collection
from typing import Protocol

from pipeline.supervisor.signals import Signals, reap_orphans

TICK = 0.25
QUICK_TICK = 0.02
_LONGEST_TURN = 2.0
"""After a longer one, the supervisor itself must have been frozen."""


class Supervised(Protocol):
    """A whole server, or only the workers of one pipeline."""

    @property
    def is_done(self) -> bool: ...

    @property
    def pids(self) -> Collection[int]: ...

    def start(self) -> None: ...

    def turn(self, now: float) -> float:
        """Returns the most seconds until the next turn. Raises what keeps it from going on."""

    def begin_drain(self, why: str) -> None: ...

    def close(self) -> None:
        """Leaves no child."""


class Supervisor:
    def __init__(self, *, is_under_launcher: bool = False) -> None:
        self.selector = selectors.DefaultSelector()
        """Each descriptor's callback returns whether to go on listening to it."""
        self.signals = Signals(is_under_launcher=is_under_launcher)
        self.awake_since = time.monotonic()

    def run(self, supervised: Supervised, drain: float) -> None:
        """Returns after a drain. Raises what made it stop otherwise."""
        try:
            with self.signals.waking(self.selector):
                supervised.start()
                self._loop(supervised, drain)
        finally:
            supervised.close()
            self.selector.close()

    def _loop(self, supervised: Supervised, drain: float) -> None:
        self.awake_since = last_turn = time.monotonic()
        while True:
            if (now := time.monotonic()) - last_turn > _LONGEST_TURN:
                self.awake_since = now
            last_turn = now
            if self.signals.stops:
                supervised.begin_drain(f"draining, for at most {drain:g} s; signal again to stop at once")
            wait = supervised.turn(now)
            if os.getpid() == 1:
                reap_orphans(supervised.pids)
            if supervised.is_done:
                return
            for key, _ in self.selector.select(wait):
                if not key.data():
                    self.selector.unregister(key.fd)
