"""Asks for jobs with the other team's key and at the other pipeline, neither of which may know of them."""

from collections import Counter
from collections.abc import Iterable, Sequence

from benchmarks.chaos.connection import Connection
from benchmarks.chaos.entries import Entry
from benchmarks.chaos.layout import CHAT, GRAPH, OTHER_TEAM


async def pry(connection: Connection, team: str, pipeline: str, id: str, files: Iterable[str] = ()) -> Counter[str]:
    """`team` and `pipeline` are the job's own."""
    job, wrongs = f"{pipeline}/jobs/{id}", Counter[str]()
    asked = [("job", "GET", job), ("events", "GET", f"{job}/events"), ("output", "GET", f"{job}/outputs/0")]
    for what, method, path in [*asked, *(("file", "GET", url) for url in files), ("cancel", "POST", f"{job}/cancel")]:
        status, _, _ = await connection.exchange(OTHER_TEAM[team], method, path)
        wrongs[f"{what} open to the other team"] += status != 404
        connection.mixes[f"{what} asked by the other team"] += 1
    status, _, _ = await connection.exchange(team, "GET", f"{CHAT if pipeline == GRAPH else GRAPH}/jobs/{id}")
    wrongs["known to the other pipeline"] += status != 404
    connection.mixes["job asked of the other pipeline"] += 1
    return +wrongs


async def judge_lists(connection: Connection, entries: Sequence[Entry]) -> Counter[str]:
    """A team's lists have its own jobs, once each. Those of OpenAI's routes are there too, under unknown ids."""
    wrongs: Counter[str] = Counter()
    owners = {entry.id: (entry.team, GRAPH) for entry in entries if entry.id}
    owners |= {entry.chat_id: (entry.team, CHAT) for entry in entries if entry.chat_id}
    for place in set(owners.values()):
        listed = await _listed(connection, *place)
        wrongs["not listed"] += sum(owner == place and id not in listed for id, owner in owners.items())
        wrongs["in another's list"] += sum(owners.get(id, place) != place for id in listed)
        wrongs["stored twice"] += sum(id not in owners for id in listed) if place[1] == GRAPH else 0
    wrongs["two jobs with one id"] += sum(bool(entry.id) + bool(entry.chat_id) for entry in entries) - len(owners)
    return +wrongs


async def _listed(connection: Connection, team: str, pipeline: str) -> set[str]:
    ids, cursor = set[str](), ""
    while True:
        page = await connection.get(team, f"{pipeline}/jobs?limit=1000{cursor}")
        ids.update(job["id"] for job in page["jobs"])
        if page["next"] is None:
            return ids
        cursor = f"&cursor={page['next']}"
