"""One connection to the server, which is opened again for as long as it takes."""

import asyncio
import json
from collections import Counter
from typing import Any

from benchmarks.chaos.layout import BLUE
from benchmarks.client import read_response
from benchmarks.servers import HOST


class Connection:
    def __init__(self, port: int, mixes: Counter[str]) -> None:
        self.port = port
        self.mixes = mixes
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def get(self, key: str, path: str) -> Any:
        reply = await self.ask(key, "GET", path)
        return None if reply is None else json.loads(reply)

    async def ask(self, key: str, method: str, path: str, content: object = None, headers: str = "") -> bytes | None:
        """Gives None for 404. Only a retry that is repeated may get 409."""
        status, reply, is_repeated = await self.exchange(key, method, path, content, headers)
        if status in (200, 202, 404) or (status == 409 and is_repeated and path.endswith("/retry")):
            return None if status == 404 else reply
        raise AssertionError(f"{method} {path} gave {status}: {reply[:300]!r}")

    async def exchange(
        self, key: str, method: str, path: str, content: object = None, headers: str = ""
    ) -> tuple[int, bytes, bool]:
        """Gives the status, the body, and whether the request may have been carried out before.

        Only a drain, an absent database, a lost connection or a team's quota excuses the server from answering.
        """
        body = content if isinstance(content, bytes) else json.dumps(content).encode() if content else b""
        request = head(key, method, path, f"{headers}Content-Length: {len(body)}\r\n") + body
        is_repeated, pause = False, 0.1
        while True:
            try:
                self._streams = self._streams or await asyncio.open_connection(HOST, self.port)
                self._streams[1].write(request)
                status, reply = await read_response(*self._streams)
            except (OSError, EOFError, RuntimeError):
                self.close()
                is_repeated = True
            else:
                if status == 429 and key == BLUE:
                    self.mixes["quota"] += 1
                elif status == 503:
                    is_repeated = True
                else:
                    return status, reply, is_repeated
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.8)

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()
        self._streams = None


def head(key: str, method: str, path: str, headers: str) -> bytes:
    return f"{method} {path} HTTP/1.1\r\nHost: {HOST}\r\nAuthorization: Bearer {key}\r\n{headers}\r\n".encode()
