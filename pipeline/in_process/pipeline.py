"""Defines `pipeline.Pipeline`."""

import contextlib
import fcntl
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path

from pipeline.client.synchronous import BaseClient
from pipeline.core.stage_discovery import LOCK_FILE
from pipeline.in_process.backend import LocalBackend
from pipeline.in_process.supervisor_process import SupervisorProcess
from pipeline.processes.supervisor_setup import read_folder, with_workers
from pipeline.supervisor.supervisor_lock import network_file_system


def _to_stderr(line: str) -> None:
    sys.stderr.write(f"{line}\n")
    sys.stderr.flush()


class Pipeline(BaseClient):
    """Loads the stages in `folder`, each in its own process, and takes the calls of a `Client`.

    `log` gets each line of the log, on another thread. The stages stop at `close`, or when this process ends.
    """

    _state: Path | None = None

    def __init__(
        self, folder: str | os.PathLike[str] = ".", *, log: Callable[[str], object] | None = _to_stderr
    ) -> None:
        with contextlib.ExitStack() as undo:
            found, config = read_folder(Path(folder).expanduser())
            config = with_workers(config, lambda _, workers: workers or 1)
            supervisor = SupervisorProcess(found, config, log or (lambda line: None), state=self._state)
            undo.callback(supervisor.stop)
            supervisor.load()
            backend = LocalBackend(supervisor)
            undo.callback(backend.close)
            self._stop = weakref.finalize(self, _stop, undo.pop_all(), os.getpid())
        self.folder = Path(supervisor.folder.root)
        super().__init__(backend, None)

    def close(self) -> None:
        """Stops the stages, and forgets every job with its files."""
        self._stop()

    def __repr__(self) -> str:
        return f"Pipeline({str(self.folder)!r})"


class LastingPipeline(Pipeline):
    """Its jobs stay in `state` when it is closed or killed, and the next one goes on with them."""

    def __init__(self, folder: Path, state: Path, log: Callable[[str], object] | None) -> None:
        if not network_file_system(state):
            self._state = state
            # The stages of a run that was killed may still be stopping.
            with contextlib.suppress(FileNotFoundError), (state / LOCK_FILE).open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
        super().__init__(folder, log=log)


def _stop(undo: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # The exit of a fork must leave the stages alone.
        undo.close()
