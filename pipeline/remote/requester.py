"""A worker's requests over one connection, and their replies, which come in the same order. Any thread may use it."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from msgspec import Struct

from pipeline.index.contract import LeaseLost
from pipeline.remote.protocol import messages as wire
from pipeline.remote.protocol.frames import Buffer, ProtocolError, frames_of
from pipeline.remote.relay_socket import RelaySocket

_LOST = "the connection to the server was lost"
_MOST_UNANSWERED = 2048
"""A generator that runs this far ahead of its commits waits."""
_TURN_TO_READ = 0.002
_STALL = 0.25


class _LossGuard(Struct, frozen=True, gc=False):
    """It is entered between any two calls of the model, where a generator's context manager would cost too much."""

    requester: "Requester"
    failure: type[Exception]

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, (OSError, ProtocolError)):
            self.requester.close()
            raise self.failure(f"{_LOST}: {error}" if isinstance(error, ProtocolError) else _LOST) from None


class Requester:
    """Its methods raise OSError and ProtocolError, which `on_loss_raise` translates."""

    def __init__(self, take: Callable[[wire.Message, Sequence[Buffer]], None], *, awaits_all: bool) -> None:
        """`take` is given each message that arrives, on whichever thread reads it."""
        self.asked = self.answered = 0
        self.latest = wire.Reply()
        self.sending = threading.RLock()
        self._take = take
        self._owed_since = 0.0
        self._awaits_all = awaits_all
        self._socket: RelaySocket | None = None
        self._reading = threading.Lock()
        self._reader: threading.Thread | None = None
        self._awaited: dict[int, wire.Reply | None] = {}
        """By the count of requests up to it, each reply that a thread waits for."""

    @property
    def is_open(self) -> bool:
        return self._socket is not None

    @property
    def is_stalled(self) -> bool:
        return self.is_open and self.asked > self.answered and time.monotonic() - self._owed_since > _STALL

    def open(self, socket: RelaySocket, hello: wire.Hello) -> None:
        self._socket, self.asked, self.answered, self._awaited = socket, 0, 0, {}
        socket.send(frames_of(hello))

    def close(self) -> None:
        socket, self._socket = self._socket, None
        if socket is not None:
            socket.close()

    def on_loss_raise(self, failure: type[Exception]) -> "_LossGuard":
        return _LossGuard(self, failure)

    def request(self, message: wire.Message, *, waits: bool = False) -> wire.Reply:
        count = self.send(frames_of(message), waits=waits)
        self.read(0.0)
        return self.reply_to(count)

    def send(self, *frames: Iterable[bytes], waits: bool = False) -> int:
        """The frames are those of one request, after its files. Returns the count of requests up to it."""
        return self._send(chain(*frames), is_awaited=waits or self._awaits_all)

    def tell(self, message: wire.Message) -> None:
        """For a thread that must not wait: its reply is read in passing."""
        self._send(frames_of(message), is_awaited=False)

    def reply_to(self, count: int) -> wire.Reply:
        """Its own reply if it was sent with `waits`, and otherwise the latest that has been read."""
        needed = count if count in self._awaited else count - _MOST_UNANSWERED
        while self.answered < needed:
            self.read(1.0, lambda: self.answered >= needed)
        return self._awaited.pop(count, None) or self.latest

    def read(self, seconds: float, is_done: Callable[[], object] = bool) -> None:
        """While another thread reads, it only lets a moment pass. That one may bring what `is_done` looks for."""
        if self._reading.acquire(timeout=_TURN_TO_READ if seconds else 0):
            try:
                if not is_done():
                    self._receive(seconds)
            finally:
                self._reading.release()

    def read_in_background(self) -> None:
        """Has the next batch unpacked while the model runs. That thread holds nothing that another process needs."""
        if self._reader is None:
            self._reader = threading.Thread(target=self._keep_reading, name="read-ahead", daemon=True)
            self._reader.start()

    def _send(self, frames: Iterable[bytes], *, is_awaited: bool) -> int:
        with self.sending:
            if self.asked == self.answered:
                self._owed_since = time.monotonic()
            self.asked += 1
            if is_awaited:
                self._awaited[self.asked] = None
            try:
                self._connected().send(frames)
            except LeaseLost:  # A file could not be read, so the request itself never went.
                self._awaited.pop(self.asked, None)
                self.asked -= 1
                raise
            return self.asked

    def _keep_reading(self) -> None:
        while (socket := self._socket) is not None:
            if socket.await_data(1.0):
                with self._reading, contextlib.suppress(LeaseLost), self.on_loss_raise(LeaseLost):
                    if socket is self._socket:
                        self._receive(0.0)
        self._reader = None

    def _receive(self, seconds: float) -> None:
        for message, attachments in self._connected().receive(seconds):
            if isinstance(message, wire.Refusal):
                self.close()
                raise LeaseLost(message.reason)
            self._take(message, attachments)
            if isinstance(message, wire.Reply):
                if self.answered + 1 in self._awaited:
                    self._awaited[self.answered + 1] = message
                self.latest, self.answered, self._owed_since = message, self.answered + 1, time.monotonic()

    def _connected(self) -> RelaySocket:
        if (socket := self._socket) is None:
            raise ConnectionResetError
        return socket
