"""Supervises the workers of one pipeline, with its reloads, its scaling and the maintenance of its index."""

import contextlib
import shutil
import time
from collections.abc import Callable, Sequence
from functools import partial

from pipeline.core.child_protocol.events import Dismissed, Event, Learnt, Notice, Ready, WantsCompanion
from pipeline.core.errors import SetupError
from pipeline.core.states import Cause, Loss
from pipeline.supervisor import listeners
from pipeline.supervisor.children.child import Child
from pipeline.supervisor.children.process_pool import ProcessPool
from pipeline.supervisor.children.slot import Slot
from pipeline.supervisor.children.watching import SlotWatcher, load_failure
from pipeline.supervisor.draining import Drain
from pipeline.supervisor.maintenance import MaintenanceTasks, MaintenanceThread
from pipeline.supervisor.reload.control_socket import RELOAD_SOCKET, ControlSocket, Replier, Reply, Request
from pipeline.supervisor.reload.reloader import Reloader
from pipeline.supervisor.reporting.log import OWN, Log
from pipeline.supervisor.reporting.notices import Notices
from pipeline.supervisor.scaling.core_sharing import CoreSharing
from pipeline.supervisor.scaling.scaler import Scaler
from pipeline.supervisor.supervisor import QUICK_TICK, Supervisor


