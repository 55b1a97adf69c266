"""One chaos run, and its verdict."""

import asyncio
import contextlib
import random
import time
from collections import Counter, deque
from dataclasses import dataclass
from pathlib import Path

from benchmarks.chaos.audit import EXAMPLES, audit
from benchmarks.chaos.callers import Caller
from benchmarks.chaos.chats import judge_rate
from benchmarks.chaos.connection import Connection
from benchmarks.chaos.entries import MIXED, Entry, plan
from benchmarks.chaos.faults import Victim
from benchmarks.chaos.judging import judge, mixes_in, repeated_joins
from benchmarks.chaos.programs import Database, Proxy
from benchmarks.chaos.traces import Collector
from benchmarks.chaos.webhooks import Receiver
from benchmarks.servers import free_port

_NO_PROGRESS = 90


@dataclass(frozen=True)
class Verdict:
    jobs: int
    statuses: Counter[str]
    faults: Counter[str]
    mixes: Counter[str]
    wrongs: Counter[str]
    examples: list[str]
    """The first few jobs that went wrong."""
    seconds: float


async def run(
    parent: Path,
    *,
    jobs: int,
    faults: int,
    deadly: int,
    seed: int,
    index: str = "sqlite",
    mixed: float = MIXED,
    crowd: int = 128,
) -> Verdict:
    """The seed fixes the jobs and the order of the faults. Where each fault lands is up to the scheduler.

    `crowd` is the number of callers. More make larger batches, and so a quicker run.
    """
    chance, port, began = random.Random(seed), free_port(), time.monotonic()
    scratch, proxy = parent / "scratch", Proxy(port)
    scratch.mkdir()
    entries, mixes = plan(jobs, deadly, chance, mixed), Counter[str]()
    with contextlib.ExitStack() as stack:

        def connect() -> Connection:
            return stack.enter_context(contextlib.closing(Connection(port, mixes)))

        database = None
        if index == "postgres":
            database = stack.enter_context(contextlib.closing(Database()))
            await database.start()
        proxy_port = await proxy.listen()
        stack.callback(proxy.close)
        receiver, collector = Receiver(mixes), Collector(mixes)
        for listener in (receiver, collector):
            await listener.listen()
            stack.callback(listener.close)
        quota = crowd * 40 // 128
        victim = Victim(scratch, connect(), proxy, proxy_port, chance, database, quota, collector.variables)
        stack.callback(victim.close)
        callers = [Caller(connect(), scratch, receiver.url, random.Random(chance.random())) for _ in range(crowd)]
        await _endure(victim, faults, entries, callers)
        await receiver.wait_for(entries, _NO_PROGRESS)
        async with asyncio.timeout(_NO_PROGRESS + jobs / 200):
            judges = [judge, receiver.judge, collector.judge, victim.editions.judge]
            wrongs, examples = await audit(entries, callers, judges)
            for batch in victim.batches:
                wrongs += await batch.judge(connect())
    if left := faults - victim.done.total():
        wrongs["faults not carried out"] = left
        examples.append(f"it gave up at `{victim.latest}`, and the server's log ends:\n{victim.server.log_tail()}")
    wrongs += judge_rate(_notes(scratch / "rated calls"), mixes)
    if repeated := repeated_joins(joins := _notes(scratch / "joins"), entries, victim.times):
        wrongs["join ran twice"] = len(repeated)
        examples.append(f"these joins ran twice: {', '.join(repeated[:EXAMPLES])}")
    ended = [entry for entry in entries if entry.endings]
    statuses = Counter(entry.endings[-1]["status"] for entry in ended)
    mixes.update(mix for entry in ended for mix in mixes_in(entry))
    mixes.update(path.stem for path in scratch.glob("*.seen"))
    mixes["key in both teams"] = len(ended) - len({entry.key for entry in ended})
    mixes["join"] = joins.count("\n")
    return Verdict(jobs, statuses, victim.done, +mixes, wrongs, examples, time.monotonic() - began)


def _notes(path: Path) -> str:
    return path.read_text() if path.exists() else ""


async def _endure(victim: Victim, count: int, entries: list[Entry], callers: list[Caller]) -> None:
    """Spreads the faults evenly over the jobs. It gives up on jobs that have made no progress for a long time."""
    handed_out = allowed = 0
    step = len(entries) / (count + 1)
    pending = iter(entries)
    more_allowed = asyncio.Event()
    put_off: deque[tuple[int, Entry]] = deque()

    def allow(jobs: int) -> None:
        nonlocal allowed
        allowed = jobs
        more_allowed.set()
        more_allowed.clear()

    async def work(caller: Caller) -> None:
        nonlocal handed_out
        for entry in pending:
            while entry.number >= allowed:  # Or else the jobs could run out before the faults do.
                await more_allowed.wait()
            handed_out += 1
            await caller.submit(entry)
            if entry.retries and entry.endings and entry.endings[0]["status"] != "succeeded":
                if entry.retries == "at once":
                    await caller.retry(entry)
                else:
                    put_off.append((victim.server.starts, entry))
            while put_off and put_off[0][0] < victim.server.starts:
                await caller.retry(put_off.popleft()[1])
        while put_off:
            starts, entry = put_off.popleft()
            if starts == victim.server.starts:
                entry.retries = "at once"  # No restart is left to wait for.
            await caller.retry(entry)

    async def reach(jobs: float) -> None:
        while handed_out < jobs and not working.done():
            before = handed_out
            async with asyncio.timeout(_NO_PROGRESS):
                while handed_out == before and not working.done():
                    await asyncio.sleep(0.005)

    working = asyncio.gather(*map(work, callers))
    with contextlib.suppress(TimeoutError):
        for number, fault in enumerate(victim.faults(count), 1):
            allow(round((number + 0.9) * step))
            await reach(number * step)
            async with asyncio.timeout(_NO_PROGRESS):
                await victim.suffer(fault)
        allow(len(entries))
        await reach(len(entries))
        await asyncio.wait([working], timeout=_NO_PROGRESS)
    working.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await working
