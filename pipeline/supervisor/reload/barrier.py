"""For `--together`: holds new inputs at the first stage, until those that have begun have ended on the old code."""

from collections.abc import Mapping
from typing import cast

from pipeline.index.contract import Maintenance, Registry
from pipeline.supervisor.maintenance import MaintenanceThread

LONGEST_HOLD = 300.0

_LOOK_EVERY = 0.05


class Barrier:
    def __init__(self, maintenance: MaintenanceThread, now: float) -> None:
        self.give_up_at = now + LONGEST_HOLD
        self.begun: int | None = None
        """The records that were on their way at the last look."""
        self.barred: list[str] | None = None
        """Once the old versions are barred: the stages in which other supervisors' workers still have them."""
        self._maintenance = maintenance
        self._look_at: float | None = now

    def is_clear(self, now: float) -> bool:
        if self.begun != 0 and self._look_at is not None and now >= self._look_at:
            self._look_at = None
            self._maintenance.submit(lambda index: self._look(index, now))
        return self.begun == 0

    def lift(self, changed: Mapping[str, tuple[str, str]]) -> None:
        """`changed` has old and new versions. In those stages, no worker of an older one gets any more work."""

        def write(index: Registry) -> None:
            self.barred = cast(Maintenance, index).release_inputs(changed)

        self._maintenance.submit(write)

    def _look(self, index: Registry, now: float) -> None:
        self.begun, self._look_at = cast(Maintenance, index).hold_inputs(), now + _LOOK_EVERY
