"""Packs a record's stage timings: one entry for each stage up to the last that has run it, after any lines of text.

An entry's spare bytes hold the number of the worker that ran it, since rows that grow make SQLite split pages. Where
several are merged, their numbers go into lines. A reader of the index puts lines with versions and workers in their
place. The eighth byte of an entry is 0, so none looks like a line.
"""

import re
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from operator import add
from typing import TypeAlias

from msgspec import Struct

_ENTRY = "<QQIi"  # microseconds waited, microseconds run, batch size, milliseconds of loading or -1
_LENGTH = 24
_TIME, _SIZE = (1 << 48) - 1, (1 << 24) - 1
_SKIPPED = bytes(20) + b"\xff" * 4
_LINES = re.compile(rb"(?:[^\0\n]{8,}\n)*")

Run: TypeAlias = tuple[int, str, str]


class Visit(Struct, frozen=True, gc=False, omit_defaults=True):
    """A job's time at one stage, in seconds. With several inputs, each figure is the largest among them."""

    name: str
    waited: float
    ran: float
    batch_size: int
    cold: bool
    load_seconds: float | None = None
    versions: tuple[str, ...] = ()


def as_word(text: str) -> str:
    """A remote worker names its own version."""
    return re.sub(r"[^!-~]|^$", "?", text[:100])


def extend(
    all_timings: Sequence[bytes], waits: Sequence[float], ran: float, load_seconds: float | None, runner: int
) -> list[bytes]:
    """Adds one batch to the timings of all its records."""
    micros, size = int(ran * 1e6) | (runner >> 8 & 0xFFFF) << 48, len(all_timings) | runner >> 24 << 24
    low, load = (runner & 0xFF) << 48, -1 if load_seconds is None else int(load_seconds * 1e3)
    entries = {waited: struct.pack(_ENTRY, int(waited * 1e6) | low, micros, size, load) for waited in set(waits)}
    return list(map(add, all_timings, map(entries.__getitem__, waits)))


def named(lines_for: Callable[..., bytes], timings: bytes) -> bytes:
    """`lines_for` is `named_lines` with its first argument given."""
    lines, entries = _split(timings)
    return lines_for(lines, *_runner_bytes(entries)) + entries


def named_lines(names_of: Callable[[int], tuple[str, str]], lines: bytes, *runner_bytes: bytes) -> bytes:
    numbered = {tuple(map(int, line.split())) for line in (lines + _numbered_lines(*runner_bytes)).splitlines()}
    return "".join(["{} {} {:6}\n".format(stage, *names_of(runner)) for stage, runner in sorted(numbered)]).encode()


def before(timings: bytes, stage: int) -> bytes:
    lines, entries = _split(timings)
    return _lines_before(lines, stage) + entries[: stage * _LENGTH]


