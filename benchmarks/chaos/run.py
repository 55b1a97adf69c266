"""One chaos run, and its verdict."""

import asyncio
import contextlib
import random
import re
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.chaos.callers import Caller, Entry, judge, plan
from benchmarks.chaos.faults import Victim
from benchmarks.places import BENCHMARKS
from benchmarks.postgres import Postgres
from benchmarks.servers import free_port

CALLERS = 128
_NO_PROGRESS = 90


@dataclass(frozen=True)
class Verdict:
    jobs: int
    statuses: Counter[str]
    faults: Counter[str]
    wrongs: Counter[str]
    seconds: float


async def run(parent: Path, *, jobs: int, faults: int, deadly: int, seed: int, index: str = "sqlite") -> Verdict:
    """The seed fixes the jobs and the order of the faults. Where each fault lands is up to the scheduler."""
    chance, port, began = random.Random(seed), free_port(), time.monotonic()
    folder = shutil.copytree(BENCHMARKS / "stages" / "chaos", parent / "chaos")
    entries = plan(jobs, deadly, chance)
    callers = [Caller(port) for _ in range(CALLERS)]
    with contextlib.ExitStack() as stack:
        database = None
        if index == "postgres":
            database = stack.enter_context(contextlib.closing(Postgres(syncs=False))).start()
        victim = stack.enter_context(contextlib.closing(Victim(folder, port, chance, database)))
        for caller in callers:
            stack.callback(caller.close)
        await _endure(victim, faults, entries, callers)
        async with asyncio.timeout(_NO_PROGRESS + jobs / 500):
            wrongs = await _audit(entries, callers)
    statuses = Counter(entry.ending["status"] for entry in entries if entry.ending)
    return Verdict(jobs, statuses, victim.done, wrongs, time.monotonic() - began)


async def _endure(victim: Victim, count: int, entries: list[Entry], callers: list[Caller]) -> None:
    """Spreads the faults evenly over the jobs. It gives up on jobs that have made no progress for a long time."""
    handed_out = allowed = 0
    step = len(entries) / (count + 1)
    pending: Iterator[tuple[int, Entry]] = enumerate(entries)

    async def work(caller: Caller) -> None:
        nonlocal handed_out
        for number, entry in pending:
            while number >= allowed:  # Or else the jobs could run out before the faults do.
                await asyncio.sleep(0.02)
            handed_out += 1
            await caller.work(number, entry)

    working = asyncio.gather(*map(work, callers))
    with contextlib.suppress(TimeoutError):
        for number, fault in enumerate(victim.faults(count), 1):
            allowed = round((number + 0.9) * step)
            async with asyncio.timeout(_NO_PROGRESS):
                while handed_out < number * step and not working.done():
                    await asyncio.sleep(0.005)
                await victim.suffer(fault)
        allowed = len(entries)
        await asyncio.wait([working], timeout=_NO_PROGRESS)
    working.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await working


async def _audit(entries: list[Entry], callers: list[Caller]) -> Counter[str]:
    """Reads every job again, and compares the server's own count of endings with the ledger's."""
    wrongs: Counter[str] = Counter()
    pending = (entry for entry in entries if entry.id)

    async def read_again(caller: Caller) -> None:
        caller.close()
        for entry in pending:
            status, job = await caller.ask("GET", f"/jobs/{entry.id}")
            wrongs.update(judge(entry, job if status == 200 else None))

    await asyncio.gather(*map(read_again, callers))
    _, metrics = await callers[0].ask("GET", "/metrics")
    endings = sum(map(float, re.findall(r"^pipeline_jobs_total\S+ (\S+)$", metrics, re.MULTILINE)))
    depths = map(float, re.findall(r"^pipeline_queue_depth\S+ (\S+)$", metrics, re.MULTILINE))
    wrongs["never accepted"] += sum(entry.id is None for entry in entries)
    wrongs["endings miscounted"] += abs(round(endings) - sum(entry.ending is not None for entry in entries))
    wrongs["records left over or counted twice"] += round(sum(map(abs, depths)))
    return +wrongs
