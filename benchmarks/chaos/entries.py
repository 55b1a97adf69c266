"""The jobs that callers mean to send, and what they saw of each. `stages/chaos/graph` obeys the inputs."""

import random
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from benchmarks.chaos.layout import BLUE, LAST, RED, STAGES

SPOOLED = 20_000
MIXED = 0.06
_NEIGHBOURS = 40
"""Jobs that can enter each other's batches come this many in a row."""


class Event(NamedTuple):
    id: int
    kind: str
    data: dict[str, Any]


@dataclass
class Entry:
    """One job, as its caller knows it."""

    number: int
    inputs: list[str]
    team: str = RED
    key: int = 0
    """Its idempotency key. Each team counts its own from 1, so the same keys are in use in both."""
    uploads: bool = False
    admits: bool = False
    """Its first stage is a generator that takes in newcomers."""
    cancels_after: float | None = None
    retries: Literal["at once", "after a restart"] | None = None
    metadata: dict[str, Any] | None = None
    has_webhook: bool = False
    is_pried_into: bool = False
    is_traced: bool = False
    chats: Literal["as a job", "as a stream"] | None = None
    """Its caller then puts a question to the second pipeline."""
    id: str | None = None
    chat_id: str | None = None
    sent_at: float = 0
    seen_at: float = 0
    """When its caller saw the last ending."""
    endings: list[dict[str, Any]] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    files: dict[str, str | None] = field(default_factory=dict)
    """The content of each file in the outputs, by URL."""
    wrongs: Counter[str] = field(default_factory=Counter)
    """What its caller could already tell was wrong."""

    def has(self, order: str) -> bool:
        return any(order in text for text in self.inputs)


def plan(jobs: int, deadly: int, chance: random.Random, mixed: float = MIXED) -> list[Entry]:
    """`deadly` inputs crash a worker, and half as many hang one. Every other one of them is in a mixed job.

    The share of jobs that can enter a running batch is four times `mixed`.
    """
    fates = ["crash"] * deadly + ["hang"] * (deadly // 2)
    doomed = dict(zip(chance.sample(range(jobs), len(fates)), enumerate(fates), strict=True))
    entries, keys = [], Counter[str]()
    for number in range(jobs):
        entry = Entry(number, [f"{number}.{position}" for position in range(chance.choice([1, 1, 1, 1, 2, 5]))])
        rank, fate = doomed.get(number, (0, None))
        is_mixed = rank % 2 == 1 or chance.random() < mixed
        if is_mixed:
            _mix(entry, chance)
        _address(entry, chance, keys, 0.3 if is_mixed else mixed / 3)
        entry.is_traced = number % (2 if is_mixed else 50) == 0
        entry.admits = number // _NEIGHBOURS * 4 * mixed % 1 < 4 * mixed
        if fate:
            entry.inputs[-1] += f" {fate}@{chance.choice(STAGES)}"
        else:
            _trouble(entry, chance, 0.12 if is_mixed else 0.008)
        if chance.random() < (0.15 if is_mixed else 0.01):
            entry.inputs[-1] += " " + "x" * SPOOLED * chance.choice([1, 1, 1, 10])
        entries.append(entry)
    # Neighbours share batches, so these are cancelled while the poison among them is being isolated.
    for entry, before in zip(entries[1:], entries, strict=False):
        is_near_death = any(entry.number - back in doomed for back in (1, 2, 3))
        if entry.number not in doomed and (is_near_death or before.has("raise@")):
            entry.cancels_after = chance.uniform(0, 1 if is_near_death else 0.1)
    return entries


def _address(entry: Entry, chance: random.Random, keys: Counter[str], odds: float) -> None:
    """Says whose job it is, and what its caller does besides waiting for it."""
    entry.team = BLUE if chance.random() < 0.25 else RED
    keys[entry.team] += 1
    entry.key = keys[entry.team]
    entry.has_webhook, entry.is_pried_into = chance.random() < odds, chance.random() < odds
    if chance.random() < 3 * odds:
        entry.metadata = {"number": entry.number, 'é "\n': [None, True, chance.random(), {"team": entry.team}]}
    if chance.random() < odds:
        entry.chats = "as a job" if chance.random() < 0.3 else "as a stream"


def _mix(entry: Entry, chance: random.Random) -> None:
    odds = {"split@1": 0.4, "split@2": 0.3, "stream@1": 0.15, "stream@2": 0.4, f"stream@{LAST}": 0.15}
    odds |= {"file@1": 0.15, "file@2": 0.15, f"file@{LAST}": 0.2}
    odds |= {f"{retry}@{stage}": 0.07 for retry in ("later", "pause") for stage in STAGES}
    odds |= {"split@3": 0.25, "stream@3": 0.25, "stream@4": 0.1, "file@3": 0.15, "file@4": 0.1}
    odds |= {"left@1": 0.1, "right@1": 0.2, "done@1": 0.03, "done@2": 0.2}
    entry.uploads = chance.random() < 0.2
    entry.inputs = [
        " ".join([text, *(order for order in odds if chance.random() < odds[order])]) for text in entry.inputs
    ]


def _trouble(entry: Entry, chance: random.Random, odds: float) -> None:
    """A job with lasting poison is never retried: a retry whose reply was lost could end it once more, or not."""
    if chance.random() < 2 * odds:
        entry.cancels_after = chance.choice([0, chance.uniform(0, 0.2)])
    if chance.random() < odds:
        entry.inputs[0] += f" {chance.choice(['raise', 'miscount', 'invalid'])}@{chance.choice(STAGES)}"
        return
    if chance.random() < odds / 4 and not entry.uploads:
        entry.inputs[0] += " unfit@1"  # Its caller sends it inside a list, which `validate` must refuse.
        return
    if chance.random() < odds:
        entry.inputs[0] += f" gate@{chance.choice(STAGES)}"
    if entry.has("gate@") or (entry.cancels_after is not None and chance.random() < 0.5):
        entry.retries = "at once" if chance.random() < 0.5 else "after a restart"
