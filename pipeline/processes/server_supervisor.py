"""Supervises a whole server, for `pipeline serve`: the HTTP process, the gateway and the stages."""

import contextlib
import os
import shlex
import socket
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from pipeline.core.child_protocol.events import Ready
from pipeline.core.config import Config
from pipeline.core.graph import Graph
from pipeline.core.settings.secrets import Secrets
from pipeline.core.sockets import OWNER_SOCKET, SERVER_FOLDER, WORKER_SOCKET
from pipeline.core.stage_discovery import LINK_FILE, Folder
from pipeline.processes.server_settings import ServerSettings
from pipeline.processes.supervisor_setup import log_of, start_index
from pipeline.supervisor import listeners, supervisor_lock
from pipeline.supervisor.children.process_pool import ProcessPool
from pipeline.supervisor.listeners import Listeners
from pipeline.supervisor.plan import Plan
from pipeline.supervisor.reporting.log import OWN, Log
from pipeline.supervisor.server.pipeline_run import Opened, PipelineRun
from pipeline.supervisor.server.server import Server, ServerPlan
from pipeline.supervisor.supervisor import Supervisor


def run_server(
    top: Folder, flags: Mapping[str, object], *, cancel_unfinished: bool, no_workers: bool, watch: bool
) -> None:
    reader = ServerSettings(top, flags, no_workers=no_workers)
    settings = reader.read()
    config, state = settings.config, Path(settings.config.state, "" if top.stages else SERVER_FOLDER)
    worker_socket = config.worker_socket or str(state / WORKER_SOCKET)
    log = log_of([own for _, own in settings.pipelines.values()], config.log_format)
    to_cancel = set(settings.pipelines if cancel_unfinished else ())

    def open_pool(pool: ProcessPool, held: contextlib.ExitStack) -> Opened:
        name, own = pool.plan.folder.name, pool.plan.config
        if own.index == "sqlite" and (kind := supervisor_lock.network_file_system(Path(own.state))):
            warning = f"{own.state} is on {kind}, where SQLite's WAL can lose jobs; set `state` to a local disk"
            log.of_pipeline(name).write(OWN, warning, is_notice=True)
        index, tasks = start_index(pool.plan, log.of_pipeline(name), cancel_unfinished=name in to_cancel)
        to_cancel.discard(name)  # Jobs that are accepted from now on must outlast a second opening.
        held.callback(index.close)
        return Opened(pool, tasks, held.pop_all())

    def open_listed(folder: Folder, own: Config) -> Opened:
        with contextlib.ExitStack() as held:
            lock = held.enter_context(supervisor_lock.lock_for_server(Path(own.state)))
            return open_pool(ProcessPool(Plan(folder, own, lock, has_callers=True, watches=watch)), held)

    listeners.allow_many_descriptors()
    with supervisor_lock.lock_for_server(state) as lock, _listeners(config, state, worker_socket) as sockets:
        pool = ProcessPool(Plan(top, config, lock, has_callers=True, watches=watch)) if top.stages else None
        if top.link:
            with contextlib.suppress(OSError):
                (state / LINK_FILE).write_bytes(os.fsencode(top.link))
        url = _url(sockets.callers, config)
        names = (" -> " if top.stages and Graph(config.stages).is_chain else ", ").join(
            config.stages or settings.pipelines
        )
        log.write(OWN, f"starting {names or 'with no pipelines'} at {url}")
        if sockets.workers:
            own = "" if top.stages else "/pipelines/NAME"
            log.write(OWN, f"remote workers can connect at ws{url.removeprefix('http')}{own} or unix:{worker_socket}")
        lone = open_pool(pool, contextlib.ExitStack()) if pool else None
        environment, announce = Secrets(top, os.environ).environment(), partial(_announce, log, url, pool)
        plan = ServerPlan(settings, lock, sockets, environment, reader.read_again, open_listed, announce, lone)
        supervisor = Supervisor()
        supervisor.run(Server(supervisor, plan, log), config.drain)
        log.write(OWN, "stopped")


@contextlib.contextmanager
def _listeners(config: Config, state: Path, worker_socket: str) -> Iterator[Listeners]:
    with contextlib.ExitStack() as stack:
        callers = stack.enter_context(listeners.listen(config.host, config.port))
        owner = stack.enter_context(listeners.listen_locally(state / OWNER_SOCKET))
        workers = stack.enter_context(listeners.listen_locally(Path(worker_socket))) if config.worker_keys else None
        yield Listeners(callers, owner, workers, worker_socket)


def _announce(log: Log, url: str, lone: ProcessPool | None, run: PipelineRun | None) -> None:
    pool, opening = lone, "ready at"
    if run is not None and run.workers is not None:
        log, url, pool, opening = run.log, f"{url}/pipelines/{run.folder.name}", run.workers.pool, "serving at"
    if pool is None:
        log.write(OWN, f"ready at {url}; its dashboard shows every pipeline")
        return
    config, first = pool.plan.config, next((slot.first_ready for slot in pool.of_stage(0)), None)
    if others := [name for name, stage in config.stages.items() if not stage.workers]:
        log.write(OWN, f"leaving {', '.join(others)} to `pipeline worker --stage NAME`; jobs wait until then")
    log.write(OWN, f"{opening} {url}; try it with")
    log.write(OWN, "  " + _curl_line(url, config, first or Ready()))


def _url(listener: socket.socket, config: Config) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}{config.root_path}"


def _curl_line(url: str, config: Config, first: Ready) -> str:
    body = "-d " + shlex.quote('{"inputs": [' + (first.sample or '"your input"') + "]}")
    if first.sample_file:
        body = "-F " + shlex.quote(f'inputs=@"{first.sample_file}"')
    key = ' -H "Authorization: Bearer $API_KEY"' if config.has_keys else ""
    return f"curl {shlex.quote(url + '/predict')}{key} {body}"
