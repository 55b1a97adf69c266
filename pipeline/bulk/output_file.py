"""Writes the output file, and the hidden folder beside it that says which run the file belongs to.

The whole lines in the file are the only record of progress, so no kill can leave two records that disagree.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from pipeline.bulk import packing, result_lines
from pipeline.core.errors import PipelineError

_BLOCK = 1 << 20
_OWNER_MARK = ".pipeline-run"
_OTHER_FORMATS = (".csv", ".tsv", ".tab", ".xls", ".xlsx", ".npy", ".gz", ".zip")


class UnusableOutput(PipelineError):
    """The output file cannot be written, or belongs to another run."""

    exit_status = 2


class RunIdentity(Struct, frozen=True):
    rows: str
    """A digest of the rows as they were read."""
    options: str
    limit: int | None = None
    """If the digest is only of so many."""
    results: str = ""
    """A digest of the lines, once the run has ended. With it, `--reuse` knows that they have these `options`."""


class OutputFile:
    def __init__(self, path: Path, *, is_read: bool = False) -> None:
        if not is_read and (path.name in ("", "-") or (path.exists() and not path.is_file())):
            raise UnusableOutput(f"--output must be a file, which a later run can go on with, but {path} is none.")
        self.name = str(path)
        self.target = target = Path(os.path.realpath(path))
        self.packed_as = packing.format_of(path)
        self._run_folder = target.parent / f".{target.name}.run"
        self.path = self._run_folder / "lines.jsonl" if self.packed_as else target
        """Where the lines are."""
        self.files = target.parent / f"{Path(target.name.removesuffix('.gz')).stem}.files"
        self.paths = (target, self.files)
        self.unwritten = self._run_folder / "unwritten"
        """For the jobs whose results have no lines yet."""
        self._owns_files = False
        self._identity = self._run_folder / "about.json"
        self._was_published = self._run_folder / "published"
        self.draft = self._run_folder / "retry.jsonl"
        """Takes the lines' place when a pass over the failed rows has ended."""
        if is_read:
            return
        if _has_content(target) and self.identity() is None:
            raise self.unusable("was not written by `pipeline run`")
        if not self.packed_as and path.suffix.lower() in _OTHER_FORMATS:
            stem = path.with_suffix("")
            raise UnusableOutput(
                f"the output is JSON Lines or Parquet, not {path.suffix}; name it {stem.with_suffix('.jsonl')}. "
                "Its name may also end in .jsonl.gz or .parquet."
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self._run_folder.mkdir(parents=True, exist_ok=True)
        with (self._run_folder / "lock").open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name)):
                    raise BlockingIOError  # Another run has removed this lock file, and a third has made a new one.
            except (BlockingIOError, FileNotFoundError):
                raise PipelineError(f"another `pipeline run` is writing {self.name}; let it end, or stop it.") from None
            if self._was_published.exists() and not self.target.exists():  # It was removed, to start again.
                self.path.unlink(missing_ok=True)
                self._was_published.unlink()
            if not self._has_content():
                self._identity.unlink(missing_ok=True)
                self.draft.unlink(missing_ok=True)
            if is_new := not self.path.exists():
                self.forget_jobs()
            try:
                yield
            except BaseException:
                if not any(self.unwritten.glob("sent-*")):
                    self.forget_jobs()
                if not (self._has_content() or self.unwritten.exists()):
                    self._identity.unlink(missing_ok=True)
                    if is_new:
                        self.path.unlink(missing_ok=True)
                    with contextlib.suppress(OSError):
                        os.unlink(lock.name)
                        self._run_folder.rmdir()
                raise

    def identity(self) -> RunIdentity | None:
        try:
            return msgspec.json.decode(self._identity.read_bytes(), type=RunIdentity)
        except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
            return None

    def write_identity(self, identity: RunIdentity) -> None:
        with (draft := self._identity.with_suffix(".new")).open("wb") as file:
            file.write(msgspec.json.encode(identity))
            sync(file)
        draft.replace(self._identity)

    def lines(self, path: Path | None = None) -> Iterator[bytes]:
        """Yields the whole lines. A last line that was cut short is left out."""
        with contextlib.suppress(FileNotFoundError), (path or self.path).open("rb") as file:
            for number, line in enumerate(iter(partial(file.readline, _BLOCK), b""), 1):
                if not line.endswith(b"\n") and result_lines.starts_right(line, number):
                    if (rest := _rest_of_line(file)) is None:
                        return
                    line += rest
                if result_lines.is_whole(line, number):
                    yield line
                elif path is not None:
                    return
                else:
                    raise self.unusable(f"has been changed: line {number} is not what `pipeline run` wrote there")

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

    def note_end(self) -> None:
        if (identity := self.identity()) is not None and not identity.results:
            with self.path.open("rb") as file:
                self.write_identity(replace(identity, results=hashlib.file_digest(file, "sha256").hexdigest()))

    def publish(self, packed: Path) -> None:
        """The lines go last, so that a kill in between only has the next run pack them again."""
        packed.replace(self.target)
        self._was_published.touch()
        self.path.unlink()

    def forget_jobs(self) -> None:
        shutil.rmtree(self.unwritten, ignore_errors=True)

    def folder_for(self, number: int) -> Path:
        """For the files in one row's output. `a.json` and `a.jsonl` want the same folder, so it names its owner."""
        mark, name = self.files / _OWNER_MARK, os.fsencode(self.target.name)
        if not self._owns_files:
            in_use = UnusableOutput(
                f"the outputs' files belong in {self.files}, which is in use; move it, and run again."
            )
            if self.files.exists() and not (self.files.is_dir() and (mark.exists() or not os.listdir(self.files))):
                raise in_use
            self.files.mkdir(exist_ok=True)
            with mark.open("a+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                file.seek(0)
                if (owner := file.read()) not in (b"", name) and (self.target.parent / os.fsdecode(owner)).exists():
                    raise in_use
                file.truncate(0)
                file.write(name)
            self._owns_files = True
        return self.files / str(number)

    def unusable(self, why: str) -> UnusableOutput:
        it = self._run_folder if self.packed_as and not self.target.exists() else "it"
        return UnusableOutput(
            f"{self.name} {why}. It is left as it is: name another --output, or remove {it} to start again."
        )

    def _has_content(self) -> bool:
        return _has_content(self.path) or _has_content(self.target)


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _rest_of_line(file: IO[bytes]) -> bytes | None:
    """None if it has no end. The end is looked for first, so that a cut line of any length takes no memory."""
    start = file.tell()
    if not any(b"\n" in block for block in iter(partial(file.read, _BLOCK), b"")):
        return None
    file.seek(start)
    return file.readline()


def sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
