"""Load from our own client, which times every job and checks every answer: on a schedule, or from waiting callers."""

import asyncio
import itertools
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from benchmarks.client import Client, drive, verify
from benchmarks.servers import Server
from benchmarks.trials import PATIENCE
from benchmarks.workloads import Workload, cases

Route = Callable[[Client, bytes], Awaitable[bytes]]

BURST_PERIOD = 0.5
BURST_SHARE = 1 / 3


@dataclass(frozen=True)
class Timing:
    jobs: int
    jobs_per_second: float
    p50_ms: float
    p99_ms: float
    max_ms: float
    send_lag_p99_ms: float
    """How late the client itself was. It is part of the latencies, so where it is large they blame the wrong side."""


class _Answer(NamedTuple):
    due: float
    sent: float
    came: float
    reply: bytes
    expected: Any


def steady(rate: float, seconds: float) -> list[float]:
    """Poisson arrivals, given their number; every server gets the same ones."""
    chance = random.Random(0)
    return sorted(chance.uniform(0, seconds) for _ in range(max(1, round(rate * seconds))))


def bursty(rate: float, seconds: float) -> list[float]:
    """The same mean rate, with each period's arrivals pressed into its first part."""
    return [at - at % BURST_PERIOD * (1 - BURST_SHARE) for at in steady(rate, seconds)]


def open_loop(server: Server, workload: Workload, schedule: Sequence[float]) -> Timing:
    """Sends a job at each time, answered or not. Latency counts from that time, so a stall cannot hide itself."""
    jobs = _jobs(server, workload)

    async def send_all() -> list[_Answer]:
        with Client(server) as client:
            await client.connect(sum(offset < BURST_PERIOD for offset in schedule))
            await client.predict(jobs[0][0])  # On the last connection, so the server has accepted them all.
            start = time.perf_counter()
            calls = []
            for offset, job in zip(schedule, itertools.cycle(jobs)):
                # The loop's timers are rounded to a millisecond, and may fire early.
                while (ahead := start + offset - time.perf_counter()) > 0:
                    await asyncio.sleep(max(ahead, 0.001))
                calls.append(asyncio.create_task(_ask(client, Client.predict, start + offset, *job)))
            return await asyncio.gather(*calls)

    return _summarise(server, drive(send_all(), schedule[-1] + PATIENCE))


def closed_loop(server: Server, workload: Workload, route: Route, callers: int, seconds: float) -> Timing:
    jobs = itertools.cycle(_jobs(server, workload))
    answers: list[_Answer] = []

    async def caller(client: Client, until: float) -> None:
        while (now := time.perf_counter()) < until:
            answers.append(await _ask(client, route, now, *next(jobs)))

    async def call_all() -> None:
        with Client(server) as client:
            await client.connect(callers)
            until = time.perf_counter() + seconds
            await asyncio.gather(*(caller(client, until) for _ in range(callers)))

    drive(call_all(), seconds + PATIENCE)
    return _summarise(server, answers)


def _jobs(server: Server, workload: Workload) -> list[tuple[bytes, Any]]:
    return [(server.dialect.body(value), expected) for value, expected in cases(workload)]


async def _ask(client: Client, route: Route, due: float, body: bytes, expected: Any) -> _Answer:
    sent = time.perf_counter()
    reply = await route(client, body)
    return _Answer(due, sent, time.perf_counter(), reply, expected)


def _summarise(server: Server, answers: Sequence[_Answer]) -> Timing:
    # Checked only now, so that checking takes no CPU from the server while it is timed.
    for answer in answers:
        verify(server, answer.reply, answer.expected)
    due, sent, came = np.array([answer[:3] for answer in answers]).T
    p50, p99, most = (1000 * np.percentile(came - due, [50, 99, 100])).tolist()
    rate = len(answers) / float(came.max() - due.min())
    return Timing(len(answers), rate, p50, p99, most, 1000 * float(np.percentile(sent - due, 99)))
