"""A small HTTP server on loopback, for what the server under test sends out."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping

from benchmarks.servers import HOST


class Listener:
    def __init__(self, answer: Callable[[str, Mapping[str, str], bytes], str]) -> None:
        """`answer` gets a request's path, headers and body, and returns a status with its reason."""
        self.url = ""
        self._answer = answer

    async def listen(self) -> None:
        self._server = await asyncio.start_server(self._receive, HOST, 0)
        self.url = f"http://{HOST}:{self._server.sockets[0].getsockname()[1]}/"

    def close(self) -> None:
        self._server.close()

    async def _receive(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
                body = await reader.readexactly(int(headers["content-length"]))
                status = self._answer(first.split()[1], headers, body)
                writer.write(f"HTTP/1.1 {status}\r\nContent-Length: 0\r\n\r\n".encode())
