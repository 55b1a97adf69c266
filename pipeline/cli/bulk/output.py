"""The output file, and the hidden folder beside it that says which run it belongs to.

The whole lines in the file are the only record of progress, so no kill can leave two records that disagree.
"""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec
from msgspec import Struct

from pipeline.cli.bulk import lines
from pipeline.core.errors import PipelineError

_OUR_FILES = ".pipeline-run"
_OTHER_FORMATS = (".csv", ".tsv", ".tab", ".xls", ".xlsx", ".parquet", ".npy", ".gz", ".zip")


class NotOurs(PipelineError):
    """The output is not the start of this run's."""

    exit_status = 2


class About(Struct, frozen=True):
    rows: str
    """A digest of them as they were read."""
    options: str


class Output:
    def __init__(self, path: Path) -> None:
        if path.name in ("", "-") or (path.exists() and not path.is_file()):
            raise NotOurs(f"--output must be a file, which a later run can go on with, but {path} is none.")
        self.name = str(path)
        self.path = Path(os.path.realpath(path))
        self.files = self.path.with_name(f"{self.path.stem}.files")
        self.paths = (self.path, self.files)
        self._notes = self.path.with_name(f".{self.path.name}.run")
        self._about = self._notes / "about.json"
        self.draft = self._notes / "retry.jsonl"
        """Takes the output's place when a pass over the failed rows has ended."""
        if self._has_content() and self.about() is None:
            raise self.not_ours("was not written by `pipeline run`")
        if path.suffix.lower() in _OTHER_FORMATS:
            stem = path.with_suffix("")
            raise NotOurs(f"the output is JSON Lines, not {path.suffix}; name it {stem.with_suffix('.jsonl')}.")

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._notes.mkdir(parents=True, exist_ok=True)
        with (self._notes / "lock").open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name)):
                    raise BlockingIOError  # A run that wrote nothing took it away, and a third made another.
            except (BlockingIOError, FileNotFoundError):
                raise PipelineError(f"another `pipeline run` is writing {self.name}; let it end, or stop it.") from None
            if not self._has_content():
                self._about.unlink(missing_ok=True)
                self.draft.unlink(missing_ok=True)
            is_new = not self.path.exists()
            try:
                yield
            except BaseException:
                if not self._has_content():
                    self._about.unlink(missing_ok=True)
                    if is_new:
                        self.path.unlink(missing_ok=True)
                    with contextlib.suppress(OSError):
                        os.unlink(lock.name)
                        self._notes.rmdir()
                raise

    def about(self) -> About | None:
        try:
            return msgspec.json.decode(self._about.read_bytes(), type=About)
        except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
            return None

    def declare(self, about: About) -> None:
        with (draft := self._about.with_suffix(".new")).open("wb") as file:
            file.write(msgspec.json.encode(about))
            sync(file)
        draft.replace(self._about)

    def lines(self, path: Path | None = None) -> Iterator[bytes]:
        """The whole ones."""
        with contextlib.suppress(FileNotFoundError), (path or self.path).open("rb") as file:
            for number, line in enumerate(file, 1):
                if lines.is_whole(line, number):
                    yield line
                elif path is not None or lines.is_torn(line, number):
                    return
                else:
                    raise self.not_ours(f"has been changed: line {number} is not what `pipeline run` wrote there")

    @contextlib.contextmanager
    def appending(self, path: Path, size: int) -> Iterator[IO[bytes]]:
        with path.open("ab") as file:
            if file.tell() > size:
                file.truncate(size)
            yield file
            sync(file)

    def adopt_draft(self) -> None:
        shutil.copymode(self.path, self.draft)
        self.draft.replace(self.path)

    def folder_for(self, number: int) -> Path:
        """For the files in one row's output."""
        if not (mark := self.files / _OUR_FILES).exists():
            if self.files.exists() and not (self.files.is_dir() and not os.listdir(self.files)):
                raise NotOurs(f"the outputs' files belong in {self.files}, which is in use; move it, and run again.")
            self.files.mkdir(exist_ok=True)
            mark.touch()
        return self.files / str(number)

    def not_ours(self, why: str) -> NotOurs:
        return NotOurs(f"{self.name} {why}. It is left as it is: name another --output, or remove it to start again.")

    def _has_content(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0


def sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
