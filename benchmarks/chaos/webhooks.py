"""Receives the jobs' webhooks, and compares them with what their callers read."""

import asyncio
import contextlib
import json
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from benchmarks.chaos.entries import Entry
from benchmarks.servers import HOST

_REFUSES_EVERY = 20


class Receiver:
    def __init__(self, mixes: Counter[str]) -> None:
        self.url = ""
        """A job's webhook is this, followed by the number of its entry."""
        self._mixes = mixes
        self._reports: defaultdict[int, list[dict[str, Any]]] = defaultdict(list)
        self._ids: set[str] = set()

    async def listen(self) -> None:
        self._server = await asyncio.start_server(self._receive, HOST, 0)
        self.url = f"http://{HOST}:{self._server.sockets[0].getsockname()[1]}/"

    def close(self) -> None:
        self._server.close()

    async def wait_for(self, entries: Sequence[Entry], seconds: float) -> None:
        until = time.monotonic() + seconds
        for entry in entries:
            while entry.endings and self._is_owed(entry) and time.monotonic() < until:
                await asyncio.sleep(0.05)

    def judge(self, entry: Entry) -> Counter[str]:
        endings = entry.endings if entry.has_webhook else []
        wrong = sum(report not in map(_report_of, endings) for report in self._reports.get(entry.number, ()))
        return +Counter({"webhook never came": int(self._is_owed(entry)), "wrong webhook": wrong})

    def _is_owed(self, entry: Entry) -> bool:
        """A retry drops the webhook of the ending before it."""
        return entry.has_webhook and _report_of(entry.endings[-1]) not in self._reports[entry.number]

    async def _receive(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
                report = json.loads(await reader.readexactly(int(headers["content-length"])))
                status = self._take(int(first.split()[1][1:]), headers["webhook-id"], report)
                writer.write(f"HTTP/1.1 {status}\r\nContent-Length: 0\r\n\r\n".encode())

    def _take(self, number: int, id: str, report: dict[str, Any]) -> str:
        is_new = id not in self._ids
        self._ids.add(id)
        if is_new and len(self._ids) % _REFUSES_EVERY == 1:
            return "500 Try again"
        self._mixes["webhook" if is_new else "webhook sent again"] += 1
        self._reports[number].append(report | {"timestamp": None})
        return "200 OK"


def _report_of(job: dict[str, Any]) -> dict[str, Any]:
    return job | {"type": f"job.{job['status']}", "timestamp": None}
