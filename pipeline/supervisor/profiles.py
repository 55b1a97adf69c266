"""What each stage has learnt, kept for the same code on the same hardware. It is safe to lose."""

import contextlib
import hashlib
import json
import logging
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from sqlitedict import SqliteDict

from pipeline.core.folder import Folder

_ERRORS = (sqlite3.Error, OSError, RuntimeError, ValueError)


class Profiles:
    """Only the holder of the state folder's lock may save."""

    def __init__(self, state: Path, folder: Folder, hardware: str) -> None:
        self._path = state / "profiles.db"
        self._setting = hashlib.sha256(f"{hardware}{digest_of(Path(folder.code))}".encode()).hexdigest()[:24]
        logging.getLogger("sqlitedict").setLevel(logging.CRITICAL)

    def load(self) -> dict[str, str]:
        """Each stage's profile in JSON."""
        with contextlib.suppress(*_ERRORS), self._open("r") as stored:
            keys = {key.partition(":")[0]: key for key in stored if key.endswith(self._setting)}
            return {stage: json.dumps(stored[key]) for stage, key in keys.items()}
        return {}

    def save(self, stage: str, profile: str) -> None:
        try:
            self._write(stage, profile)
        except _ERRORS:
            with contextlib.suppress(*_ERRORS):
                self._path.unlink(missing_ok=True)
                self._write(stage, profile)

    def _write(self, stage: str, profile: str) -> None:
        with self._open("c") as stored:
            for outdated in [key for key in stored if not key.endswith(self._setting)]:
                del stored[outdated]
            stored[f"{stage}:{self._setting}"] = json.loads(profile)

    def _inspect(self) -> None:
        """sqlitedict hangs if its own thread fails, as it does on a damaged file or row: so read it all first."""
        with contextlib.closing(sqlite3.connect(f"{self._path.as_uri()}?mode=ro", uri=True, timeout=0.2)) as file:
            rows = file.execute("SELECT key, value FROM profiles").fetchall()
            sound = file.execute("PRAGMA quick_check").fetchone() == ("ok",)
        if not sound or not all(isinstance(cell, str) for row in rows for cell in row):
            raise sqlite3.DatabaseError

    @contextlib.contextmanager
    def _open(self, flag: str) -> Iterator[SqliteDict]:
        if flag == "r" or self._path.exists():
            self._inspect()
        else:
            self._path.touch(0o600)  # What keeps it from being made is raised here, and not on sqlitedict's thread.
        # Each statement commits itself, because an explicit commit that fails hangs its caller too.
        stored = SqliteDict(str(self._path), "profiles", flag, autocommit=True, encode=json.dumps, decode=json.loads)
        try:
            yield stored
        finally:
            stored.close(force=True)


def digest_of(code: Path) -> str:
    digest = hashlib.sha256()
    for file in _sources(code):
        with contextlib.suppress(OSError):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:24]


def _sources(code: Path) -> list[Path]:
    """The predictors and what they can import beside them. A folder that is no package may be a whole environment."""
    packages = [marker.parent for marker in code.glob("*/__init__.py")]
    return sorted([*code.glob("*.py"), *(file for package in packages for file in package.rglob("*.py"))])
