"""Keeps a set of slots filled: starts children, passes on what they say, and notices when they hang or end."""

import contextlib
import selectors
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial

from msgspec.structs import replace

from pipeline.core.child_protocol.events import Event, Quitting, Ready
from pipeline.core.child_protocol.shared_status import Order
from pipeline.core.errors import PipelineError, SetupError
from pipeline.core.states import Cause, Loss
from pipeline.supervisor.children.child import Child
from pipeline.supervisor.children.slot import Slot
from pipeline.supervisor.reporting.log import Log, ends_inside_traceback
from pipeline.supervisor.supervisor import TICK, Supervisor

_SIGNAL_GRACE = 0.5
_TRIES_AT_START = 4
_KEEPS_DYING = 3
_OUTPUT_KEPT = 8000
_REST_OF_TRACEBACK = 0.5
_LONGEST_TRACEBACK = 100_000


class SlotWatcher(ABC):
    def __init__(self, supervisor: Supervisor, log: Log) -> None:
        self.log = log
        self.error: PipelineError | None = None
        """What keeps it from going on."""
        self._supervisor = supervisor

    @property
    @abstractmethod
    def slots(self) -> Sequence[Slot]: ...

    @abstractmethod
    def notify(self, source: str, text: str) -> None:
        """Gives the operator a notice."""

    @abstractmethod
    def _start(self, slot: Slot) -> Child: ...

    @abstractmethod
    def _on_event(self, slot: Slot, child: Child, event: Event) -> None: ...

    @abstractmethod
    def _on_exit(self, slot: Slot, child: Child, loss: Loss, delay: float) -> None:
        """The slot may be filled again after `delay` seconds."""

    @abstractmethod
    def _is_leaving(self, slot: Slot) -> bool: ...

    @property
    def children(self) -> list[tuple[Slot, Child]]:
        return [(slot, slot.child) for slot in self.slots if slot.child]

    @property
    def pids(self) -> list[int]:
        return [pid for _, child in self.children for pid in child.group.pids]

    def stop_child(self, child: Child) -> None:
        """Lets the child finish what it is doing, unless that is loading."""
        child.order(Order.STOP)
        # A worker may be in its first call before its Ready has been read.
        if not (child.is_ready or child.status.is_serving) or child.status.is_on_standby:
            child.kill()

    def kill_children(self) -> None:
        for slot, child in self.children:
            child.kill()
            self._clean_up(slot, child, time.monotonic())

    def _fill(self, vacancies: Iterable[Slot], now: float) -> float:
        """Returns the seconds until the next is due, or a tick."""
        wait, selector = TICK, self._supervisor.selector
        for slot in vacancies:
            if slot.start_at > now or self.error:
                wait = min(wait, max(0.0, slot.start_at - now))
                continue
            try:
                child = slot.child = self._start(slot)
            except OSError as error:
                self.notify(slot.label, f"cannot start ({error}); trying again in {slot.back_off(now):g} s")
                continue
            selector.register(child.group.output, selectors.EVENT_READ, partial(self._log_output, slot, child))
            selector.register(child.group.events, selectors.EVENT_READ, partial(self._handle_events, slot, child))
        return wait

    def _watch(self, now: float, writable_since: float) -> None:
        for slot, child in self.children:
            if child.unlogged:
                self._log_output(slot, child)
            if (exit_code := child.group.poll()) is not None:
                if self._is_leaving(slot) or slot.stage is None or not child.may_yet_be_a_stop(now, exit_code):
                    self._clean_up(slot, child, now)
                continue
            if slot.stage is not None and (news := child.slow_load(now)):
                self.notify(slot.label, news)
            if loss := child.stuck(now, awake_since=self._supervisor.awake_since, writable_since=writable_since):
                child.kill(loss)
            signalled = child.status.signalled_at
            if signalled and now - signalled > _SIGNAL_GRACE and not self._is_leaving(slot):
                self.stop_child(child)

    def _replace(self, slot: Slot, child: Child, loss: Loss, delay: float, *, may_give_up: bool = False) -> None:
        """With `may_give_up`, even a slot that has served before is not tried for ever."""
        # An exit of its own before it was ever ready will not get better. A signal may have come from anywhere.
        is_hopeless = slot.first_ready is None and (child.quitting or slot.deaths >= _TRIES_AT_START)
        if is_hopeless or (may_give_up and not child.is_ready and slot.deaths >= _TRIES_AT_START):
            self.error = SetupError(load_failure(slot, child, loss))
            return
        news = f"{loss.detail.rstrip('.')}; starting another in {delay:g} s"
        if slot.deaths >= _KEEPS_DYING:
            self.notify(slot.label, f"{slot.deaths} workers in a row have died; the last {news}")
        else:
            self.log.write(slot.label, f"it {news}")

    def _log_output(self, slot: Slot, child: Child, to_the_end: bool = False) -> bool:
        if text := child.group.read_output(to_the_end=to_the_end):
            child.unlogged, child.printed_at = child.unlogged + text, time.monotonic()
            if not child.is_ready:
                child.output = (child.output + text)[-_OUTPUT_KEPT:]
        may_wait = self.log.is_json and not to_the_end and time.monotonic() - child.printed_at < _REST_OF_TRACEBACK
        if not (may_wait and len(child.unlogged) < _LONGEST_TRACEBACK and ends_inside_traceback(child.unlogged)):
            self.log.write(slot.label, child.unlogged)
            child.unlogged = ""
        return text is not None

    def _handle_events(self, slot: Slot, child: Child, to_the_end: bool = False) -> bool:
        events = child.group.read_events(to_the_end=to_the_end)
        for event in events or ():
            if isinstance(event, Ready):
                self._log_output(slot, child)
                child.is_ready, slot.first_ready = True, slot.first_ready or event
            if isinstance(event, Quitting):
                child.quitting = child.quitting or event  # Of several ranks, the first knows why.
            else:
                self._on_event(slot, child, event)
        return events is not None

    def _clean_up(self, slot: Slot, child: Child, now: float) -> None:
        group = child.group
        child.exit_code = group.reap()
        self._log_output(slot, child, True)
        self._handle_events(slot, child, True)
        for descriptor in (group.output, group.events):
            with contextlib.suppress(KeyError):
                self._supervisor.selector.unregister(descriptor)
        group.close()
        loss = replace(child.why_it_ended(child.exit_code), between_calls=not child.call_size)
        if self._supervisor.signals.stops and loss.cause is not Cause.STOPPED:
            # The signal may have reached it or its children.
            self.log.write(slot.label, f"it {loss.detail.rstrip('.')}; no input is blamed during a stop")
            loss = replace(loss, cause=Cause.STOPPED)
        self._on_exit(slot, child, loss, slot.vacate(loss, now))


def load_failure(slot: Slot, child: Child, loss: Loss) -> str:
    if child.quitting:
        return child.quitting.error or f"{slot.label} {child.quitting.reason}"
    return f"{slot.label} {loss.detail} while loading"
