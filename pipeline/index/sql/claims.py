"""Which workers may claim, which records wait for them, and which they hold. Each database has its own way.

A worker's lease lets it claim. A claim has a number and holds records until it is closed. Only the claim that holds
a record can commit an outcome for it, so a late commit is made harmless by taking the record out of the claim.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from pipeline.core.backlog import Chooser

RECORD = "r.id, r.job, r.stage, r.priority, r.deadline, r.since, r.size, r.timings, r.file, r.value, r.flags, r.parent"
"""The columns of a record, from the table `records r`."""


class Claims(ABC):
    spares = 0
    """How many more records are looked at than a batch could take, for workers that choose at the same moment."""

    @abstractmethod
    def start_lease(self, worker: str) -> None: ...

    @abstractmethod
    def require_lease(self, worker: str) -> None:
        """Raises LeaseLost, at once or with the next rows that are looked at."""

    @abstractmethod
    def end_lease(self, worker: str, *, between_calls: bool) -> dict[int, tuple[Collection[int], bool]]:
        """Returns what each of the worker's claims still held, and whether that ran alone in its batch."""

    @abstractmethod
    def read_ahead(self, stage: int, chooser: Chooser) -> None:
        """Says that this transaction will call `waiting`, so that its answer can come with the first round trip."""

    @abstractmethod
    def waiting(self, stage: int, most: int, teams: Sequence[int], *, may_have_changed: bool = False) -> Sequence[Any]:
        """The front of a stage's queue, as rows that begin with id, size, priority, alone and flags.

        It has `most` rows unless the queue is shorter, and may have more. With `teams`, that holds for each of those,
        and one team's rows come after another's.
        """

    @abstractmethod
    def since(self, row: Any) -> float:
        """When the record of such a row came to its stage."""

    @abstractmethod
    def options(self, rows: Sequence[Any]) -> Iterable[tuple[int, int, str, bytes]]:
        """For each of such rows whose job has options: its id, its job, the job's function and the job's params."""

    @abstractmethod
    def take(
        self, worker: str, number: int, stage: int, ids: Sequence[int], spares: Sequence[int] | None
    ) -> Sequence[Any]:
        """Makes a claim, and gives rows of RECORD.

        Spares stand in for records that another worker has just taken. None says that no other can be taking any.
        """

    @abstractmethod
    def params(self, worker: str, number: int) -> Sequence[Any]:
        """Rows of a job, its params and its trace, for the jobs with options among those of a claim."""

    @abstractmethod
    def holding(self, worker: str, number: int) -> set[int]:
        """The records that a claim holds. They stay its own until the transaction ends."""

    @abstractmethod
    def close(self, worker: str, number: int, *, all_move_on: bool = False) -> Collection[int] | None:
        """Ends a claim. Returns the records that it still held, or None if it had ended.

        `all_move_on` promises that each of those goes through `transitions.succeed`, which frees it as it moves.
        """

    @abstractmethod
    def withdraw(self, ids: Collection[int]) -> Sequence[Any]:
        """Takes records out of their claims. Gives rows with the ids of those whose claims are being committed."""

    @abstractmethod
    def held(self, stage: int | None = None) -> set[int]: ...

    @abstractmethod
    def holders(self) -> set[str]: ...

    @abstractmethod
    def first_arrivals(self, stage: int, held: Collection[int]) -> list[float]:
        """For each priority, when its first waiting record came to the stage. `held` is what `held` gave for it."""
