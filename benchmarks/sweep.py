"""Finds a peer's best batch size for each number of callers, and remembers it."""

import json
from collections.abc import Mapping, Sequence

from benchmarks import contenders, trials
from benchmarks.places import RESULTS
from benchmarks.report import progress
from benchmarks.servers import ServerError
from benchmarks.workloads import Workload

KEPT = RESULTS / "batch-sizes.json"
SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)

Rates = Mapping[int, float]
"""Jobs a second by batch size."""


def best_batch_sizes(peer: str, workload: Workload, callers: Sequence[int], reuse: bool) -> dict[int, int]:
    """The batch size for each number of callers. With `reuse`, only rows never swept before are swept."""
    # A lone caller never fills a larger batch, and would only wait for it.
    best = {count: 1 for count in callers if count == 1}
    if reuse:
        kept = _read()
        best |= {count: kept[key]["best"] for count in callers if (key := _key(peer, workload, count)) in kept}
    for count, rates in _sweep(peer, workload, [count for count in callers if count not in best]).items():
        best[count] = max(rates, key=rates.__getitem__)
        if rates[best[count]] > 0:
            _keep(_key(peer, workload, count), best[count], rates)
    return best


def worth_trying(rates: Rates, callers: int, start: int, margin: float) -> set[int]:
    """The untried neighbours of every size that came within `margin` of the best so far."""
    sizes = [size for size in SIZES if size <= callers]
    if not rates:
        return {min(start, sizes[-1])}
    bar = max(rates.values()) * (1 - margin)
    leaders = [size for size, rate in rates.items() if rate >= bar and rate > 0]
    return {size for leader in leaders for size in (leader // 2, leader * 2) if size in sizes and size not in rates}


def _sweep(peer: str, workload: Workload, callers: Sequence[int]) -> dict[int, dict[int, float]]:
    # The targets are set against Mosec, so it gets longer trials, and a dip that may be noise does not end its search.
    margin, least_seconds = (0.1, 2) if peer == "mosec" else (0.0, 1)
    seconds = max(least_seconds, workload.seconds // 2)
    rates: dict[int, dict[int, float]] = {count: {} for count in callers}
    while True:
        wanted = {count: worth_trying(rates[count], count, workload.sweep_from, margin) for count in callers}
        sizes = set().union(*wanted.values())
        if not sizes:
            return rates
        size = min(sizes)
        counts = [count for count in callers if size in wanted[count]]
        for count, rate in _try(peer, workload, size, counts, seconds).items():
            rates[count][size] = rate
            progress(f"sweep {workload.name}, {count} callers, {peer} at batch {size}: {rate:,.0f}/s")


def _try(peer: str, workload: Workload, size: int, callers: Sequence[int], seconds: int) -> dict[int, float]:
    """One start of the peer serves every row that wants this size. A row that it fails scores nothing."""
    rates = dict.fromkeys(callers, 0.0)
    try:
        with contenders.start(peer, workload, size) as server:
            trials.check(server, workload, count=1)
            trials.warm_up(server, workload, min(callers), seconds=1 if workload.uniform else 2)
            for count in callers:
                rates[count] = trials.measure(server, workload, count, seconds).jobs_per_second
    except ServerError as error:
        progress(f"sweep {workload.name}, {peer} at batch {size}: {error}")
    return rates


def _key(peer: str, workload: Workload, callers: int) -> str:
    return f"{peer}/{workload.name}/{callers}"


def _read() -> dict[str, dict]:
    return json.loads(KEPT.read_text()) if KEPT.exists() else {}


def _keep(key: str, best: int, rates: Rates) -> None:
    entry = {"best": best, "jobs_per_second": {size: round(rate, 1) for size, rate in sorted(rates.items())}}
    RESULTS.mkdir(exist_ok=True)
    KEPT.write_text(json.dumps(_read() | {key: entry}, indent=2) + "\n")
