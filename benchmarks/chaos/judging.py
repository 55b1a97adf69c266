"""What each input must come to, against what its caller saw and what the joins wrote down."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from benchmarks.chaos.entries import Entry
from benchmarks.chaos.expecting import Expected, Place

_CODES = {
    "raise": "predictor_error",
    "gate": "predictor_error",
    "miscount": "bad_output",
    "crash": "worker_crashed",
    "hang": "stage_timeout",
    "invalid": "invalid_input",
    "unfit": "invalid_input",
}
_FATE = re.compile(rf"({'|'.join(_CODES)})@(\d)")
_MARK = re.compile(r"~[0-9a-f]{8}")
_MARK_OR_EDITION = re.compile(rf"{_MARK.pattern}|\^\w+\^")
_CHUNKS = 3
_AFTERMATH = 1.0
"""For this many seconds after a fault, a worker may not yet know that it has lost its claim."""


def judge(entry: Entry) -> Counter[str]:
    """Everything that is wrong with a job that has ended."""
    wrongs: Counter[str] = Counter()
    for is_retry, job in enumerate(entry.endings):
        if len(job["outputs"]) != len(entry.inputs):
            return Counter(["wrong output"])
        wrongs["metadata changed"] += job.get("metadata") != entry.metadata
        for index in range(len(entry.inputs)):
            wrongs.update(_judge_input(entry, index, job, bool(is_retry)))
    first, last = entry.endings[0]["outputs"], entry.endings[-1]["outputs"]
    wrongs["replaced by a retry"] += sum(old not in (None, new) for old, new in zip(first, last, strict=True))
    for index in range(len(entry.inputs)):
        wrongs.update(_judge_chunks(entry, index))
    return +wrongs


def repeated_joins(notes: str, entries: Sequence[Entry], faults: Sequence[tuple[float, float]]) -> list[str]:
    """The joins that made an output twice. `faults` are the times at which each began and ended.

    A fault between the two runs excuses that, and so does the end of the first one's worker, which poison or a timeout
    may have caused. So does a retry, before which the first output may have been dropped.
    """
    runs: defaultdict[str, list[tuple[float, str]]] = defaultdict(list)
    last_seen = {}
    for join, time, worker in map(str.split, notes.splitlines()):
        runs[join].append((float(time), worker))
        last_seen[worker] = float(time)
    repeated = []
    for join, own in runs.items():
        unexcused = sum(
            last_seen[worker] >= second
            and not any(began <= second and first <= ended + _AFTERMATH for began, ended in faults)
            for (first, worker), (second, _) in pairwise(sorted(own))
        )
        if unexcused > max(0, len(entries[int(join.partition(".")[0])].endings) - 1):
            repeated.append(join)
    return repeated


def mixes_in(entry: Entry) -> Iterator[str]:
    """What a job really went through, to show that a run was not idle."""
    for text, output in zip(entry.inputs, entry.endings[-1]["outputs"], strict=False):
        if output is not None:
            yield from _mixes_of_an_input(entry, text)
    for error in entry.endings[0]["errors"]:
        if error["code"] == "invalid_input":
            yield "validate" if "unfit@" in entry.inputs[error["index"]] else "Invalid"
        elif error["code"] != "cancelled" and error["stage"] in ("predictor_3", "predictor_4"):
            yield "failure in a branch or join"
    yield from ("reset" for event in entry.events if event.kind == "reset")
    if entry.endings[0].get("metadata"):
        yield "metadata"
    if entry.endings[0]["status"] == "cancelled":
        yield "cancel"
    if len(entry.endings) > 1:
        yield f"retry {entry.retries}"


def files_in(job: dict[str, Any]) -> list[str]:
    return [output["value"]["url"] for output in job["outputs"] if output and isinstance(output["value"], dict)]


def text_in(entry: Entry, output: dict[str, Any]) -> str:
    value = output["value"]
    return (entry.files[value["url"]] or "") if isinstance(value, dict) else str(value)


def _mixes_of_an_input(entry: Entry, text: str) -> Iterator[str]:
    expected = Expected(text)
    stages = {stage for stage, _ in expected.runs.keys() - expected.outrun}

    def did(order: str, *among: int) -> bool:
        return any(f"{order}@{stage}" in text for stage in stages.intersection(among or stages))

    found = {
        "parts": did("split"),
        "nested parts": did("split", 1) and did("split", 2, 3) and 5 in stages,
        "stream": did("stream"),
        "stream in a part": did("split", 1) and did("stream", 2),
        "file in": entry.uploads,
        "file out": did("file", expected.last),
        "large value": "xxx" in text,
        "Retry for an input": did("later"),
        "Retry for a batch": did("pause"),
    }
    if 4 in stages:
        found |= {
            "join of each part": did("split", 1),
            "parts in a branch": did("split", 2, 3),
            "stream in a branch": did("stream", 2, 3),
            "file in a branch": did("file", 2, 3),
            "Retry in a branch": did("later", 2, 3),
            "To": did("left") or did("right"),
            "Done for a part": bool(expected.outrun),
        }
    found["Done in a branch"] = expected.last == 2
    yield from (name for name in found if found[name])


def _judge_input(entry: Entry, index: int, job: dict[str, Any], is_retry: bool) -> Iterator[str]:
    text, output = entry.inputs[index], job["outputs"][index]
    expected, fate = Expected(text), None if is_retry else _FATE.search(text)
    poisoned = {place for place in expected.runs if fate and place[0] == int(fate[2])}
    error = next((error for error in job["errors"] if error["index"] == index), None)
    if error is None:
        if poisoned - expected.outrun or output is None or not _is_own(entry, text, expected, output):
            yield "wrong output"
    elif error["code"] == "cancelled" and entry.cancels_after is not None and not is_retry:
        return
    elif not (fate and poisoned):
        yield "good input failed"
    elif (error["code"], error["stage"]) != (_CODES[fate[1]], f"predictor_{fate[2]}"):
        yield "wrong reason"


def _is_own(entry: Entry, text: str, expected: Expected, output: Any) -> bool:
    has_its_form = isinstance(output["value"], dict) == (f"file@{expected.last}" in text)
    return has_its_form and _MARK_OR_EDITION.sub("", text_in(entry, output)) == expected.output


def _judge_chunks(entry: Entry, index: int) -> Iterator[str]:
    """After its last reset, a stream is the chunks of the one call that made the output. A failure may cut it short."""
    seen: defaultdict[Place, list[Any]] = defaultdict(list)
    for _, kind, data in entry.events:
        if data["index"] == index:
            place = int(data["stage"].removeprefix("predictor_")), tuple(data["part"])
            seen[place] = [*seen[place], data["data"]] if kind == "chunk" else []
    output, expected = entry.endings[-1]["outputs"][index], Expected(entry.inputs[index])
    streams = {place: text for place, text in expected.runs.items() if f"stream@{place[0]}" in text}
    for place in seen.keys() | streams.keys():
        own = [(streams[place], number) for number in range(_CHUNKS)] if place in streams else []
        chunks = [(_MARK_OR_EDITION.sub("", text), number) for text, number, _ in seen[place]]
        marks, is_whole = {mark for _, _, mark in seen[place]}, output and place not in expected.outrun
        if chunks != (own if is_whole else own[: len(chunks)]) or len(marks) > 1:
            yield "wrong chunks"
        elif is_whole and not marks <= set(_MARK.findall(text_in(entry, output))):
            yield "chunks of another call"
