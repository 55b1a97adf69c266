"""Values too large for the index: one file for each batch or group of submissions. Jobs' own files lie here too.

A file is written whole under a draft name, and takes its real name inside the transaction that refers to it. So under
the write lock, a file with a real name that no row refers to is litter.
"""

import contextlib
import mmap
import os
import re
import weakref
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import msgspec

from pipeline.core.values import INLINE, Encoded, Pieces
from pipeline.index.owners import Owner

_INLINE_IN_BULK = 512
_BULK = 1_000_000
_ALIGN = 64
_MAP_FROM = 262_144
_MOST_MAPS = 256  # Each holds a descriptor for as long as a predictor keeps the array.
_PUBLISHED = re.compile(r"[0-9a-f]{24}")
_DRAFT = re.compile(r"[0-9a-f]{24}\.([0-9a-f]+)\.draft")


class Draft(msgspec.Struct, frozen=True, gc=False):
    """Values ready for their rows."""

    sizes: list[int]
    cells: list[bytes]
    """Each value itself, or where in the file it lies."""
    files: list[str | None]
    file: str | None = None


class Spool:
    def __init__(self, folder: Path, *, sync: bool) -> None:
        self._folder = str(folder)
        self.owner = Owner.of(folder.parent / "owners")
        self._sync = sync
        self._maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()

    def draft(self, values: Sequence[Encoded], sizes: list[int]) -> Draft:
        most = INLINE if sum(sizes) < _BULK else _INLINE_IN_BULK
        cells = [value if isinstance(value, bytes) and len(value) <= most else b"" for value in values]
        files: list[str | None] = [None] * len(values)
        if all(cells):
            return Draft(sizes, cells, files)
        large = [position for position, cell in enumerate(cells) if not cell]
        file = os.urandom(12).hex()
        for position, place in zip(large, self._write(file, [values[position] for position in large]), strict=True):
            cells[position], files[position] = place, file
        return Draft(sizes, cells, files, file)

    def _write(self, file: str, values: Sequence[Encoded]) -> list[bytes]:
        places, runs = lay_out(values)
        self.owner.hold()
        descriptor = os.open(self.draft_path(file), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            for offset, rest in runs:
                while rest:
                    written = os.pwrite(descriptor, rest, offset)
                    offset, rest = offset + written, rest[written:]
            if self._sync:
                os.fsync(descriptor)
        except BaseException:
            os.unlink(self.draft_path(file))
            raise
        finally:
            os.close(descriptor)
        return places

    def create(self, file: str | None = None) -> str:
        self.owner.hold()
        file = file or os.urandom(12).hex()
        os.close(os.open(self.draft_path(file), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        return file

    def sync(self, files: Iterable[str]) -> None:
        """For drafts that somebody else has filled."""
        if self._sync:
            for file in files:
                with contextlib.suppress(FileNotFoundError):  # It is published already.
                    sync_path(self.draft_path(file))

    def publish(self, files: Collection[str]) -> None:
        for file in files:
            os.rename(self.draft_path(file), self.path(file))
        if self._sync and files:
            sync_path(self._folder)

    def retract(self, files: Iterable[str]) -> None:
        for file in files:
            with contextlib.suppress(OSError):
                os.rename(self.path(file), self.draft_path(file))

    def discard(self, files: Iterable[str]) -> None:
        """Removes those that were never published."""
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.draft_path(file))

    def path(self, file: str) -> str:
        return f"{self._folder}/{file}"

    def remove(self, files: Iterable[str]) -> None:
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.path(file))

    def published(self) -> list[str]:
        return list(filter(_PUBLISHED.fullmatch, os.listdir(self._folder)))

    def drafts(self) -> dict[str, str]:
        """Each draft's name and its owner's."""
        return {match[0]: match[1] for match in map(_DRAFT.fullmatch, os.listdir(self._folder)) if match}

    def read(self, file: str, place: bytes) -> Pieces:
        spans = msgspec.msgpack.decode(place, type=list[tuple[int, int]])
        start, end = spans[0][0], sum(spans[-1])
        with open(self.path(file), "rb", buffering=0) as stream:
            # Touching a mapping past the end of its file would kill the process.
            if os.fstat(stream.fileno()).st_size < end:
                raise OSError(f"spool file {file} is cut short")
            if end - start >= _MAP_FROM and len(self._maps) < _MOST_MAPS:
                start -= start % mmap.ALLOCATIONGRANULARITY
                mapping = mmap.mmap(stream.fileno(), end - start, access=mmap.ACCESS_COPY, offset=start)
                self._maps.add(mapping)
                whole = memoryview(mapping)
            else:
                rest = whole = memoryview(bytearray(end - start))
                stream.seek(start)
                while rest and (count := stream.readinto(rest)):
                    rest = rest[count:]
        return [whole[offset - start : offset - start + size] for offset, size in spans]

    def draft_path(self, file: str) -> str:
        return f"{self._folder}/{file}.{self.owner.name}.draft"


def lay_out(values: Sequence[Encoded]) -> tuple[list[bytes], list[tuple[int, memoryview]]]:
    """Each value's place in a file, and what to write at which offsets."""
    places, runs, offset = [], [], 0
    for value in values:
        spans = []
        for piece in [value] if isinstance(value, bytes) else value:
            offset += -offset % _ALIGN if len(piece) else 0
            spans.append((offset, len(piece)))
            runs.append((offset, memoryview(piece)))
            offset += len(piece)
        places.append(msgspec.msgpack.encode(spans))
    return places, runs


def sync_path(path: str | Path) -> None:
    """Makes a file, or the names in a folder, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class SpooledValue(msgspec.Struct, frozen=True, gc=False):
    spool: Spool
    file: str
    place: bytes

    def load(self) -> Pieces:
        return self.spool.read(self.file, self.place)