def filled(timings: bytes, stage: int) -> bytes:
    """With an empty entry for each stage before that one which they lack."""
    return timings + _SKIPPED * (stage - len(_split(timings)[1]) // _LENGTH)


@lru_cache(maxsize=64)  # Parts that went through together have the same timings.
def largest_of_two(first: bytes, second: bytes) -> bytes:
    """It has the runs of both."""
    (lines, shorter), (others, longer) = _split(first), _split(second)
    lines = _union(lines, others, *(_numbered_lines(*_runner_bytes(own)) for own in (shorter, longer)))
    if len(shorter) > len(longer):
        shorter, longer = longer, shorter
    if not longer.startswith(shorter):
        places = range(0, len(shorter), _LENGTH)
        both = [_larger_entry(shorter[at : at + _LENGTH], longer[at : at + _LENGTH]) for at in places]
        longer = b"".join([*both, longer[len(shorter) :]])
    return lines + longer


def largest(all_timings: Iterable[bytes]) -> bytes:
    """For those that have been `named`."""
    if len(distinct := set(all_timings)) == 1:
        return distinct.pop()
    pairs = list(map(_split, distinct))
    return _union(*{lines for lines, _ in pairs}) + _largest([entries for _, entries in pairs])


def runs_in(timings: bytes, stages: int) -> Sequence[Run]:
    """The collecting of parts after the last stage has an entry too, but runs no predictor."""
    return [run for run in _runs(_split(timings)[0]) if run[0] < stages]


def version_of(timings: bytes, stages: int) -> str:
    """One text for the versions of all the stages that it has passed."""
    return _version(_split(timings)[0], stages)


def joined_versions(by_stage: Iterable[Iterable[str]]) -> str:
    return "+".join([version for versions in by_stage for version in versions])


def visits(all_timings: Sequence[bytes], names: tuple[str, ...]) -> Sequence[Visit]:
    return _visits(all_timings[0] if len(all_timings) == 1 else largest(all_timings), names)


@lru_cache(maxsize=64)  # Jobs that went through together have the same timings.
def _visits(timings: bytes, names: tuple[str, ...]) -> Sequence[Visit]:
    lines, entries = _split(timings)
    stages = zip(names, struct.iter_unpack(_ENTRY, entries), _versions(lines, len(names)), strict=False)
    return [
        Visit(
            name,
            (waited & _TIME) / 1e6,
            (ran & _TIME) / 1e6,
            size & _SIZE,
            load >= 0,
            load / 1e3 if load >= 0 else None,
            versions,
        )
        for name, (waited, ran, size, load), versions in stages
        if size
    ]


def _split(timings: bytes) -> tuple[bytes, bytes]:
    end = _LINES.match(timings).end()  # type: ignore[union-attr]
    return timings[:end], timings[end:]


def _runner_bytes(entries: bytes) -> tuple[bytes, bytes, bytes, bytes]:
    return entries[6::_LENGTH], entries[14::_LENGTH], entries[15::_LENGTH], entries[19::_LENGTH]


@lru_cache(maxsize=256)
def _numbered_lines(*runner_bytes: bytes) -> bytes:
    runners = [int.from_bytes(own, "little") for own in zip(*runner_bytes, strict=True)]
    return b"".join([b"%d %6d\n" % pair for pair in enumerate(runners) if pair[1]])


@lru_cache(maxsize=256)
def _runs(lines: bytes) -> Sequence[Run]:
    words = [line.split() for line in lines.decode().splitlines()]
    return sorted({(int(own[0]), own[1], own[2]) for own in words if len(own) == 3})


@lru_cache(maxsize=256)
def _versions(lines: bytes, stages: int) -> list[tuple[str, ...]]:
    return [tuple(sorted({version for at, version, _ in _runs(lines) if at == stage})) for stage in range(stages)]


@lru_cache(maxsize=256)
def _version(lines: bytes, stages: int) -> str:
    return joined_versions(_versions(lines, stages))


@lru_cache(maxsize=256)
def _lines_before(lines: bytes, stage: int) -> bytes:
    return b"".join([line for line in lines.splitlines(keepends=True) if int(line.split()[0]) < stage])


@lru_cache(maxsize=256)
def _union(*all_lines: bytes) -> bytes:
    return b"".join(sorted(set(b"".join(all_lines).splitlines(keepends=True)), reverse=True))


def _largest(all_entries: Sequence[bytes]) -> bytes:
    largest = b""
    for start in range(0, max(map(len, all_entries), default=0), _LENGTH):
        entries = [struct.unpack_from(_ENTRY, own, start) for own in all_entries if len(own) > start]
        figures = [(waited & _TIME, ran & _TIME, size & _SIZE, load) for waited, ran, size, load in entries]
        largest += struct.pack(_ENTRY, *map(max, zip(*figures, strict=True)))
    return largest


def _larger_entry(first: bytes, second: bytes) -> bytes:
    return first if second in (first, _SKIPPED) else second if first == _SKIPPED else _largest((first, second))
