"""Stops in order: waiting callers get their answers, then the workers stop, and then the HTTP process."""

from collections.abc import Callable, Iterable

from pipeline.core.child_protocol.shared_status import Order
from pipeline.supervisor.children.child import Child

_LAST_ANSWERS = 2.0
"""The seconds at the end of a drain that are kept for the HTTP process."""
_SLACK = 0.25


class Drain:
    def __init__(self, seconds: float, *, callers_answered: bool) -> None:
        self.callers_answered = callers_answered
        self._seconds = seconds
        self._stop_by: float | None = None
        self._closing_since: float | None = None

    @property
    def has_begun(self) -> bool:
        return self._stop_by is not None

    def begin(self, now: float) -> None:
        self._stop_by = self._stop_by or now + self._seconds

    def has_time(self, now: float) -> bool:
        return self._left(now) > min(_LAST_ANSWERS, self._seconds / 2)

    def serves_callers(self, now: float) -> bool:
        return not self.callers_answered and self.has_time(now)

    def stop_workers(
        self, children: Iterable[Child], stop_child: Callable[[Child], None], now: float, *, is_urgent: bool
    ) -> None:
        if is_urgent:
            self._stop_by = now + min(0.0, self._left(now))
        for child in children:
            if not self.has_time(now):
                child.kill()
            elif self.callers_answered:
                stop_child(child)
            else:
                child.order(Order.DRAIN)

    def stop_http(self, http: Child, now: float, *, has_workers: bool) -> None:
        # The workers that will answer those who wait may be another supervisor's.
        if self.has_time(now) and (has_workers or not self.callers_answered):
            http.order(Order.DRAIN)
            return
        # However short the drain, those who wait must learn where their jobs are.
        http.order(Order.STOP)
        self._closing_since = self._closing_since or now
        if self._left(now) <= _SLACK and now - self._closing_since > _LAST_ANSWERS - _SLACK:
            http.kill()

    def _left(self, now: float) -> float:
        assert self._stop_by is not None
        return self._stop_by - now
