"""Receives the jobs' webhooks, and compares them with what their callers read."""

import asyncio
import json
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks.chaos.entries import Entry
from benchmarks.chaos.listener import Listener

_REFUSES_EVERY = 20


class Receiver(Listener):
    """A job's webhook is its `url`, followed by the number of the job's entry."""

    def __init__(self, mixes: Counter[str]) -> None:
        super().__init__(self._take)
        self._mixes = mixes
        self._reports: defaultdict[int, list[dict[str, Any]]] = defaultdict(list)
        self._ids: set[str] = set()

    async def wait_for(self, entries: Sequence[Entry], seconds: float) -> None:
        until = time.monotonic() + seconds
        for entry in entries:
            while entry.endings and self._is_owed(entry) and time.monotonic() < until:
                await asyncio.sleep(0.05)

    def judge(self, entry: Entry) -> Counter[str]:
        endings = entry.endings if entry.has_webhook else []
        wrong = sum(report not in map(_report_of, endings) for report in self._reports.get(entry.number, ()))
        return +Counter({"webhook never came": int(self._is_owed(entry)), "wrong webhook": wrong})

    def _is_owed(self, entry: Entry) -> bool:
        """A retry drops the webhook of the ending before it."""
        return entry.has_webhook and _report_of(entry.endings[-1]) not in self._reports[entry.number]

    def _take(self, path: str, headers: Mapping[str, str], body: bytes) -> str:
        number, id, report = int(path[1:]), headers["webhook-id"], json.loads(body)
        is_new = id not in self._ids
        self._ids.add(id)
        if is_new and len(self._ids) % _REFUSES_EVERY == 1:
            return "500 Try again"
        self._mixes["webhook" if is_new else "webhook sent again"] += 1
        self._reports[number].append(report | {"timestamp": None})
        return "200 OK"


def _report_of(job: dict[str, Any]) -> dict[str, Any]:
    return job | {"type": f"job.{job['status']}", "timestamp": None}
