"""Chunks that wait a moment for the rest of their burst, so that all go in one message."""

import threading
import time
from collections.abc import Callable

from pipeline.core.records import Chunk

_LONGEST_WAIT = 0.002


class DeferredChunks:
    def __init__(self, send: Callable[[int], None]) -> None:
        """If the rest of a burst does not come, a thread calls `send` with the number of its batch."""
        self._send = send
        self._chunks: dict[int, list[Chunk]] = {}
        self._has_any = threading.Event()
        self._sender: threading.Thread | None = None

    def add(self, number: int, chunk: Chunk) -> None:
        """Like `take` and `clear`, it needs the lock under which the chunks are sent."""
        self._chunks.setdefault(number, []).append(chunk)
        if not self._has_any.is_set():
            self._has_any.set()
        if self._sender is None:
            self._sender = threading.Thread(target=self._keep_sending, name="deferred-chunks", daemon=True)
            self._sender.start()

    def take(self, number: int) -> list[Chunk]:
        return self._chunks.pop(number, [])

    def clear(self) -> None:
        self._chunks.clear()

    def _keep_sending(self) -> None:
        while self._has_any.wait():
            time.sleep(_LONGEST_WAIT)
            self._has_any.clear()
            for number in list(self._chunks):
                self._send(number)
