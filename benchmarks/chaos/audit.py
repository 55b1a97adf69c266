"""After the last fault: reads everything again, and compares the server's own counts with the callers'."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.chaos.callers import Caller
from benchmarks.chaos.connection import Connection
from benchmarks.chaos.entries import Entry, Event
from benchmarks.chaos.layout import GRAPH, OPERATOR, OTHER_TEAM
from benchmarks.chaos.strangers import judge_lists

EXAMPLES = 5


async def audit(
    entries: Sequence[Entry], callers: Sequence[Caller], judges: Sequence[Callable[[Entry], Counter[str]]]
) -> tuple[Counter[str], list[str]]:
    """Gives what is wrong, and the first few jobs that it is wrong with."""
    wrongs: Counter[str] = Counter()
    examples: list[str] = []
    pending = (entry for entry in entries if entry.id)

    async def work(caller: Caller) -> None:
        caller.connection.close()
        for entry in pending:
            if (job := await caller.read(entry)) and entry.endings:
                found = sum((judge(entry) for judge in judges), entry.wrongs + await _changes(caller, entry, job))
            else:
                found = Counter(["lost"])
            wrongs.update(found)
            if found and len(examples) < EXAMPLES:
                examples.append(re.sub("x{9,}", "x...", f"{dict(found)}: {entry}, and now {job}")[:4000])

    await asyncio.gather(*map(work, callers))
    wrongs["never accepted"] += sum(entry.id is None for entry in entries)
    connection = callers[0].connection
    return wrongs + await judge_lists(connection, entries) + await _judge_counts(connection, entries), examples


async def _changes(caller: Caller, entry: Entry, job: dict[str, Any]) -> Counter[str]:
    """What differs now from what the caller saw at the time."""
    if job != entry.endings[-1]:
        return Counter(["ended twice"])
    events: list[Event] = []
    if entry.has("stream@"):
        await caller.listen(entry, events)
    files = {url: await caller.fetch(entry, url) for url in entry.files}
    return +Counter({"events changed": int(events != entry.events), "file changed": int(files != entry.files)})


async def _judge_counts(connection: Connection, entries: Sequence[Entry]) -> Counter[str]:
    metrics = (await connection.ask(OPERATOR, "GET", f"{GRAPH}/metrics") or b"").decode()

    def total(name: str, label: str = "") -> int:
        values = re.findall(rf"^pipeline_{name}\{{\S*{label}\S*\}} (\S+)$", metrics, re.MULTILINE)
        return round(sum(abs(float(value)) for value in values))

    wrongs: Counter[str] = Counter()
    wrongs["endings miscounted"] = abs(total("jobs_total") - sum(len(entry.endings) for entry in entries))
    for team in OTHER_TEAM:
        endings = sum(len(entry.endings) for entry in entries if entry.team == team)
        wrongs["a team's endings miscounted"] += abs(total("team_jobs_total", f'team="{team}"') - endings)
    wrongs["records left over or counted twice"] = total("queue_depth")
    wrongs["quota not given back"] = total("team_unfinished_inputs")
    return +wrongs
