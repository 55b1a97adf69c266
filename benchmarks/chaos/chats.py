"""Questions to the second pipeline, as jobs or as OpenAI's streams, and the rate at which its first stage ran them."""

import json
from bisect import bisect_left
from collections import Counter
from itertools import accumulate

from benchmarks.chaos.connection import Connection
from benchmarks.chaos.entries import Entry
from benchmarks.chaos.layout import CHAT, ROOT
from benchmarks.chaos.strangers import pry

_RATE, _BATCH = 100, 8
"""As in `stages/chaos/chat/config.yaml`."""


def messages(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


def answer_to(question: str) -> str:
    return f"{question.upper()} "


async def ask_as_a_job(connection: Connection, entry: Entry) -> None:
    """It has the idempotency key of the entry's job in the other pipeline."""
    question = f"{entry.number} from {entry.team}"
    content, key = {"inputs": [messages(question)]}, f"Idempotency-Key: {entry.key}\r\n"
    job = json.loads(await connection.ask(entry.team, "POST", f"{CHAT}/jobs", content, key) or b"")
    entry.chat_id = id = job["id"]
    while job and not job["finished_at"]:
        job = await connection.get(entry.team, f"{CHAT}/jobs/{id}?wait=5")
    entry.wrongs["wrong answer from the second pipeline"] += not job or job["outputs"] != [answer_to(question)]
    entry.wrongs += await pry(connection, entry.team, CHAT, id)
    connection.mixes["key in both pipelines"] += 1


async def ask_as_a_stream(connection: Connection, entry: Entry) -> None:
    """A stream may be cut short by the server's own trouble, and is then asked for again. It may never repeat text."""
    question = f"{entry.number} may {'stumble' if entry.number % 3 == 0 else 'go'} on"
    content = {"model": "chat", "messages": messages(question), "stream": True}
    while True:
        reply = await connection.ask(entry.team, "POST", f"{ROOT}/v1/chat/completions", content) or b""
        *chunks, last = [block.removeprefix(b"data: ") for block in reply.strip().split(b"\n\n")]
        text = "".join(json.loads(chunk)["choices"][0]["delta"].get("content", "") for chunk in chunks)
        if last == b"[DONE]":
            entry.wrongs["wrong streamed chat"] += text != answer_to(question)
            connection.mixes["streamed chat that ran twice" if "stumble" in question else "streamed chat"] += 1
            return
        # An error has a code if the job failed or the stream diverged, and none if the server could not go on.
        if not (last and answer_to(question).startswith(text) and json.loads(last)["error"]["code"] is None):
            entry.wrongs["wrong streamed chat"] += 1
            return


def judge_rate(notes: str, mixes: Counter[str]) -> Counter[str]:
    """The docs allow one batch over the rate. One more may have been paid for, and then held up by a freeze."""
    calls = sorted((float(time), int(size)) for time, size in map(str.split, notes.splitlines()))
    times, totals = [time for time, _ in calls], [0, *accumulate(size for _, size in calls)]
    in_a_second = [totals[at + 1] - totals[bisect_left(times, time - 1)] for at, time in enumerate(times)]
    mixes["calls near the rate_limit"] += sum(count > _RATE / 2 for count in in_a_second)
    return +Counter({"over the rate_limit": sum(count > _RATE + 2 * _BATCH for count in in_a_second)})
