"""The part of the index's contract that is for files of requests, and their runs."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from pipeline.core.request_files import FileRun, LineJob, LineResult, OpenLine, StoredFile

_Kept = TypeVar("_Kept", StoredFile, FileRun)


class FileRuns(Protocol):
    def add_file(self, file: StoredFile) -> None:
        """Its `key` is that of a draft."""

    def expire_file(self, id: str) -> None:
        """Nothing finds it from now on. A run that is reading it goes on."""

    def add_run(self, run: FileRun) -> bool:
        """False if its file has gone."""

    def kept(
        self, kind: type[_Kept], team: int | None, between: tuple[str, str], most: int, *, rising: bool
    ) -> list[_Kept]:
        """Files or runs whose ids lie strictly between those two, in the order of their ids."""

    def open_runs(self) -> list[FileRun]: ...

    def change_run(self, id: str, change: Callable[[FileRun], FileRun]) -> FileRun:
        """One that has ended stays as it is. One that ends now gets its files of results."""

    def feed(self, id: str, lines: Sequence[LineJob | LineResult]) -> FileRun:
        """Takes as many of the lines as there is room for, if the first is the next. `fed` says how far it has come."""

    def open_lines(self, id: str, most: int, *, only_ended: bool) -> list[OpenLine]:
        """The first of those that have a job and no result. A job that was deleted counts as ended."""

    def settle_lines(self, id: str, results: Sequence[LineResult]) -> FileRun:
        """Stores the results of lines that have none yet, and lets their jobs be forgotten."""

    def result_lines(self, file: StoredFile, start: int, most: int) -> list[LineResult]: ...

    def sweep_files(self) -> bool:
        """Deletes some of what has expired. Returns whether more may be left."""
