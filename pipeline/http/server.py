"""Runs uvicorn, reports to the supervisor, and drains or stops when the supervisor says so."""

import contextlib
import gc
import socket
import sys
import time
from collections.abc import Iterator
from functools import partial

import uvicorn

from pipeline.core.child_protocol.events import Ready
from pipeline.core.child_protocol.link import Link
from pipeline.core.child_protocol.shared_status import Order
from pipeline.core.child_protocol.specs import HttpSpec
from pipeline.http.app import build_app
from pipeline.http.pipelines import Pipelines
from pipeline.http.route_table import routes_of
from pipeline.http.service import OpenIndex
from pipeline.http.transport.connection import KEEP_ALIVE, close_stalled
from pipeline.http.transport.fast_path import FastPath
from pipeline.http.transport.fast_path_connection import FastPathConnection


async def serve(spec: HttpSpec, link: Link, open_index: OpenIndex) -> None:
    pipelines = Pipelines(spec, link, open_index, routes_of)
    config = uvicorn.Config(
        build_app(pipelines),
        interface="asgi3",
        http=partial(FastPathConnection, FastPath(pipelines), spec.gateway),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        access_log=False,
        log_level="error",
        proxy_headers=False,
        server_header=False,
        backlog=4096,
        timeout_keep_alive=KEEP_ALIVE,
        timeout_graceful_shutdown=2,
    )
    # A request leaves few cycles, and at the usual threshold the collector would look at every waiting caller often.
    gc.freeze()
    gc.set_threshold(20_000)
    # A thread that writes to the index waits this long after each statement, with the index locked.
    sys.setswitchinterval(0.0003)
    await _Server(config, pipelines, link).serve(
        [socket.socket(fileno=spec.listener), socket.socket(fileno=spec.owner_listener)]
    )
    pipelines.flush_spans()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, pipelines: Pipelines, link: Link) -> None:
        super().__init__(config)
        self._pipelines = pipelines
        self._link = link
        self._is_ready = False

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The link to the supervisor handles the signals.

    async def on_tick(self, counter: int) -> bool:
        """uvicorn calls it ten times a second, and stops when it returns True."""
        shared_status = self._link.shared_status
        shared_status.beat()
        self._pipelines.tick()
        if not self._is_ready:
            self._is_ready = True
            self._link.send(Ready())
        if counter % 10 == 0:
            close_stalled(self.server_state.connections, time.monotonic())
        if shared_status.order == Order.STOP:
            for pipeline in self._pipelines.open.values():
                pipeline.service.watcher.close()
            return True
        return await super().on_tick(counter)
