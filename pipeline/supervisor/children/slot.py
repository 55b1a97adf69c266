"""A slot is filled by one child after another: there is one for the HTTP process, the gateway and each worker."""

from dataclasses import dataclass

from pipeline.core.child_protocol.events import Ready
from pipeline.core.states import Cause, Loss
from pipeline.supervisor.children.child import Child

_FIRST_DELAY = 0.1
_LONGEST_DELAY = 30.0
_LONGEST_DELAY_FOR_INPUTS = 1.0
_SETTLED_SECONDS = 60.0


@dataclass(eq=False)
class Slot:
    label: str
    stage: int | None = None
    number: int = 0
    """Among its stage's workers."""
    child: Child | None = None
    start_at: float = 0.0
    deaths: int = 0
    """In a row, with no useful work between them."""
    first_ready: Ready | None = None
    example_must_pass: bool = False
    too_many: int | None = None
    """The size of a call that the last child did not survive."""
    resumes: bool = False
    """Inputs wait for its stage, which was unloaded."""
    is_on_trial: bool = False
    """Its stage is growing. If its first child cannot load, the stage does without."""

    @property
    def is_serving(self) -> bool:
        return self.child is not None and self.child.status.is_serving

    def vacate(self, loss: Loss, now: float) -> float:
        """Returns the seconds until the next child starts."""
        assert self.child is not None
        child, self.child = self.child, None
        if child.call_size > 1 and (loss.cause is Cause.OUT_OF_MEMORY or not child.is_ready):
            self.too_many = child.call_size
        elif child.is_ready:
            self.too_many = None  # The profile has it by now.
        if child.is_ready and (child.status.batches or now - child.started_at > _SETTLED_SECONDS):
            self.deaths = 0
        # Waiting long cures nothing that an input causes, and every other caller would wait too.
        by_input = child.is_ready and (child.call_size or child.quitting)
        return self.back_off(now, _LONGEST_DELAY_FOR_INPUTS if by_input else _LONGEST_DELAY)

    def back_off(self, now: float, longest: float = _LONGEST_DELAY) -> float:
        delay = min(longest, _FIRST_DELAY * 2.0 ** min(self.deaths - 1, 16)) if self.deaths else 0.0
        self.deaths += 1
        self.start_at = now + delay
        return delay
