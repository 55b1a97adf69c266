"""How many workers a stage should have: a pure function of what was measured.

A stage doubles while its workers are all busy and its queue would outlast a worker's start. Each step is a trial: if
the new workers do not add a fair part of what they should, they go again, and the next try comes ever later. It shrinks
only after half a minute in which fewer would have done with room to spare, so a load near a threshold moves nothing.
"""

import math

from msgspec import Struct
from msgspec.structs import replace

_ROUNDS_TO_GROW = 2
"""So many batches must wait for each worker. With fewer, a larger batch or a moment's patience is the cure."""
_LASTING = 3.0
_SHORTEST_MEASUREMENT = 1.0
_BATCHES_MEASURED = 4
_LEAST_GAIN = 0.35
_FIRST_PATIENCE = 300.0
_LONGEST_PATIENCE = 3600.0
_HIGHEST_USE = 0.7
_SMOOTHING = 3.0
_SHRINK_AFTER = 30.0
_SHRINK_TO = 0.75
"""It shrinks only to this share or less, or to its least."""
_SETTLING = 12.0
"""Of that time, this much passes before the smoothed use has forgotten the load that ended."""


class Limits(Struct, frozen=True):
    least: int
    most: int
    unload_after: float | None = None


class Reading(Struct, frozen=True):
    """A stage at one moment, on all machines together. The totals never fall."""

    time: float
    workers: int
    """Those that are loaded."""
    waiting: int = 0
    """Records that could be claimed now."""
    unfinished: int = 0
    busy_workers: int = 0
    batch_size: int = 1
    concurrency: int = 1
    records: int = 0
    batches: int = 0
    busy_seconds: float = 0.0
    start_seconds: float = 0.0
    """From starting a worker to its being ready."""
    room: int | None = None
    """The most workers that the machine could hold now."""


class Trial(Struct, frozen=True):
    workers: int
    rate: float
    """The records a second that so many did, before the stage grew."""


class State(Struct, frozen=True):
    wanted: int
    reason: str = ""
    """Why the last reading changed `wanted`, if it did."""
    last: Reading | None = None
    worked_at: float = -math.inf
    queue_since: float | None = None
    measuring_from: Reading | None = None
    has_measured: bool = False
    """A call ended just before the last reading."""
    trial: Trial | None = None
    ceiling: int = 0
    ceiling_until: float = -math.inf
    patience: float = _FIRST_PATIENCE
    use: float = 0.0
    """The workers that were in use of late."""
    spare_since: float | None = None
    needed: int = 0
    """The most that it has needed since it has had workers to spare."""


def decide(limits: Limits, state: State, now: Reading) -> State:
    state = _observe(replace(state, reason=""), now)
    if limits.unload_after is not None and now.time - state.worked_at >= limits.unload_after:
        return _change(state, 0, f"it has had no work for {limits.unload_after:g} s") if state.wanted else state
    if not state.wanted:
        return _change(state, limits.least, "inputs have come") if now.unfinished else state
    most = min(limits.most, state.ceiling) if now.time < state.ceiling_until else limits.most
    state = _grow(state, now, most)
    return state if state.reason else _shrink(state, now, limits.least, most)


def refuse_growth(state: State, workers: int, time: float, reason: str) -> State:
    """Goes back to that many, and stays there for a while."""
    patience = min(2 * state.patience, _LONGEST_PATIENCE)
    state = replace(state, ceiling=workers, ceiling_until=time + state.patience, patience=patience)
    return _change(state, workers, reason)


def _observe(state: State, now: Reading) -> State:
    last = state.last or now
    seconds = now.time - last.time
    # A call counts towards the busy seconds only when it ends, so one that is running counts as well.
    calls = max((now.busy_seconds - last.busy_seconds) / seconds if seconds > 0 else 0.0, now.busy_workers)
    use = state.use + (min(calls / now.concurrency, now.workers) - state.use) * (1 - math.exp(-seconds / _SMOOTHING))
    has_worked = state.last is None or now.unfinished or now.records != last.records
    is_saturated = 0 < 0.75 * now.workers <= now.busy_workers and now.waiting >= now.workers * now.batch_size
    start = state.measuring_from if is_saturated and now.workers == last.workers else None
    if start is None and is_saturated and now.batches > last.batches:  # From the end of a call, to the end of another.
        start = now
    has_queue = is_saturated and now.waiting >= _ROUNDS_TO_GROW * now.workers * now.batch_size
    return replace(
        state,
        last=now,
        use=use,
        worked_at=now.time if has_worked else state.worked_at,
        queue_since=(now.time if state.queue_since is None else state.queue_since) if has_queue else None,
        measuring_from=start,
        has_measured=now.batches > last.batches,
        # Workers that have caught up with the queue have shown all that they need to.
        trial=None if state.trial and now.workers > state.trial.workers and not now.waiting else state.trial,
    )


def _rate(state: State, now: Reading) -> float | None:
    """The records a second of the present workers at full stretch, once that is known."""
    if (start := state.measuring_from) is None or not state.has_measured:
        return None
    seconds, batches = now.time - start.time, now.batches - start.batches
    is_known = seconds >= _SHORTEST_MEASUREMENT and batches >= _BATCHES_MEASURED * now.workers
    return (now.records - start.records) / seconds if is_known else None


def _grow(state: State, now: Reading, most: int) -> State:
    if not (rate := _rate(state, now)):
        return state
    is_lasting = state.queue_since is not None and now.time - state.queue_since >= max(_LASTING, now.start_seconds)
    if (trial := state.trial) and now.workers > trial.workers:
        if rate / trial.rate - 1 < _LEAST_GAIN * (now.workers / trial.workers - 1):
            figures = f"{now.workers} did {rate:.3g} inputs a second, and {trial.workers} had done {trial.rate:.3g}"
            return refuse_growth(state, trial.workers, now.time, f"more workers gained too little: {figures}")
        state, is_lasting = replace(state, trial=None, patience=_FIRST_PATIENCE), True
    wanted = min(2 * now.workers, most, most if now.room is None else now.room)
    if state.queue_since is None or not state.wanted <= now.workers < wanted:
        return state
    if (seconds := now.waiting / rate) > max(2 * now.start_seconds, _LASTING):
        reason = f"{seconds:.0f} s of work is waiting, and a worker starts in {now.start_seconds:.1f} s"
    elif is_lasting:
        reason = f"its workers stay busy, and {now.waiting} inputs wait"
    else:
        return state
    return replace(_change(state, wanted, reason), trial=Trial(now.workers, rate))


def _shrink(state: State, now: Reading, least: int, most: int) -> State:
    needed = max(least, math.ceil(state.use / _HIGHEST_USE))
    if (kept := min(needed, now.workers, most)) > state.wanted:  # Somebody else has started them.
        return _change(state, kept, f"{now.workers} are running, and {state.use:.1f} are in use")
    if needed >= state.wanted or needed > max(least, _SHRINK_TO * state.wanted) or state.queue_since is not None:
        return replace(state, spare_since=None)
    since = now.time if state.spare_since is None else state.spare_since
    needed = max(needed, state.needed) if now.time - since > _SETTLING else needed
    if now.time - since < _SHRINK_AFTER:
        return replace(state, spare_since=since, needed=needed)
    return _change(state, needed, f"{needed} would have been enough for {_SHRINK_AFTER:g} s")


def _change(state: State, wanted: int, reason: str) -> State:
    return replace(
        state, wanted=wanted, reason=reason, trial=None, spare_since=None, use=min(state.use, _HIGHEST_USE * wanted)
    )
