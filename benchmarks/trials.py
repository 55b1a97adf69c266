"""One server under wrk: checking its answers, warming it up and timing it."""

import asyncio
import dataclasses
import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from benchmarks import wrk
from benchmarks.client import Client, drive, verify
from benchmarks.report import spread
from benchmarks.servers import Server
from benchmarks.workloads import Workload, cases

WARM_UP_SECONDS = 2
PATIENCE = 60
SIDE_CALLERS = 4

_Side = TypeVar("_Side")
_Figure = TypeVar("_Figure")


@dataclass(frozen=True)
class Trial:
    jobs_per_second: float
    p50_ms: float
    p99_ms: float
    cpu_percent: float
    """Of one core, for the whole tree."""
    cpu_us_per_job: float
    memory_mb: float


def check(server: Server, workload: Workload, count: int = 8) -> None:
    """Sends a few inputs, one at a time, and raises ServerError unless all are answered rightly."""

    async def ask() -> None:
        with Client(server) as client:
            for value, expected in cases(workload)[:count]:
                verify(server, await client.predict(server.dialect.body(value)), expected)

    drive(ask(), PATIENCE)


def warm_up(server: Server, workload: Workload, callers: int, seconds: int = WARM_UP_SECONDS) -> None:
    """Untimed load, during which side callers with differing inputs check that no answer goes astray."""
    turns = itertools.cycle(cases(workload))

    async def side_caller(client: Client, load: asyncio.Future[wrk.Load]) -> None:
        while not load.done():
            value, expected = next(turns)
            verify(server, await client.predict(server.dialect.body(value)), expected)
            await asyncio.sleep(0.01)

    async def both() -> None:
        # The side callers take the place of some of wrk's, so that a server that adapts sees the load to come.
        side = min(SIDE_CALLERS, callers // 8) or 1
        arguments = server, _load_inputs(workload), max(1, callers - side), seconds
        load = asyncio.ensure_future(asyncio.to_thread(wrk.run, *arguments))
        with Client(server) as client:
            await asyncio.gather(load, *(side_caller(client, load) for _ in range(side if callers > 1 else 0)))

    drive(both(), seconds + PATIENCE)
    check(server, workload, count=1)


def measure(server: Server, workload: Workload, callers: int, seconds: int) -> Trial:
    inputs = _load_inputs(workload)
    before = server.tree.cpu_seconds()
    load = wrk.run(server, inputs, callers, seconds)
    cpu = server.tree.cpu_seconds() - before
    memory = server.tree.memory_mb()
    # This queues behind the jobs that wrk abandoned, so they cannot run on into the next server's turn.
    check(server, workload, count=1)
    return Trial(
        load.jobs_per_second, load.p50_ms, load.p99_ms, 100 * cpu / load.seconds, 1e6 * cpu / load.jobs, memory
    )


def in_turns(sides: Sequence[_Side], run: Callable[[_Side], _Figure], turns: int) -> list[list[_Figure]]:
    """Each side's figures. The order alternates, so that a drift in the machine's speed favours nobody."""
    measured = [(side, list[_Figure]()) for side in sides]
    for turn in range(turns):
        for side, figures in reversed(measured) if turn % 2 else measured:
            figures.append(run(side))
    return [figures for _, figures in measured]


def shares_of_first(contenders: Sequence[Server], workload: Workload, repeats: int) -> list[str]:
    """Each other server's jobs a second at 64 callers, in percent of the first's in the same turn."""
    for server in contenders:
        warm_up(server, workload, 64)
    first, *others = in_turns(contenders, lambda own: measure(own, workload, 64, 1).jobs_per_second, 3 * repeats)
    return [spread([100 * rate / base for rate, base in zip(own, first, strict=True)]) for own in others]


def median(trials: Sequence[Trial]) -> Trial:
    return Trial(*map(statistics.median, zip(*map(dataclasses.astuple, trials), strict=True)))


def _load_inputs(workload: Workload) -> list[Any]:
    inputs = [value for value, _ in cases(workload)]
    return inputs[:1] if workload.uniform else inputs
