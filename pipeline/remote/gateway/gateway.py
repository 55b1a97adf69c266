"""Accepts workers, and gives each a thread and a handle on the index."""

import contextlib
import re
import select
import socket
import sys
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from pipeline.core.child_protocol.specs import GatewaySpec, ServedPipeline
from pipeline.core.code_versions import read_code
from pipeline.core.config import Config, StageConfig
from pipeline.core.graph import Graph
from pipeline.core.records import Worker
from pipeline.index.contract import DirectQueue, Unavailable
from pipeline.remote.gateway.remote_batcher import RemoteBatcher
from pipeline.remote.gateway.session import WorkerSession
from pipeline.remote.gateway.websocket import WebSocket
from pipeline.remote.gateway.worker_handler import WorkerHandler
from pipeline.remote.protocol import handshake
from pipeline.remote.protocol import messages as wire
from pipeline.remote.protocol.frames import ProtocolError, frames_of, read_frame

_LONGEST_HEAD = 2**17
_NEEDED_REVISION = {"concurrency": 1, "rate_limit": 1, "validate": 1}
_SHARED = (*_NEEDED_REVISION, "batch_size", "max_batch_size", "max_wait", "timeout", "attempts", "gather", "batch_by")
"""The server decides these settings of a stage. The worker decides the others, which say where it runs."""


def shared_settings(stage: StageConfig) -> dict[str, object]:
    return {name: getattr(stage, name) for name in _SHARED}


def welcome_to(stage: str, config: Config) -> wire.Welcome:
    shared = StageConfig(**shared_settings(config.stages[stage]))  # type: ignore[arg-type]
    after = {name: own.after for name, own in config.stages.items() if own.after}
    return wire.Welcome(tuple(config.stages), shared, config.limits.parts, after)


