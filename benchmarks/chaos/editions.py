"""Changes the graph's code while it serves, and judges which code made each output.

An edition is a name such as `f2_3`. Each stage signs its outputs with the one in its code, which is also the label of
its version. The first half is its family, which changes only with `--together`, so no input may meet two families.
"""

import asyncio
import math
import re
import sys
import time
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.chaos.entries import Entry
from benchmarks.chaos.expecting import Expected
from benchmarks.chaos.judging import text_in
from benchmarks.servers import Command, spawn

_SIGNATURE = re.compile(r"\|(\d)\^(\w+)\^")
_KEPT = 6
"""The code that serves, and the five before it."""


@dataclass
class _Term:
    """From the start of the command that brought an edition in, to the end of the one that replaced it."""

    edition: str
    command: str
    began: float
    ended: float = math.inf


class Editions:
    def __init__(self, home: Path, others: Collection[Path], mixes: Counter[str]) -> None:
        """`home` is the server's folder, and `others` are those of the other machines."""
        self._home, self._others, self._mixes = home, others, mixes
        self._history = ["f0_0"]
        self._terms = [_Term("f0_0", "start", 0)]
        self._versions: dict[tuple[str, str], str] = {}
        """By stage and edition."""
        self._editions: dict[tuple[str, str], str] = {}
        """By stage and the hash in its version."""

    async def reload(self, *, together: bool) -> None:
        number = len(self._terms)
        edition = f"f{number}_{number}" if together else f"{_family(self._history[-1])}_{number}"
        for folder in (self._home, *self._others):
            (folder / "graph/edition.py").write_text(f'EDITION = "{edition}"\n')
            config = folder / "graph/config.yaml"
            config.write_text(re.sub("^version: .*", f"version: {edition}", config.read_text()))
        await self._change("reload", [*self._history, edition][-_KEPT:])

    async def roll_back(self) -> None:
        if len(self._history) == 1:
            await self.reload(together=False)
        await self._change("rollback", self._history[:-1])

    def judge(self, entry: Entry) -> Counter[str]:
        return Counter({wrong for job in entry.endings for wrong in self._judge_ending(entry, job)})

    async def _change(self, verb: str, history: list[str]) -> None:
        together = ["--together"] * (_family(history[-1]) != _family(self._history[-1]))
        self._history = history
        self._terms.append(_Term(history[-1], " ".join([verb, *together]), time.monotonic()))
        if together:  # The other machines serve the old code until the last input that began on it has ended.
            await _command(self._home, verb, *together)
        folders = [*self._others] if together else [*self._others, self._home]
        await asyncio.gather(*(_command(folder, verb) for folder in folders))
        self._terms[-2].ended = time.monotonic()

    def _judge_ending(self, entry: Entry, job: dict[str, Any]) -> Iterator[str]:
        terms = [term for term in self._terms if term.began <= entry.seen_at and entry.sent_at <= term.ended]
        reported = {(stage["name"][-1], own) for stage in job["stages"] for own in stage.get("versions", ())}
        for stage, version in reported:
            edition, _, hash = version.partition("-")
            known = self._versions.setdefault((stage, edition), hash), self._editions.setdefault((stage, hash), edition)
            if known != (hash, edition):
                yield "version does not follow the code"
        signed = set[tuple[str, str]]()
        for index, output in enumerate(job["outputs"]):
            own = set(_SIGNATURE.findall(text_in(entry, output))) if output else set()
            signed |= own
            editions = {edition for _, edition in own}
            if not editions <= {term.edition for term in terms}:
                yield "made by code that was not serving"
            if job is entry.endings[0] and len(set(map(_family, editions))) > 1:
                yield "versions mixed in spite of --together"
            if job.get("versions") and not editions <= {one.split("-")[0] for one in job["versions"][index].split("+")}:
                yield "wrong versions"
            self._mixes["input of two versions"] += len(editions) > 1
        labels = {(stage, version.partition("-")[0]) for stage, version in reported}
        if not signed <= labels or (signed != labels and _has_every_run(entry, job)):
            yield "wrong versions"
        for edition in {edition for _, edition in signed}:
            if len(commands := [term.command for term in terms if term.edition == edition]) == 1:
                self._mixes[f"output after a {commands[0]}"] += 1


def _family(edition: str) -> str:
    return edition.partition("_")[0]


def _has_every_run(entry: Entry, job: dict[str, Any]) -> bool:
    """Whether each run of a stage has left its signature in an output."""
    is_whole = job["status"] == "succeeded" and job is entry.endings[0]
    return is_whole and not (entry.has("done@") and any(Expected(text).outrun for text in entry.inputs))


async def _command(folder: Path, *words: str) -> None:
    log = folder.with_suffix(".reload.log")
    process = spawn(Command([sys.executable, "-m", "pipeline", *words, "--pipeline", "graph"]), folder, log)
    try:
        while process.poll() is None:
            await asyncio.sleep(0.02)
    finally:
        process.kill()
        process.wait()
    if process.returncode:
        raise AssertionError(f"`pipeline {' '.join(words)}` failed in {folder.name}:\n{log.read_text()[-2000:]}")
