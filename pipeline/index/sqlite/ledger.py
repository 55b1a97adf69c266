"""The counts that every transaction keeps up, in one row: reading and writing them all costs two statements."""

from msgspec import Struct, field

from pipeline.core.tally import Tally


class Load(Struct, array_like=True, gc=False):
    """A stage's open records, held ones included, and its ready workers."""

    records: int = 0
    bytes: int = 0
    workers: int = 0


class Ledger(Struct, array_like=True, gc=False):
    next_id: int = 1
    chain: int = 0
    clock: float = 0.0
    """The index's clock at the last write, from which the next server goes on."""
    clock_offset: float = 0.0
    """The index's clock less the machine's monotonic one."""
    loads: list[Load] = field(default_factory=list)
    lanes: dict[int, int] = field(default_factory=dict)
    """The first stage's open records by priority, for queue positions."""
    tally: Tally = field(default_factory=Tally)

    @property
    def unfinished(self) -> int:
        return sum([load.records for load in self.loads])

    def count(self, stage: int, priority: int, records: int, size: int) -> None:
        """Notes that records came to a stage or, with negative numbers, left it."""
        load = self.loads[stage]
        load.records += records
        load.bytes += size
        if stage == 0:
            if left := self.lanes.get(priority, 0) + records:
                self.lanes[priority] = left
            else:
                self.lanes.pop(priority, None)
