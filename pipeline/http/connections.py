"""Bounds on what a connection can take before, between and after its requests. uvicorn has none of its own."""

from collections.abc import Iterable

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from pipeline.http.problems import MEDIA_TYPE, Problem

PATIENCE = 20.0

_LONGEST_HEAD = 65_536


class Connection(HttpToolsProtocol):
    _head_bytes = 0
    _progress: object = None
    _stalled_since = 0.0

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.scope is None or (self.cycle is not None and self.cycle.scope is self.scope):
            self._head_bytes = 0
            return
        self._head_bytes += len(data)
        if self._head_bytes > _LONGEST_HEAD and not self.transport.is_closing():
            self._refuse(Problem(431, f"The request line and headers are longer than {_LONGEST_HEAD} bytes."))

    def send_400_response(self, msg: str) -> None:
        self._refuse(Problem(400, "The request is not valid HTTP/1.1."))

    def check_progress(self, now: float) -> None:
        """Cuts off a caller who never ends its headers, goes on with an upload that was refused, or does not read."""
        unsent = self.transport.get_write_buffer_size()
        is_served = self.cycle is not None and not self.cycle.response_complete
        is_resting = self.timeout_keep_alive_task is not None
        progress = (self.cycle, unsent)
        if progress != self._progress or ((is_served or is_resting) and not unsent):
            self._progress, self._stalled_since = progress, now
        elif now - self._stalled_since > PATIENCE:
            self.transport.abort()

    def _refuse(self, problem: Problem) -> None:
        body = bytes(problem.response().body)
        head = f"HTTP/1.1 {problem.status} \r\ncontent-type: {MEDIA_TYPE}\r\ncontent-length: {len(body)}\r\n"
        self.transport.write(f"{head}connection: close\r\n\r\n".encode() + body)
        self.transport.close()


def cut_off_stalled(connections: Iterable[object], now: float) -> None:
    for connection in list(connections):
        if isinstance(connection, Connection):
            connection.check_progress(now)
