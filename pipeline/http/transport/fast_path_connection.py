"""A connection that offers each request to the fast path before uvicorn sees it."""

import asyncio
from functools import lru_cache
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Message

from pipeline.http.transport.connection import KEEP_ALIVE, Connection
from pipeline.http.transport.fast_path import LONGEST_HEAD, FastPath, header_lines, read_head

_MOST_BUFFERED = 65_536
_common_lines = lru_cache(maxsize=1)(header_lines)  # The date changes once a second.


class FastPathConnection(Connection):
    def __init__(self, fast_path: FastPath, gateway: str | None, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self.gateway = gateway
        self._fast_path = fast_path
        self._is_mid_message = False
        self._buffer = b""
        """A request whose body has yet to come, or what came behind one that is being served."""
        self._is_serving = False
        self._is_last = False
        self._lost = asyncio.Event()
        self._was_active = False
        self._idle_since: float | None = None

    def data_received(self, data: bytes) -> None:
        data, self._buffer = self._buffer + data, b""
        if self._is_serving:
            self._buffer = data
            if len(data) > _MOST_BUFFERED:
                self.flow.pause_reading()
        elif not self._try_fast_path(data):
            self._give_to_uvicorn(data)

    def on_message_begin(self) -> None:
        self._is_mid_message = True
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._is_mid_message = False
        super().on_message_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost.set()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        self._is_last = True
        if not self._is_serving:
            super().shutdown()

    def check_progress(self, now: float) -> None:
        if self._was_active:
            self._was_active, self._idle_since, self._stalled_since = False, now, now
        elif self._buffer and not self._is_serving:  # The ordinary way knows how to deal with a slow sender.
            held, self._buffer = self._buffer, b""
            self._give_to_uvicorn(held)
        elif self._idle_since is not None and not self._is_serving and now - self._idle_since > KEEP_ALIVE:
            self.timeout_keep_alive_handler()
        super().check_progress(now)

    def _may_be_silent(self) -> bool:
        return self._is_serving or self._idle_since is not None or super()._may_be_silent()

    def _give_to_uvicorn(self, data: bytes) -> None:
        self._was_active, self._idle_since = False, None
        super().data_received(data)

    def _try_fast_path(self, data: bytes) -> bool:
        if self._is_mid_message or self.flow.write_paused or not (pipeline := self._fast_path.pipeline_for(data)):
            return False
        if self.cycle is not None and not self.cycle.response_complete:
            return False
        end = data.find(b"\r\n\r\n", 0, LONGEST_HEAD) + 4
        head = read_head(data[:end]) if end > 4 else None
        if head is None or len(data) > end + head.length:
            return False
        if self.timeout_keep_alive_task is not None:
            self._unset_keepalive_if_required()
        if len(data) < end + head.length:
            self._buffer = data
            self._was_active |= len(data) == end  # Only once, or a trickle could keep it here.
            return True
        self._is_serving = self._fast_path.submit(pipeline, self, head, data[end:])
        return self._is_serving

    async def receive(self) -> Message:
        await self._lost.wait()
        return {"type": "http.disconnect"}

    async def stream(self, status_line: bytes, piece: bytes) -> None:
        if self.flow.write_paused:
            await self.flow.drain()
        if self.transport.is_closing():
            raise ClientDisconnect
        common = _common_lines(*self.server_state.default_headers) if status_line else b""
        self.transport.write(status_line + common + piece)

    def end_stream(self) -> None:
        self.transport.close()

    def reply(self, status_line: bytes, rest: bytes) -> None:
        self._is_serving, self._was_active = False, True
        if self.transport.is_closing():
            return
        common = _common_lines(*self.server_state.default_headers)
        if self._is_last:
            self.transport.write(status_line + common + b"connection: close\r\n" + rest)
            self.transport.close()
            return
        self.transport.write(status_line + common + rest)
        if self._buffer:
            self.flow.resume_reading()
            self.data_received(b"")
