"""A real worker that has no process of its own. It loads and calls its predictor on the thread that gives it a turn."""

import contextlib
import socket
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from pipeline.core.child_protocol.events import Event, Notice
from pipeline.core.child_protocol.link import Link
from pipeline.core.child_protocol.shared_status import Order, SharedStatus
from pipeline.core.child_protocol.specs import WorkerSpec
from pipeline.core.errors import Interrupted, PipelineError
from pipeline.core.states import Loss
from pipeline.debug.stage_context import StageContext
from pipeline.processes.open_index import open_index
from pipeline.remote.companion_queue import CompanionQueue
from pipeline.remote.gateway.companion import WorkerSocket, serve
from pipeline.stage.breakpoints import is_pdb_quitting
from pipeline.stage.worker import WorkerLoop


class _TerminalLink(Link):
    """Nobody watches this worker, so no call is ever too long. Its signals are the command's."""

    def __init__(self, stage: str) -> None:
        self.shared_status = SharedStatus()
        self._stage = stage

    @property
    def was_signalled(self) -> bool:
        return False

    def send(self, event: Event) -> None:
        if isinstance(event, Notice):
            print(f"{self._stage}: notice: {event.text}", flush=True)

    def quit_if_orphaned(self) -> None:
        pass

    def quit(self, reason: str, status: int = 1, *, error: str = "") -> NoReturn:
        raise PipelineError(error or f"{self._stage} {reason}")


class InlineWorker:
    """Making it loads the predictor. What it opens is closed by `cleanup`."""

    def __init__(self, spec: WorkerSpec, environment: Mapping[str, str], cleanup: contextlib.ExitStack) -> None:
        self._spec = spec
        self._cleanup = cleanup
        self._link = _TerminalLink(spec.stage_name)
        self._context = StageContext(Path(spec.code), environment)
        index = cleanup.enter_context(contextlib.closing(open_index(spec.config)))
        with self._as_its_stage():
            self._loop = WorkerLoop(spec, index, self._start_companion, self._link)

    def take_turn(self) -> None:
        with self._as_its_stage():
            if isinstance(loss := self._loop.run_waiting(), Loss):
                self._link.quit(loss.detail)

    @contextlib.contextmanager
    def _as_its_stage(self) -> Iterator[None]:
        try:
            with self._context.entered():
                yield
        except SystemExit as request:
            if isinstance(request, Interrupted) or is_pdb_quitting(request):
                raise Interrupted from None
            self._link.quit(f"ended its worker with sys.exit({request.code!r}).")

    def _start_companion(self) -> CompanionQueue:
        """A thread will do here, since no other stage of this process could use the index meanwhile."""
        workers_end, companions_end = socket.socketpair()
        status = SharedStatus()

        def commit_and_claim() -> None:
            with companions_end, contextlib.closing(open_index(self._spec.config)) as index:
                serve(
                    self._spec, index, WorkerSocket(companions_end, status), lambda text: self._link.send(Notice(text))
                )

        def stop() -> None:
            status.order = Order.STOP
            thread.join()

        thread = threading.Thread(target=commit_and_claim, name="companion", daemon=True)
        thread.start()
        self._cleanup.callback(stop)
        return CompanionQueue(replace(self._spec, companion=workers_end.detach()), self._link)
