"""A worker's registration in the index, which it renews after an outage without loading its model again."""

import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec.structs import replace

from pipeline.core.child_protocol.link import Link
from pipeline.core.predictor_api import notice
from pipeline.core.records import Worker
from pipeline.index.contract import DiskFull, LeaseLost, Queue, Unavailable, Unwritable

_PAUSE = 0.25

_T = TypeVar("_T")


class Lease:
    def __init__(self, queue: Queue, worker: Worker, link: Link) -> None:
        self.worker = worker
        self.is_valid = False
        """It is registered, and holds nothing that it does not know of."""
        self.queue = queue
        self._load_seconds: float | None = None
        self._schemas: bytes | None = None
        self._are_schemas_stored = False
        self._link = link
        self._last_reported: str | None = None

    def update(self, **fields: Any) -> None:
        self.worker = replace(self.worker, **fields)

    def become_ready(self, load_seconds: float, functions: tuple[str, ...], schemas: bytes) -> None:
        """Only now are its schemas published, so those of a reload that fails never are."""
        self.update(state="ready", load_seconds=round(load_seconds, 3), functions=functions)
        self._load_seconds, self._schemas, self._are_schemas_stored = load_seconds, schemas, False
        self.is_valid = False
        self.keep_trying(lambda: None)

    def take_load_seconds(self) -> float | None:
        """They are reported with the first batch."""
        taken, self._load_seconds = self._load_seconds, None
        return taken

    def move_to(self, queue: Queue) -> None:
        """For a worker that holds nothing. It must register again."""
        self.is_valid &= queue is self.queue
        self.queue = queue

    def renew(self) -> None:
        """Gives back all that it held."""
        self._link.quit_if_orphaned()  # Or the next supervisor would vouch for it, and never see it end.
        self.queue.register(self.worker, None if self._are_schemas_stored else self._schemas)
        self.is_valid, self._are_schemas_stored, self._last_reported = True, True, None

    def note_failure(self, error: DiskFull | LeaseLost | Unavailable) -> None:
        """Notes that an operation has failed, and waits a moment."""
        self.is_valid &= isinstance(error, DiskFull)
        self._are_schemas_stored = False  # A server that has started again has forgotten them.
        if self._last_reported != type(error).__name__:
            self._last_reported = type(error).__name__
            if isinstance(error, DiskFull):
                until = "it can be stored" if isinstance(error, Unwritable) else "there is room"
                notice(f"holding its work until {until}: {error}")
            else:
                print(f"joining again: {error}", file=sys.stderr)
        self._link.shared_status.beat()
        time.sleep(_PAUSE)

    def keep_trying(self, operation: Callable[[], _T]) -> _T:
        """For a worker that holds no batch."""
        while True:
            try:
                if not self.is_valid:
                    self.renew()
                return operation()
            except (DiskFull, LeaseLost, Unavailable) as error:
                self.note_failure(error)