class Workers(SlotWatcher):
    def __init__(
        self, supervisor: Supervisor, pool: ProcessPool, tasks: MaintenanceTasks, log: Log, on_ready: Callable[[], None]
    ) -> None:
        super().__init__(supervisor, log)
        self.pool = pool
        self._plan = plan = pool.plan
        self._on_ready: Callable[[], None] | None = on_ready
        url = plan.config.notice_webhook if plan.has_callers or plan.is_one_stage else None
        self._notices = Notices(log, lambda notice: self.maintenance.submit(lambda index: index.announce(notice, url)))
        self.maintenance: MaintenanceThread = MaintenanceThread(tasks, partial(self.notify, OWN))
        self.drain = Drain(plan.config.drain, callers_answered=not plan.has_callers)
        self.reloader = Reloader(pool, self.maintenance, self.stop_child, self._report_reload, partial(log.write, OWN))
        self.on_reload: Callable[[Request, Replier], None] = self.reloader.request
        self.scaler = Scaler(pool, self.maintenance, supervisor.selector, self.stop_child, log)
        self._core_sharing = CoreSharing(pool)
        self._stack = contextlib.ExitStack()

    @property
    def slots(self) -> Sequence[Slot]:
        return self.pool.slots

    @property
    def is_done(self) -> bool:
        return self.drain.has_begun and not self.children

    def start(self) -> None:
        self.maintenance.start()
        if (history := self.pool.history).is_rolled_back:
            news = "serving the code of the last rollback, since the files have not changed"
            flag = f" --pipeline {self._plan.folder.name}" if self._plan.folder.top else ""
            self.notify(OWN, f"{news}; to serve those, run `pipeline reload{flag}`, or remove {history.path}")
        listener = self._stack.enter_context(listeners.listen_locally(self._plan.lock.folder / RELOAD_SOCKET))
        self._stack.callback(ControlSocket(listener, self._supervisor.selector, self.on_reload).close)
        self._announce_if_ready()

    def begin_drain(self, why: str) -> None:
        if not self.drain.has_begun:
            self.log.write(OWN, why)
            self.drain.begin(time.monotonic())

    def turn(self, now: float) -> float:
        pool, fatal = self.pool, self.maintenance.fatal
        self._watch(now, self.maintenance.writable_since(now))
        if self.drain.has_begun:
            wait = QUICK_TICK
            self.reloader.lift_barrier()
            if self.drain.serves_callers(now):  # They may be waiting for a stage that is unloaded.
                self.scaler.turn(now, only_wakes=True)
                self._fill([slot for slot in pool.vacancies if slot.resumes and not slot.deaths], now)
            children = [child for _, child in self.children]
            self.drain.stop_workers(children, self.stop_child, now, is_urgent=self._supervisor.signals.are_urgent)
        else:
            self.reloader.turn(now)
            wait = min(self.scaler.turn(now, only_wakes=False), self._fill(pool.vacancies, now))
            wait = min(wait, QUICK_TICK) if self.reloader.is_waiting_for_inputs else wait
            self._core_sharing.turn(now)
        pool.show_readiness(is_draining=self.drain.has_begun)
        # Once it is leaving, a server that is gone or has changed is no failure, and no reason to start again.
        if not (self.drain.has_begun and isinstance(fatal, SetupError)):
            self.error = self.error or fatal
        if self.error is not None:
            raise self.error
        return wait

    def stop(self) -> None:
        """Does all of `close` that belongs on the supervisor's loop."""
        self.drain.begin(time.monotonic())
        self.kill_children()
        self.scaler.close()
        self.reloader.close()
        self.pool.show_readiness(is_draining=True)
        self._stack.close()

    def close(self) -> None:
        self.stop()
        self.maintenance.stop()

    def notify(self, source: str, text: str) -> None:
        self._notices.give(source, text)

    def stop_child(self, child: Child) -> None:
        super().stop_child(child)
        self.maintenance.wake_workers()

    def _is_leaving(self, slot: Slot) -> bool:
        return self.drain.has_begun or slot in self.pool.outgoing

    def _start(self, slot: Slot) -> Child:
        child = self.pool.fill(slot)
        self.log.write(slot.label, f"loading (pid {child.group.pid}), version {self.pool.version_in(slot)}")
        return child

    def _on_event(self, slot: Slot, child: Child, event: Event) -> None:
        if isinstance(event, Ready):
            self._on_child_ready(slot, child, event)
        elif isinstance(event, Learnt):
            self.pool.remember(slot, event.profile)
        elif isinstance(event, Notice):
            self.notify(event.source or slot.label, event.text)
        elif isinstance(event, WantsCompanion) and child.exit_code is None:
            child.start_companion()
        elif isinstance(event, Dismissed) and self._plan.is_one_stage:
            self.begin_drain("the operator has told it to stop")
        elif isinstance(event, Dismissed):
            self.stop_child(child)

    def _on_child_ready(self, slot: Slot, child: Child, ready: Ready) -> None:
        self.pool.mark_ready(slot, child)
        if ready.summary:
            self.log.write(slot.label, f"ready: {ready.summary}")
        if ready.problem:
            self.notify(slot.label, f"the example failed here: {ready.problem}")
        self._announce_if_ready()

    def _announce_if_ready(self) -> None:
        if self._on_ready and not self.drain.has_begun and all(slot.first_ready for slot in self.pool.slots):
            self.pool.history.save()
            self._on_ready()
            self._on_ready = None
            if not self._plan.stays:
                self.drain.begin(time.monotonic())

    def _report_reload(self, reply: Reply) -> None:
        (self.log.write if reply.is_done else self.notify)(OWN, reply.text)

    def _on_exit(self, slot: Slot, child: Child, loss: Loss, delay: float) -> None:
        pool, stage = self.pool, slot.stage
        assert stage is not None
        shutil.rmtree(self._plan.lock.scratch / child.name, ignore_errors=True)
        if self._plan.launch and (child.exit_code == 0 or loss.cause is Cause.STOPPED):
            self.begin_drain("its rank has stopped")
        goes_on = not self._is_leaving(slot) and self.error is None
        if slot in pool.incoming:
            goes_on = False
            self.reloader.fail(load_failure(slot, child, loss), child.output)
        elif goes_on and slot.is_on_trial:
            goes_on = False
            self.notify(slot.label, f"the stage could not grow: {load_failure(slot, child, loss)}")
            self.scaler.give_up(slot)
        elif goes_on:
            # What a launcher has set up, such as MPI itself, may work only once: then the launcher must start again.
            self._replace(slot, child, loss, delay, may_give_up=self._plan.launch is not None)
        self.maintenance.submit(lambda index: index.retire(child.name, stage, loss, replaced=goes_on))


def supervise_workers(pool: ProcessPool, tasks: MaintenanceTasks, log: Log, on_ready: Callable[[], None]) -> None:
    """With no server around them."""
    supervisor = Supervisor(is_under_launcher=pool.plan.launch is not None)
    supervisor.run(Workers(supervisor, pool, tasks, log, on_ready), pool.plan.config.drain)
