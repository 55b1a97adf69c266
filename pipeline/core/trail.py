"""A record's trail: one packed entry for each stage that has run it, in order."""

import struct
from collections.abc import Sequence

from msgspec import Struct

_ENTRY = "<qqIi"  # microseconds waited, microseconds run, batch size, milliseconds of loading or -1
_LENGTH = 24


class Visit(Struct, frozen=True, gc=False, omit_defaults=True):
    """A job's time at one stage, in seconds. With several inputs, each figure is the largest among them."""

    name: str
    waited: float
    ran: float
    batch_size: int
    cold: bool
    load_seconds: float | None = None


def extend(trails: Sequence[bytes], waits: Sequence[float], ran: float, load_seconds: float | None) -> list[bytes]:
    """Adds one batch to the trails of all its records."""
    micros, size, load = int(ran * 1e6), len(trails), -1 if load_seconds is None else int(load_seconds * 1e3)
    return [
        trail + struct.pack(_ENTRY, int(waited * 1e6), micros, size, load)
        for trail, waited in zip(trails, waits, strict=True)
    ]


def before(trail: bytes, stage: int) -> bytes:
    return trail[: stage * _LENGTH]


def visits(trails: Sequence[bytes], names: Sequence[str]) -> list[Visit]:
    trail = trails[0] if len(trails) == 1 else _largest(trails, len(names))
    return [
        Visit(name, waited / 1e6, ran / 1e6, size, load >= 0, load / 1e3 if load >= 0 else None)
        for name, (waited, ran, size, load) in zip(names, struct.iter_unpack(_ENTRY, trail), strict=False)
    ]


def _largest(trails: Sequence[bytes], stages: int) -> bytes:
    merged = b""
    for start in range(0, stages * _LENGTH, _LENGTH):
        if entries := [struct.unpack_from(_ENTRY, trail, start) for trail in trails if len(trail) > start]:
            merged += struct.pack(_ENTRY, *map(max, zip(*entries, strict=True)))
    return merged
