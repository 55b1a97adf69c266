"""What each stage has learnt, kept for the same code on the same hardware. It is safe to lose."""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from sqlitedict import SqliteDict

from pipeline.core.code_versions import Code, digest_of, read_code
from pipeline.core.stage_discovery import Folder

_TRIES = 50
_ERRORS = (sqlite3.Error, OSError, RuntimeError, ValueError)


class Profiles:
    def __init__(self, state: Path, folder: Folder, hardware: str, code: Code | None = None) -> None:
        self._path = state / "profiles.db"
        digest = digest_of((code or read_code(Path(folder.code))).sources)
        self._digest = hashlib.sha256(f"{hardware}{digest}".encode()).hexdigest()[:24]
        logging.getLogger("sqlitedict").setLevel(logging.CRITICAL)

    def load(self) -> dict[str, str]:
        """Each stage's profile in JSON."""
        if not self._path.exists():
            return {}
        with contextlib.suppress(*_ERRORS), self._locked(), self._open() as stored:
            keys = {key.partition(":")[0]: key for key in stored if key.endswith(self._digest)}
            return {stage: json.dumps(stored[key]) for stage, key in keys.items()}
        return {}

    def save(self, stage: str, profile: str) -> None:
        with contextlib.suppress(*_ERRORS), self._locked():
            try:
                self._write(stage, profile)
            except _ERRORS:
                self._path.unlink(missing_ok=True)
                self._write(stage, profile)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Several supervisors may share the folder. One that is frozen with the lock must not stop the others."""
        with open(os.open(self._path.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o600), "rb") as lock:
            for tries_left in reversed(range(_TRIES)):
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if not tries_left:
                        raise
                    time.sleep(0.01)
            yield

    def _write(self, stage: str, profile: str) -> None:
        with self._open() as stored:
            for outdated in [key for key in stored if key.startswith(f"{stage}:") and not key.endswith(self._digest)]:
                del stored[outdated]
            stored[f"{stage}:{self._digest}"] = json.loads(profile)

    def _inspect(self) -> None:
        """sqlitedict hangs if its own thread fails, as it does on a damaged file or row: so read it all first."""
        with contextlib.closing(sqlite3.connect(f"{self._path.as_uri()}?mode=ro", uri=True, timeout=0.2)) as file:
            rows = file.execute("SELECT key, value FROM profiles").fetchall()
            sound = file.execute("PRAGMA quick_check").fetchone() == ("ok",)
        if not sound or not all(isinstance(cell, str) for row in rows for cell in row):
            raise sqlite3.DatabaseError

    @contextlib.contextmanager
    def _open(self) -> Iterator[SqliteDict]:
        """Never read-only: in that mode sqlitedict leaves a connection open."""
        if self._path.exists():
            self._inspect()
        else:
            self._path.touch(0o600)  # What keeps it from being made is raised here, and not on sqlitedict's thread.
        # Each statement commits itself, because an explicit commit that fails hangs its caller too.
        stored = SqliteDict(str(self._path), "profiles", autocommit=True, encode=json.dumps, decode=json.loads)
        try:
            yield stored
        finally:
            stored.close(force=True)
