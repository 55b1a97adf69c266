"""Callers who never give up, and the ledger by which they judge the server."""

import asyncio
import json
import random
from collections import Counter
from dataclasses import dataclass
from typing import Any

from benchmarks.client import read_response
from benchmarks.servers import HOST

CODES = {"raise": "predictor_error", "miscount": "bad_output", "crash": "worker_crashed", "hang": "stage_timeout"}
SPOOLED = 20_000


@dataclass
class Entry:
    """One job, as its caller knows it."""

    inputs: list[str]
    cancels: bool
    id: str | None = None
    ending: dict[str, Any] | None = None


def plan(jobs: int, deadly: int, chance: random.Random) -> list[Entry]:
    """`deadly` inputs crash a worker, and half as many hang one. One in a hundred is poison of a cheaper kind."""
    entries = []
    for number in range(jobs):
        inputs = [f"{number}.{position}" for position in range(chance.choice([1, 1, 1, 1, 2, 5]))]
        if chance.random() < 0.01:
            inputs[-1] += "x" * SPOOLED
        if chance.random() < 0.01:
            inputs[0] += f" {chance.choice(['raise', 'miscount'])}@{chance.randint(1, 3)}"
        entries.append(Entry(inputs, cancels=chance.random() < 0.02))
    fates = ["crash"] * deadly + ["hang"] * (deadly // 2)
    for entry, fate in zip(chance.sample(entries, len(fates)), fates, strict=True):
        entry.inputs.append(f"{fate}@{chance.randint(1, 3)}")
    return entries


class Caller:
    def __init__(self, port: int) -> None:
        self._port = port
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def work(self, number: int, entry: Entry) -> None:
        _, job = await self.ask("POST", "/jobs", {"inputs": entry.inputs}, f"Idempotency-Key: {number}\r\n")
        entry.id = job["id"]
        if entry.cancels:
            await self.ask("POST", f"/jobs/{entry.id}/cancel")
        while not job.get("finished_at"):
            status, job = await self.ask("GET", f"/jobs/{entry.id}?wait=5")
            if status == 404:
                return
        entry.ending = job

    async def ask(self, method: str, path: str, content: object = None, headers: str = "") -> tuple[int, Any]:
        """Tries until the server answers. Only a drain, an absent database or a lost connection excuses it."""
        body = json.dumps(content).encode() if content else b""
        head = f"{method} {path} HTTP/1.1\r\nHost: {HOST}\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
        while True:
            try:
                self._streams = self._streams or await asyncio.open_connection(HOST, self._port)
                self._streams[1].write(head.encode() + body)
                status, reply = await read_response(self._streams[0])
            except (OSError, EOFError, RuntimeError):
                self.close()
            else:
                if status in (200, 202, 404):
                    return status, reply.decode() if path == "/metrics" else json.loads(reply)
                if status != 503:
                    raise AssertionError(f"{method} {path} gave {status}: {reply[:300]!r}")
            await asyncio.sleep(0.1)

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()
        self._streams = None


def judge(entry: Entry, read_again: dict[str, Any] | None) -> Counter[str]:
    """Everything that is wrong with one job."""
    job = entry.ending
    if job is None or read_again is None:
        return Counter(["lost"])
    wrongs = Counter(["ended twice"] if read_again != job else [])
    errors = {error["index"]: error for error in job["errors"]}
    if len(job["outputs"]) != len(entry.inputs):
        return wrongs + Counter(["wrong output"])
    for position, (text, output) in enumerate(zip(entry.inputs, job["outputs"], strict=True)):
        fate, _, stage = text.rpartition(" ")[2].partition("@")
        error = errors.get(position)
        if error is None:
            wrongs["wrong output"] += bool(stage) or not isinstance(output, list) or output[0] != f"{text}|1|2|3"
        elif entry.cancels and error["code"] == "cancelled":
            continue
        elif not stage:
            wrongs["good input failed"] += 1
        else:
            wrongs["wrong reason"] += (error["code"], error["stage"]) != (CODES[fate], f"predictor_{stage}")
    return +wrongs
