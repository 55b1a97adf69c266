"""Starts and stops the process that supervises a `Pipeline`'s stages."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from pipeline.core.child_protocol.specs import Task, encode_spec
from pipeline.core.config import Config
from pipeline.core.errors import PipelineError, SetupError
from pipeline.core.stage_discovery import Folder
from pipeline.processes.local_supervisor import Spec
from pipeline.supervisor.children.process_group import bootstrap_command

_DRAIN = 4.0
"""Nobody will read what is still running, but `finalize` may have work to do."""
_LINES_KEPT = 40


class SupervisorProcess:
    """The state is private, and temporary unless its place is given, so the folder can be served meanwhile."""

    def __init__(
        self,
        folder: Folder,
        served: Config,
        log: Callable[[str], object],
        task: Task = "tune",
        state: Path | None = None,
    ) -> None:
        self.folder = folder
        self.config = replace(
            served,
            state=str(state) if state else tempfile.mkdtemp(prefix="pipeline-"),
            index="sqlite",
            durability="process",
            worker_socket=None,
            drain=_DRAIN,
            log_format="text",
            keep_results=max(served.keep_results, Config().keep_results),
        )
        self._lines: deque[str] = deque(maxlen=_LINES_KEPT)
        self._reason = ""
        self._is_stopping = False
        read_end, write_end = os.pipe()
        self._status_pipe = open(read_end, encoding="utf-8")  # noqa: SIM115 (it outlives this call)
        # In a session of its own, so that interrupting one call, in a terminal or a notebook, stops no model.
        self._process = subprocess.Popen(
            bootstrap_command("local_supervisor"),
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[write_end],
            start_new_session=True,
        )
        os.close(write_end)
        self._log_thread = threading.Thread(target=self._forward_log, args=[log], name="pipeline-log", daemon=True)
        self._log_thread.start()
        self._spec = Spec(self.folder, self.config, served.state, task, os.getpid(), write_end, state is not None)

    def load(self) -> None:
        """Returns when every stage is ready."""
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(encode_spec(self._spec) + b"\n")
        if (line := self._status_pipe.readline()) != "\n":
            raise SetupError(self._exit_reason(line))

    def check(self) -> None:
        if self._process.poll() is not None:
            raise PipelineError(self._exit_reason(""))

    def stop(self) -> None:
        assert self._process.stdin is not None
        self._is_stopping = True
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(3 * _DRAIN)
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()  # Any sooner, and it would count as a second signal.
        if threading.current_thread() is not self._log_thread:  # The collector can call this on any thread.
            self._log_thread.join(_DRAIN)
        self._status_pipe.close()
        if not self._spec.keeps_state:
            shutil.rmtree(self.config.state, ignore_errors=True)

    def _exit_reason(self, start: str) -> str:
        if not self._reason:
            reason = (start + self._status_pipe.read()).strip()
            reason = reason or f"the stages have stopped, with status {self._process.wait()}."
            self._log_thread.join(_DRAIN)
            self._reason = "\n".join([reason, "", "The log ends:", *self._lines])
        return self._reason

    def _forward_log(self, log: Callable[[str], object]) -> None:
        assert self._process.stdout is not None
        with (
            self._process.stdout as pipe,
            open(pipe.fileno(), encoding="utf-8", errors="replace", closefd=False) as lines,
        ):
            for line in lines:
                if self._is_stopping and "| draining" in line:
                    continue  # It speaks of a signal that the user did not send.
                self._lines.append(line := line.removesuffix("\n"))
                with contextlib.suppress(Exception):  # If we stopped reading, the supervisor would stop too.
                    log(line)
