"""The jobs that a run has sent. A resumed run takes their results, and so repeats no stage that had finished."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from pipeline.client.map_rows import Outcome, successes_of
from pipeline.client.synchronous import BaseClient


class SentJobs:
    def __init__(self, path: Path) -> None:
        self._path = path

    def note(self, id: str, rows: Sequence[int]) -> None:
        """Its line begins with a break, since the last may have been cut short. Without it, the job only runs again."""
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                file.write(b"\n" + msgspec.json.encode([id, rows]))

    def collect(self, client: BaseClient, done: int, is_current: Callable[[str], bool]) -> dict[int, Outcome]:
        """By the row's number, for those after `done`. One that failed runs again, as its cause may be mended."""
        outcomes: dict[int, Outcome] = {}
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in file:
                try:
                    id, rows = msgspec.json.decode(line, type=tuple[str, list[int]])
                except msgspec.DecodeError:
                    continue
                successes = successes_of(client, id) if rows[-1] > done else {}
                for index, (output, version) in successes.items():
                    if rows[index] > done and is_current(version):
                        outcomes[rows[index]] = output, version
        return outcomes
