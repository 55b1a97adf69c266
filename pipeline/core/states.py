"""Every state of a record and of a job, and every way from one to another.

    OPEN at stage n --output-------------------------> OPEN at stage n + 1, or SUCCEEDED after the last stage
                    --Done---------------------------> SUCCEEDED
                    --Many---------------------------> SPLIT, and its parts are OPEN at stage n + 1
                    --exception, Invalid, miscount---> FAILED
                    --Retry--------------------------> DELAYED, and OPEN at stage n again when its pause is over
                    --its worker is lost-------------> OPEN at stage n, or FAILED: see `after_loss`
                    --deadline, while nobody holds it-> TIMED_OUT
                    --cancel-------------------------> CANCELLED
    FAILED, TIMED_OUT, CANCELLED --retry-------------> OPEN at the stage where it stopped

A part goes the same ways, except that it never succeeds by itself:

    OPEN --Done, or reaching its gather or the end---> PARKED
    SPLIT --its last part is parked------------------> OPEN at the gather, holding the parts; or at the last stage,
                                                       which only makes them one list
    PARKED --a sibling's parts are gathered there----> OPEN at that gather, as a list of one. A gather joins only the
                                                       innermost Many, so this part waits for a later one
    SPLIT input --a part at any depth fails----------> that part's state, and its other open parts are CANCELLED
    such an input --retry----------------------------> SPLIT, and those parts are OPEN where they stopped

In a graph, "stage n + 1" is the stage's reader. With several readers, or a join, the record is forked: see `graph.py`.

    OPEN --output-------------------------------------> SPLIT, and a branch is OPEN at each stage that can start
    an OPEN branch --output---------------------------> PARKED, and a branch is OPEN at each stage that can start now
    SPLIT --one stage is left to start----------------> OPEN at that stage, holding what has arrived there
    SPLIT --a branch returns Done---------------------> as if it had returned Done, once its other branches have stopped
    SPLIT part --all that is left needs its siblings--> PARKED

A branch fails, is retried and is split as a part is. A delayed record times out and is cancelled as an open one is.

An open record is waiting, or is held by the one claim that names it. Only that claim can finish it, so a cancel, a
delete or a lost lease fences a late finish by taking the record out of the claim.

A job is open while any of its inputs is open, delayed or split, and then has the greatest state among them.
"""

from enum import IntEnum, StrEnum

from msgspec import Struct

LEASE_SECONDS = 20.0
"""The workers of a supervisor that has been silent for this long lose their leases."""
SERVER_DEATHS = 10
"""A record that was running at this many deaths of the whole server in a row is taken to be their cause."""
_SHORTEST_PAUSE = 0.01
"""Keeps `Retry(0)` from making a busy loop."""
_FIRST_PAUSE = 1.0
_DOUBLINGS = 6


class State(IntEnum):
    """The numbers are stored, and their order decides a job's state."""

    DELAYED = -1
    OPEN = 0
    SUCCEEDED = 1
    TIMED_OUT = 2
    FAILED = 3
    CANCELLED = 4
    SPLIT = 5
    PARKED = 6


class Flag(IntEnum):
    """Bits, stored with a record. Most records have none, and take the short way everywhere."""

    PARAMS = 1
    NAMED = 2
    """Its job names a function."""
    TRACED = 512
    LASTING = PARAMS | NAMED | TRACED
    """The others are cleared when it moves on."""
    SPLIT = 4
    GATHERED = 8
    """Its value is put together from parked parts or branches."""
    CLOSING = 16
    """Gathered with no stage left to run."""
    DONE = 32
    STREAMED = 64
    """It has sent chunks from its present stage."""
    RETRIED = 128
    """It has been delayed at its present stage. Without this, the columns that tell of its tries are out of date."""
    BRANCH = 256
    """Its parent is forked, and it runs one stage for that."""


class Code(StrEnum):
    """Why an input has no output. The list may grow."""

    PREDICTOR_ERROR = "predictor_error"
    BAD_INPUT = "bad_input"
    INVALID_INPUT = "invalid_input"
    BAD_OUTPUT = "bad_output"
    WORKER_CRASHED = "worker_crashed"
    OUT_OF_MEMORY = "out_of_memory"
    STAGE_TIMEOUT = "stage_timeout"
    QUEUE_TIMEOUT = "queue_timeout"
    CANCELLED = "cancelled"
    UNKNOWN_FUNCTION = "unknown_function"


class Failure(Struct, frozen=True, gc=False):
    code: Code
    message: str
    traceback: str = ""

    @property
    def state(self) -> State:
        return {Code.QUEUE_TIMEOUT: State.TIMED_OUT, Code.CANCELLED: State.CANCELLED}.get(self.code, State.FAILED)


class Delay(Struct, frozen=True, gc=False):
    """A predictor's `Retry`."""

    after: float | None = None
    cause: str = ""

    def pause(self, tries: int, chance: float) -> float:
        """The seconds to wait after that many tries. `chance` is a random number from 0 to 1."""
        if self.after is not None:
            return max(self.after, _SHORTEST_PAUSE)
        return _FIRST_PAUSE * (1 << min(tries - 1, _DOUBLINGS)) * (1 + chance) / 2


class Cause(StrEnum):
    """Why a worker is gone."""

    STOPPED = "stopped"
    SILENT = "silent"
    CRASHED = "crashed"
    OUT_OF_MEMORY = "out_of_memory"
    TIMEOUT = "timeout"
    SERVER_DIED = "server_died"
    """Also a worker's whole machine, or the way to it: nobody is left to say what happened."""


class Loss(Struct, frozen=True, gc=False):
    cause: Cause
    detail: str = ""
    between_calls: bool = False
    running: tuple[int, ...] | None = None
    """The numbers of the claims that may have caused it, if that is known. Nothing counts against the others."""


class Suspicion(Struct, frozen=True, gc=False):
    """What counts against a record at its present stage. Moving on, or a retry, clears it."""

    alone: bool = False
    attempts: int = 0
    deaths: int = 0


def after_loss(before: Suspicion, loss: Loss, *, ran_alone: bool, attempts: int) -> Suspicion | Failure:
    """Decides what becomes of a record whose worker was lost. Only one that ran alone can be blamed for a fault."""
    if loss.cause in (Cause.STOPPED, Cause.SILENT):
        return before
    if loss.cause is Cause.SERVER_DIED:
        if before.deaths + 1 < SERVER_DEATHS:
            return Suspicion(True, before.attempts, before.deaths + 1)
        return Failure(
            Code.WORKER_CRASHED,
            f"the whole server, or the worker's machine, was lost {SERVER_DEATHS} times while this input was running",
        )
    if not ran_alone:
        return Suspicion(True, before.attempts)
    if loss.cause is Cause.TIMEOUT:
        return Failure(Code.STAGE_TIMEOUT, f"the worker {loss.detail}")
    if before.attempts + 1 < attempts:
        return Suspicion(True, before.attempts + 1)
    code = Code.OUT_OF_MEMORY if loss.cause is Cause.OUT_OF_MEMORY else Code.WORKER_CRASHED
    return Failure(code, f"on attempt {attempts} of {attempts} with this input alone, the worker {loss.detail}")
