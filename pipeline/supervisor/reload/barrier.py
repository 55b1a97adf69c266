"""For `--together`: holds new inputs at the first stage, until those that have begun have ended on the old code."""

from typing import cast

from pipeline.index.contract import Maintenance, Registry
from pipeline.supervisor.maintenance import MaintenanceThread

LONGEST_HOLD = 300.0

_LOOK_EVERY = 0.05


class Barrier:
    def __init__(self, maintenance: MaintenanceThread, now: float) -> None:
        self.give_up_at = now + LONGEST_HOLD
        self.changed: dict[str, tuple[str, str]] = {}
        """Stages' old and new versions. Once it is lifted, no worker of an older one gets any more work there."""
        self._begun: int | None = None
        """The records that were on their way at the last look."""
        self._is_lifted = False
        self._barred: list[str] | None = None
        self._maintenance = maintenance
        self._look_at: float | None = now

    def is_clear(self, now: float) -> bool:
        if self._begun != 0 and self._look_at is not None and now >= self._look_at:
            self._look_at = None
            self._maintenance.submit(lambda index: self._look(index, now))
        return self._begun == 0

    def lift(self) -> list[str] | None:
        """Returns None until that is stored, and then the stages in which other supervisors' workers are barred."""

        def write(index: Registry) -> None:
            self._barred = cast(Maintenance, index).release_inputs(self.changed)

        if not self._is_lifted:
            self._is_lifted = True
            self._maintenance.submit(write)
        return self._barred

    def _look(self, index: Registry, now: float) -> None:
        self._begun, self._look_at = cast(Maintenance, index).hold_inputs(), now + _LOOK_EVERY
