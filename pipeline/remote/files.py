"""A remote worker's files: drafts until they are sent, and copies of those that its batches name."""

import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from pipeline.index.contract import DiskFull
from pipeline.remote.protocol.messages import Piece


class RemoteFiles:
    def __init__(self, folder: Path, fetch: Callable[[str], None]) -> None:
        self.arrived: list[str] = []
        """The keys of copies that nobody has yet taken charge of."""
        self._folder = folder
        self._fetch = fetch
        self._spoilt: set[str] = set()

    def create(self, key: str | None = None) -> tuple[str, Path]:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        path = self._place(key := key or os.urandom(12).hex(), "draft")
        path.touch(0o600)
        return key, path

    def require_room(self, size: int, *, for_new_job: bool) -> None:
        if shutil.disk_usage(next(filter(Path.exists, self._folder.parents))).free < size:
            raise DiskFull("the disk of the worker's state folder is full")

    def path(self, key: str) -> Path:
        if (draft := self._place(key, "draft")).exists():
            return draft
        if not (copy := self._place(key, "copy")).exists():
            self._spoilt.discard(key)
            self._fetch(key)
        if key in self._spoilt:
            raise DiskFull("the disk of the worker's state folder is full")
        return copy

    def discard(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._place(key, "draft").unlink(missing_ok=True)

    def scratch(self) -> Path:
        return self._folder / "lent"

    def take(self, piece: Piece) -> None:
        partial = self._place(piece.key, "partial")
        try:
            if piece.key not in self._spoilt:
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
                with partial.open("ab") as stream:
                    stream.write(piece.data)
                if not piece.data:
                    partial.rename(self._place(piece.key, "copy"))
                    self.arrived.append(piece.key)
        except OSError:
            self._spoilt.add(piece.key)
            partial.unlink(missing_ok=True)

    def forget(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._place(key, "copy").unlink(missing_ok=True)

    def forget_all(self) -> None:
        self.arrived, self._spoilt = [], set()
        for path in (*self._folder.glob("*.copy"), *self._folder.glob("*.partial")):
            path.unlink()

    def _place(self, key: str, kind: str) -> Path:
        return self._folder / f"{key}.{kind}"
