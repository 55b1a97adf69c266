"""Callers who never give up, and write all that they see into their entries."""

import asyncio
import base64
import contextlib
import json
import random
import time
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

from benchmarks.chaos.chats import ask_as_a_job, ask_as_a_stream
from benchmarks.chaos.connection import Connection, head
from benchmarks.chaos.entries import Entry, Event
from benchmarks.chaos.judging import files_in
from benchmarks.chaos.layout import GRAPH
from benchmarks.chaos.strangers import pry
from benchmarks.chaos.traces import traceparent
from benchmarks.client import read_chunks
from benchmarks.servers import HOST

_HANGS_UP = 0.1


class Caller:
    def __init__(self, connection: Connection, scratch: Path, webhooks: str, chance: random.Random) -> None:
        self.connection = connection
        self._scratch = scratch
        self._webhooks = webhooks
        self._chance = chance

    async def submit(self, entry: Entry) -> None:
        """Sees the job through to its first ending."""
        content: dict[str, Any] = {"inputs": [[text] if "unfit@" in text else text for text in entry.inputs]}
        if entry.uploads:
            files = {f"{at}.txt": base64.b64encode(text.encode()).decode() for at, text in enumerate(entry.inputs)}
            content = {"files": files}
        content |= {"function": "admit"} if entry.admits else {}
        content |= {"metadata": entry.metadata} if entry.metadata else {}
        content |= {"webhook": f"{self._webhooks}{entry.number}"} if entry.has_webhook else {}
        entry.sent_at, headers = time.monotonic(), f"Idempotency-Key: {entry.key}\r\n{traceparent(entry)}"
        reply = await self.connection.ask(entry.team, "POST", f"{GRAPH}/jobs", content, headers)
        entry.id = id = json.loads(reply or b"")["id"]
        if entry.cancels_after is not None:
            await asyncio.sleep(entry.cancels_after)
            await self.connection.ask(entry.team, "POST", f"{GRAPH}/jobs/{id}/cancel")
        if entry.is_pried_into:
            entry.wrongs += await pry(self.connection, entry.team, GRAPH, id)
        await self._see_out(entry)
        if entry.files:
            entry.wrongs += await pry(self.connection, entry.team, GRAPH, id, entry.files)
        if entry.chats:
            await (ask_as_a_job if entry.chats == "as a job" else ask_as_a_stream)(self.connection, entry)

    async def retry(self, entry: Entry) -> None:
        (self._scratch / str(entry.number)).touch()  # Opens the job's gate.
        await self.connection.ask(entry.team, "POST", f"{GRAPH}/jobs/{entry.id}/retry")
        await self._see_out(entry)

    async def read(self, entry: Entry, wait: int = 0) -> Any:
        return await self.connection.get(entry.team, f"{GRAPH}/jobs/{entry.id}?wait={wait}")

    async def fetch(self, entry: Entry, url: str) -> str | None:
        reply = await self.connection.ask(entry.team, "GET", url) if url.startswith(f"{GRAPH}/") else None
        return None if reply is None else reply.decode()

    async def listen(self, entry: Entry, events: list[Event]) -> dict[str, Any] | None:
        """Adds to `events` until the job ends, and returns it. It hangs up now and then, and resumes."""
        while True:
            with contextlib.suppress(OSError, EOFError):
                async with contextlib.aclosing(self._events(entry, events[-1].id if events else 0)) as coming:
                    async for event in coming:
                        if event is None or event.kind == "end":
                            return event.data if event else None
                        events.append(event)
                        if self._chance.random() < _HANGS_UP:
                            break
            await asyncio.sleep(0.05)

    async def _see_out(self, entry: Entry) -> None:
        job = await (self.listen(entry, entry.events) if entry.has("stream@") else self.read(entry, wait=5))
        while job and not job["finished_at"]:
            job = await self.read(entry, wait=5)
        if job:
            entry.files |= {url: await self.fetch(entry, url) for url in files_in(job)}
            entry.endings.append(job)
            entry.seen_at = time.monotonic()

    async def _events(self, entry: Entry, after: int) -> AsyncGenerator[Event | None, None]:
        """The events of one connection, or None for a job that is unknown."""
        path = f"{GRAPH}/jobs/{entry.id}/events"
        reader, writer = await asyncio.open_connection(HOST, self.connection.port)
        with contextlib.closing(writer):
            writer.write(head(entry.team, "GET", path, f"Last-Event-ID: {after}\r\n"))
            status, rest = int((await reader.readuntil(b"\r\n\r\n"))[9:12]), b""
            if status == 404:
                yield None
            if status in (404, 503):
                return
            if status != 200:
                raise AssertionError(f"GET {path} gave {status}")
            async for chunk in read_chunks(reader):
                *blocks, rest = (rest + chunk).split(b"\n\n")
                for block in blocks:
                    if block != b":":
                        fields = dict(line.split(": ", 1) for line in block.decode().split("\n"))
                        yield Event(int(fields["id"]), fields["event"], json.loads(fields["data"]))