class Gateway:
    def __init__(
        self,
        spec: GatewaySpec,
        open_queue: Callable[[Config], DirectQueue],
        notice: Callable[[str, str, str], None],
        make_batcher: Callable[[StageConfig, int, str | None], RemoteBatcher] = RemoteBatcher,
    ) -> None:
        """`notice` is given the names of a pipeline and of its stage, and a text."""
        self._spec = spec
        self._open_queue = open_queue
        self._notice = notice
        self._make_batcher = make_batcher
        self._sessions: dict[tuple[str, str], tuple[WorkerSession, WebSocket]] = {}
        """By the run of their pipeline, and their worker's name."""
        self._session_ended = threading.Condition()
        self._is_stopping = False

    def accept(self, listener: socket.socket, seconds: float) -> None:
        if select.select([listener], [], [], seconds)[0]:
            with contextlib.suppress(OSError):
                threading.Thread(target=self._handle, args=(listener.accept()[0],), name="gateway", daemon=True).start()

    def stop(self, seconds: float) -> bool:
        """Lets each worker go when it has finished what it holds. Returns whether all have."""
        with self._session_ended:
            self._is_stopping = True
            for session, _ in self._sessions.values():
                session.handler.is_stopping = True
            return self._session_ended.wait_for(lambda: not self._sessions, seconds)

    def update(self, spec: GatewaySpec) -> None:
        """The workers of a pipeline that is stopping are let go, and those of one that is closed are cut off."""
        with self._session_ended:
            self._spec = spec
            states = {served.run: served.state for served in spec.pipelines.values()}
            for (run, _), (session, websocket) in self._sessions.items():
                if run not in states:
                    websocket.disconnect()
                elif states[run] == "stopping":
                    session.handler.is_stopping = True

    def has_workers(self, served: ServedPipeline) -> bool:
        with self._session_ended:
            return any(run == served.run for run, _ in self._sessions)

    def _handle(self, local: socket.socket) -> None:
        try:
            peer, head = _receive_socket(local)
            with peer, contextlib.closing(WebSocket(peer)) as websocket:
                if first := websocket.open(head, self._spec.config.worker_keys):
                    self._greet(websocket, read_frame(first), self._pipeline_in(websocket.path))
        except ProtocolError as error:
            _log(f"closed a worker's connection: {error}")
        except (OSError, Unavailable):
            pass  # It will try again.

    def _pipeline_in(self, path: str) -> str:
        """Any prefix will do, since only some proxies strip it."""
        named = re.search(f"/pipelines/([^/]+){handshake.PATH}$", path.partition("?")[0])
        return named[1] if named and "" not in self._spec.pipelines else ""

    def _greet(self, websocket: WebSocket, hello: wire.Message, pipeline: str) -> None:
        if not isinstance(hello, wire.Hello):
            raise ProtocolError("its first message was no Hello")
        if (served := self._spec.pipelines.get(pipeline)) is None:
            names = ", ".join(self._spec.pipelines)
            advice = "end the address with /pipelines/NAME, or give --pipeline"
            websocket.send(frames_of(wire.Refusal(f"its pipelines are {names}; {advice}")))
            return
        if not served.run:
            return  # It will try again.
        config = served.config
        if reason := _refusal(hello, config.stages):
            websocket.send(frames_of(wire.Refusal(reason)))
            return
        settings, stage = config.stages[hello.stage], list(config.stages).index(hello.stage)
        welcome = welcome_to(hello.stage, config)
        if not hello.sources:  # It only asks for the settings.
            websocket.send(frames_of(welcome))
            return
        name = f"{self._spec.name}.{hello.name}".lstrip(".")
        worker = Worker(name, stage, 0, "", hello.hardware, supervisor=served.supervisor)
        with contextlib.closing(self._open_queue(config)) as queue:
            notice, make_batcher = (
                partial(self._notice, pipeline, hello.stage),
                partial(self._make_batcher, settings, stage),
            )
            handler = WorkerHandler(queue, worker, hello.ahead, make_batcher, websocket.send, notice)
            session = WorkerSession(websocket, handler, queue.wakeup(stage), notice)
            if self._admit((served.run, hello.name), session, websocket):
                websocket.send(frames_of(welcome))
                self._serve(served, hello, name, session, websocket)

    def _admit(self, key: tuple[str, str], session: WorkerSession, websocket: WebSocket) -> bool:
        """A worker may be back before its last connection is known to be dead."""
        with self._session_ended:
            while before := self._sessions.get(key):
                before[1].disconnect()
                self._session_ended.wait()
            runs = [served.run for served in self._spec.pipelines.values() if served.state != "stopping"]
            if is_admitted := key[0] in runs and not self._is_stopping:
                self._sessions[key] = session, websocket
            return is_admitted

    def _serve(
        self, served: ServedPipeline, hello: wire.Hello, id: str, session: WorkerSession, websocket: WebSocket
    ) -> None:
        pipeline = served.config.listed_as
        stage = f"{pipeline}/{hello.stage}".lstrip("/")
        try:
            _log(f"worker {id} has joined {stage}")
            own = read_code(Path(served.code)).sources
            if other := sorted(name for name, digest in hello.sources.items() if own.get(name, digest) != digest):
                text = f"worker {id} has other code than the server in {', '.join(other[:5])}"
                self._notice(pipeline, hello.stage, text)
            _log(f"worker {id} has left {stage}: {session.run(websocket.close)}")
        finally:
            with self._session_ended:
                del self._sessions[served.run, hello.name]
                self._session_ended.notify_all()


def _refusal(hello: wire.Hello, stages: Mapping[str, StageConfig]) -> str | None:
    if (stage := stages.get(hello.stage)) is None:
        return f"it has no stage {hello.stage[:60]!r}; its stages are {', '.join(stages)}"
    if not hello.revision and not Graph(stages).is_chain:
        return "its stages set after, which this worker would ignore; upgrade predictor-pipeline on the worker"
    for key, revision in _NEEDED_REVISION.items():
        if hello.revision < revision and getattr(stage, key) != getattr(StageConfig(), key):
            return f"{hello.stage} sets {key}, which this worker would ignore; upgrade predictor-pipeline on the worker"
    return None


def _receive_socket(local: socket.socket) -> tuple[socket.socket, bytes]:
    """The HTTP process passes on a worker's socket, with the request that it has read from it."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(local).settimeout(handshake.SILENT_SECONDS)
        head, descriptors, _, _ = socket.recv_fds(local, _LONGEST_HEAD, 1)
        if not descriptors:
            stack.pop_all()
            return local, head
        peer = socket.socket(fileno=descriptors[0])
        while more := local.recv(_LONGEST_HEAD):
            head += more
        return peer, head


def _log(text: str) -> None:
    sys.stderr.write(f"{text}\n")  # `print` writes the newline apart, and another thread's line can come before it.
