"""Serves one worker's WebSocket, on the I/O-free layer of `websockets`.

The library's threaded server blocks on a write, and cannot wait for a socket and for new work together. This one never
blocks, so both ends can send large values at once.
"""

import contextlib
import select
import socket
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator

from websockets.frames import Frame, Opcode
from websockets.http11 import Request
from websockets.protocol import State
from websockets.server import ServerProtocol
from websockets.typing import Subprotocol

from pipeline.core.errors import PipelineError
from pipeline.remote.protocol import handshake
from pipeline.remote.protocol.frames import LARGEST_FRAME, ProtocolError


class WebSocket:
    """Its methods raise OSError when the other end is gone, and ProtocolError."""

    def __init__(self, peer: socket.socket) -> None:
        self.heard_at = time.monotonic()
        self.path = ""
        self.frames: deque[bytes] = deque()
        """The frames that have arrived and are not yet taken."""
        self._socket = peer
        self._protocol = ServerProtocol(subprotocols=[Subprotocol(handshake.VERSION)], max_size=LARGEST_FRAME)
        self._request: Request | None = None
        self._fragments = bytearray()
        self._outbox: deque[Iterator[bytes]] = deque()
        self._unsent = memoryview(b"")
        self._has_ended = False
        peer.setblocking(False)

    def open(self, already_read: bytes, keys: Collection[str]) -> bytes | None:
        """Returns the first frame, or None if the request was refused."""
        self._take(already_read)
        until = self.heard_at + handshake.SILENT_SECONDS
        while (request := self._request) is None:
            self._exchange_before(until)
        self.path, headers = request.path, request.headers
        objection = handshake.objection(
            headers.get_all("Authorization"), headers.get_all("Sec-WebSocket-Protocol"), keys
        )
        response = self._protocol.reject(*objection) if objection else self._protocol.accept(request)
        self._protocol.send_response(response)
        while response.status_code == 101 and not self.frames:
            self._exchange_before(until)
        return self.frames.popleft() if response.status_code == 101 else None

    def send(self, frames: Iterable[bytes]) -> None:
        self._outbox.append(iter(frames))

    def exchange(self, seconds: float, wakeup: int | None = None) -> bool:
        """Sends what it can, and waits for more, unless frames are waiting. Returns whether `wakeup` fired."""
        if self._has_ended:
            raise ConnectionResetError
        self.flush()
        poller = select.poll()
        poller.register(self._socket, (0 if self.frames else select.POLLIN) | (select.POLLOUT if self._unsent else 0))
        if wakeup is not None:
            poller.register(wakeup, select.POLLIN)
        due = dict(poller.poll(1000 * max(0.0, seconds)))
        if due.get(self._socket.fileno(), 0) & ~select.POLLOUT:
            with contextlib.suppress(BlockingIOError):
                self._take(self._socket.recv(2**18) or None)
        return wakeup in due

    def flush(self) -> None:
        while self._unsent or self._refill():
            try:
                self._unsent = self._unsent[self._socket.send(self._unsent) :]
            except BlockingIOError:
                return
            except OSError:  # What the worker sent before it went may still be there to read.
                self._unsent = memoryview(b"")
                self._outbox.clear()

    def disconnect(self) -> None:
        """Another thread calls this, to end the session."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._socket, contextlib.suppress(PipelineError):  # A file that was still to go may be unreadable.
            self.flush()
            if self._protocol.state is State.OPEN:
                self._protocol.send_close(1000)
                self.flush()

    def _exchange_before(self, until: float) -> None:
        if time.monotonic() > until:
            raise TimeoutError
        self.exchange(until - time.monotonic())

    def _refill(self) -> bool:
        size = 0
        while self._outbox and size < 2**16 and self._protocol.state is State.OPEN:
            if (frame := next(self._outbox[0], None)) is None:
                self._outbox.popleft()
            else:
                self._protocol.send_binary(frame)
                size += len(frame)
        self._unsent = memoryview(b"".join(self._protocol.data_to_send()))
        return bool(self._unsent)

    def _take(self, data: bytes | None) -> None:
        """None means that the worker has closed its end."""
        protocol, self.heard_at = self._protocol, time.monotonic()
        protocol.receive_eof() if data is None else protocol.receive_data(data)
        for event in protocol.events_received():
            if isinstance(event, Request):
                self._request = event
            elif isinstance(event, Frame) and event.opcode is Opcode.TEXT:
                raise ProtocolError("frames must be binary")
            elif isinstance(event, Frame) and event.opcode in (Opcode.BINARY, Opcode.CONT):
                self._fragments += event.data
                if event.fin:
                    self.frames.append(bytes(self._fragments))
                    self._fragments.clear()
        self._has_ended = data is None or bool(protocol.parser_exc or protocol.handshake_exc or protocol.close_rcvd)
