"""Supervises a whole server. A lone pipeline is a list of one, whose name is empty."""

import contextlib
import time
from collections.abc import Callable, Mapping

from msgspec import Struct

from pipeline.core.child_protocol.specs import ServerSpec
from pipeline.supervisor import listeners
from pipeline.supervisor.listeners import Listeners
from pipeline.supervisor.maintenance import MaintenanceTasks, MaintenanceThread, NoRegistry
from pipeline.supervisor.reload.control_socket import RELOAD_SOCKET, ControlSocket, Replier, Reply, Request
from pipeline.supervisor.reporting.log import OWN, Log
from pipeline.supervisor.server.front_end import FrontEnd
from pipeline.supervisor.server.pipeline_run import Opened, Opener, PipelineRun
from pipeline.supervisor.server.reloading import ServerReloader, Settings, SettingsReader
from pipeline.supervisor.supervisor import QUICK_TICK, Supervisor
from pipeline.supervisor.supervisor_lock import SupervisorLock

_OPENED_AT_ONCE = 4
_LAST_ROUND = 2.0


class ServerPlan(Struct, frozen=True):
    settings: Settings
    lock: SupervisorLock
    listeners: Listeners
    environment: Mapping[str, str]
    """For the HTTP process and the gateway."""
    read_settings: SettingsReader
    open_pipeline: Opener
    on_ready: Callable[[PipelineRun | None], None]
    """It is told of each listed pipeline that has loaded, and once, with None, of the server."""
    lone: Opened | None = None


class Server:
    def __init__(self, supervisor: Supervisor, plan: ServerPlan, log: Log) -> None:
        self._supervisor = supervisor
        self._plan = plan
        self._log = log
        self._runs: dict[str, PipelineRun] = {}
        self._reloader = ServerReloader(plan.settings, plan.read_settings, self._runs, log)
        spec = ServerSpec(plan.settings.config, {})
        self._front = FrontEnd(supervisor, log, spec, plan.listeners, plan.environment, self._runs)
        self._announced: set[PipelineRun | None] = set()
        self._is_finishing = False
        self._stack = contextlib.ExitStack()

    @property
    def is_done(self) -> bool:
        has_workers = any(run.workers and run.workers.children for run in self._runs.values())
        return self._front.drain.has_begun and not (self._front.children or has_workers)

    @property
    def pids(self) -> list[int]:
        return [*self._front.pids, *(pid for run in self._runs.values() if run.workers for pid in run.workers.pids)]

    def start(self) -> None:
        plan = self._plan
        self._add_listed()
        if plan.lone is not None:
            self._runs[""].adopt(plan.lone)
            return
        listener = self._stack.enter_context(listeners.listen_locally(plan.lock.folder / RELOAD_SOCKET))
        self._stack.callback(ControlSocket(listener, self._supervisor.selector, self._on_request).close)
        repairs = MaintenanceThread(MaintenanceTasks(NoRegistry(), repair=plan.lock.repair), self._notify)
        repairs.is_resting = True
        repairs.start()
        self._stack.callback(repairs.stop)

    def begin_drain(self, why: str) -> None:
        if not self._front.drain.has_begun:
            self._log.write(OWN, why)
            self._front.drain.begin(now := time.monotonic())
            for run in self._runs.values():
                run.leave(now)

    def turn(self, now: float) -> float:
        front, runs = self._front, self._runs
        if not front.drain.has_begun:
            self._remove_unlisted(now)
            self._add_listed()
        if self._is_finishing and all(run.has_finished or run.problem or run.is_leaving for run in runs.values()):
            self.begin_drain("every accepted job has ended")
        waits = []
        for run in runs.values():
            run.is_finishing = self._is_finishing
            if run.workers and run.is_leaving and not front.has_http:
                run.workers.drain.callers_answered = True
            waits.append(run.turn(now, may_open=run.is_closed and self._may_open(run)))
        config = self._reloader.settings.config
        front.tell(ServerSpec(config, {name: run.described(config.teams, now) for name, run in runs.items()}))
        waits.append(front.turn(now))
        if front.is_current and not front.drain.has_begun:
            self._announce()
            self._reloader.turn()
        return min(*waits, QUICK_TICK) if not front.is_current and front.has_http else min(waits)

    def close(self) -> None:
        self._front.close()
        self._reloader.close()
        for run in self._runs.values():
            run.close_soon()
        until = time.monotonic() + _LAST_ROUND
        for run in self._runs.values():
            run.wait_until_closed(until)
        self._stack.close()

    def _on_request(self, request: Request, replier: Replier) -> None:
        if request.pipeline and request.action in ("stop", "finish"):  # It has come to that pipeline's own socket.
            advice = "take it out of `pipelines` and reload, or to stop them all, name the folder that lists it"
            replier(Reply(False, f"{request.pipeline} is one of a server's pipelines; {advice}."))
            return
        if request.action == "stop":
            self.begin_drain("draining, as `pipeline stop` asks")
        elif request.action == "finish":
            self._log.write(OWN, "refusing new jobs, and stopping when the accepted ones have ended")
            self._is_finishing = True
        else:
            self._reloader.request(request, replier)
            return
        replier(Reply(True, "stopped", stays_open=True))

    def _notify(self, text: str) -> None:
        self._log.write(OWN, text, is_notice=True)

    def _add_listed(self) -> None:
        for name, settings in self._reloader.settings.pipelines.items():
            if name not in self._runs:
                open_pipeline, on_reload = self._plan.open_pipeline, self._on_request
                self._runs[name] = PipelineRun(self._supervisor, self._log, settings, open_pipeline, on_reload)

    def _remove_unlisted(self, now: float) -> None:
        for name, run in list(self._runs.items()):
            if not self._reloader.settings.lists(run):
                run.leave(now)
            if run.is_leaving and (workers := run.workers) and workers.is_done:
                has_remote_workers = self._front.has_gateway and not run.remote_workers_left
                if not workers.drain.has_time(now) or (workers.drain.callers_answered and not has_remote_workers):
                    run.close_soon()
            if run.is_leaving and run.is_closed:
                run.log.write(OWN, "removed; its jobs stay stored")
                self._announced.discard(self._runs.pop(name))

    def _may_open(self, run: PipelineRun) -> bool:
        """A folder that has been given another name must first have left under its old one."""
        others = [other for other in self._runs.values() if not other.is_closed]
        is_free = all(other.config.state != run.config.state for other in others)
        return is_free and sum(other.workers is None for other in others) < _OPENED_AT_ONCE

    def _announce(self) -> None:
        runs = self._runs.values()
        for run in runs:
            if not run.is_ready:
                self._announced.discard(run)
            elif run not in self._announced and run.folder.top:
                self._announced.add(run)
                self._plan.on_ready(run)
        is_settled = None not in self._announced and all(run.is_ready or run.problem for run in runs)
        if is_settled and (any(run.is_ready for run in runs) or not runs):
            self._announced.add(None)
            self._plan.on_ready(None)
