"""Supervises the two processes that all of a server's pipelines share: the HTTP process and the gateway."""

import os
import time
from collections.abc import Mapping, Sequence

from pipeline.core.child_protocol.events import Drained, Event, Finished, JobLines, Notice
from pipeline.core.child_protocol.specs import GatewaySpec, HttpSpec, ServerSpec
from pipeline.core.config import StageConfig
from pipeline.core.states import Cause, Loss
from pipeline.supervisor.children.child import Child
from pipeline.supervisor.children.process_group import Command, ProcessGroup, bootstrap_command
from pipeline.supervisor.children.slot import Slot
from pipeline.supervisor.children.watching import SlotWatcher
from pipeline.supervisor.draining import Drain
from pipeline.supervisor.listeners import Listeners
from pipeline.supervisor.reporting.log import Log
from pipeline.supervisor.server.pipeline_run import PipelineRun
from pipeline.supervisor.supervisor import QUICK_TICK, Supervisor
from pipeline.supervisor.workers import Workers


class FrontEnd(SlotWatcher):
    def __init__(
        self,
        supervisor: Supervisor,
        log: Log,
        spec: ServerSpec,
        listeners: Listeners,
        environment: Mapping[str, str],
        runs: Mapping[str, PipelineRun],
    ) -> None:
        """Secrets are in the specs and not in `environment`, which the user's metrics file would inherit."""
        super().__init__(supervisor, log)
        self.drain = Drain(spec.config.drain, callers_answered=False)
        self._spec = spec
        self._listeners = listeners
        self._environment = environment
        self._runs = runs
        self._http = Slot("http")
        self._gateway = Slot("gateway") if listeners.workers else None

    @property
    def slots(self) -> Sequence[Slot]:
        return [self._http, *filter(None, [self._gateway])]

    @property
    def is_current(self) -> bool:
        """Whether both are ready, and go by what they were last told."""
        statuses = [slot.child.status if slot.child and slot.child.is_ready else None for slot in self.slots]
        return all(status and status.applied_version == status.spec_version for status in statuses)

    @property
    def has_http(self) -> bool:
        return self._http.child is not None

    @property
    def has_gateway(self) -> bool:
        return bool(self._gateway and self._gateway.child)

    def tell(self, spec: ServerSpec) -> None:
        if spec != self._spec:
            self._spec = spec
            for slot, child in self.children:
                child.group.replace_spec(self._spec_for(slot, child.name))

    def turn(self, now: float) -> float:
        workers = self._workers()
        self._watch(now, max([own.maintenance.writable_since(now) for own in workers], default=0.0))
        if self.error is not None:
            raise self.error
        if not self.drain.has_begun:
            return self._fill([slot for slot in self.slots if not slot.child], now)
        self.drain.callers_answered = all(own.drain.callers_answered for own in workers)
        gateways = [child for slot, child in self.children if slot is self._gateway]
        self.drain.stop_workers(gateways, self.stop_child, now, is_urgent=self._supervisor.signals.are_urgent)
        if self._http.child:
            self.drain.stop_http(
                self._http.child, now, has_workers=any([*gateways, *(own.children for own in workers)])
            )
        return QUICK_TICK

    def close(self) -> None:
        self.drain.begin(time.monotonic())
        self.kill_children()

    def notify(self, source: str, text: str, pipeline: str | None = None) -> None:
        """One that concerns the whole server is kept with the first pipeline that is open."""
        named = self._runs.get(pipeline or "")
        if workers := next(filter(None, [named and named.workers, *self._workers()]), None):
            workers.notify(source, text)
        else:
            self.log.write(source, text, is_notice=True)

    def stop_child(self, child: Child) -> None:
        super().stop_child(child)
        for workers in self._workers():
            workers.maintenance.wake_workers()

    def _workers(self) -> list[Workers]:
        return [run.workers for run in self._runs.values() if run.workers]

    def _is_leaving(self, slot: Slot) -> bool:
        return self.drain.has_begun

    def _start(self, slot: Slot) -> Child:
        name, listeners = os.urandom(6).hex(), self._listeners
        sockets = [listeners.callers, listeners.owner] if slot is self._http else filter(None, [listeners.workers])
        command = bootstrap_command(f"{slot.label}_process")
        descriptors = [own.fileno() for own in sockets]
        group = ProcessGroup([Command(command, self._spec_for(slot, name), self._environment, descriptors, True)])
        return Child(name, group, StageConfig().timeout)

    def _spec_for(self, slot: Slot, name: str) -> ServerSpec:
        config, pipelines, listeners = self._spec.config, self._spec.pipelines, self._listeners
        if listeners.workers and slot is self._gateway:
            return GatewaySpec(config, pipelines, name, listeners.workers.fileno())
        descriptors = listeners.callers.fileno(), listeners.owner.fileno()
        gateway = listeners.workers_path if listeners.workers else None
        return HttpSpec(config, pipelines, *descriptors, gateway, bootstrap_command("metrics_process"))

    def _on_event(self, slot: Slot, child: Child, event: Event) -> None:
        if isinstance(event, Notice):
            self.notify(event.source or slot.label, event.text, event.pipeline)
        elif isinstance(event, JobLines):
            self.log.of_pipeline(event.pipeline).write_jobs(event.text)
        elif isinstance(event, Finished) and (run := self._runs.get(event.pipeline)):
            run.has_finished = True
        elif isinstance(event, Drained) and (run := self._runs.get(event.pipeline)) and run.workers:
            if slot is self._http:
                run.workers.drain.callers_answered = True
            else:
                run.remote_workers_left = True

    def _on_exit(self, slot: Slot, child: Child, loss: Loss, delay: float) -> None:
        if not self.drain.has_begun and self.error is None:
            self._replace(slot, child, loss, delay)
        for workers in self._workers() if slot is self._gateway else ():
            workers.maintenance.submit(lambda index: index.retire(child.name, 0, Loss(Cause.STOPPED), replaced=False))
