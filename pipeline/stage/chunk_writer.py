"""Sends a generator's chunks and ends as they come, for the batch that its call began with and those that have joined.

Through a `PipelinedQueue` nothing here waits for a commit, and chunks that come in a burst are sent together. Nothing
says whether the next chunk is a microsecond or a second away, so it goes by what followed the same input's last chunk.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias, cast

from msgspec import Struct
from msgspec.structs import replace

from pipeline.core.file_references import File
from pipeline.core.records import Batch, Chunk, Outcome, Record, Report
from pipeline.index.contract import DiskFull, LeaseLost, PipelinedQueue, Unavailable
from pipeline.stage.lease import Lease
from pipeline.stage.worker_files import WorkerFiles

_RETRY_WHEN_FULL = 0.25
_BURST_GAP = 0.0002
"""Chunks that are closer together than this belong to one burst."""
_LONGEST_BURST = 0.001
_CHECK_EVERY = 0.1
"""How often a claim that sends nothing is checked for cancels."""

Newcomer: TypeAlias = tuple[int, Record, bytes]
"""Its position, its record and its params."""


class _Claim(Struct):
    batch: Batch
    began: float
    sent_at: float
    open: dict[int, int] = {}
    """For the position of each record that has not ended, its place in this batch."""
    chunks: list[Chunk] = []
    ended: dict[int, Outcome] = {}
    """By position. They and `chunks` stay only while the disk is full."""
    last_position: int = -1
    last_chunk_at: float = 0.0
    followers: dict[int, int] = {}
    """For each position, the one whose chunk came straight after its last, if any did."""
    deferring_since: float | None = None


class ChunkWriter:
    """Positions go on from those of the first batch. What is sent for one that has ended is dropped."""

    def __init__(
        self, lease: Lease, worker_files: WorkerFiles, batch: Batch, load_seconds: float | None, *, is_pipelined: bool
    ) -> None:
        self.withdrawn: set[int] = set()
        """Positions that no claim holds any more, though they have not ended."""
        self.has_streamed = self.has_joined = False
        self._lease = lease
        self._worker_files = worker_files
        self._load_seconds = load_seconds
        self._is_pipelined = is_pipelined
        self._claims: dict[int, _Claim] = {}
        self._owners: dict[int, _Claim] = {}
        """The claim of each open position."""
        self._streamed: set[int] = set()
        self._count = 0
        self._first = self._add(batch)
        self._counted_until = self._first.began
        self._error: Exception | None = None
        self._is_admitting = False

    def send(self, position: int, data: bytes) -> None:
        self.has_streamed = True
        if claim := self._owners.get(position):
            chunk = Chunk(claim.open[position], data)
            self._streamed.add(position)
            if self._is_pipelined and self._burst_goes_on(claim, position):
                cast(PipelinedQueue, self._lease.queue).defer(claim.batch, chunk)
            else:
                claim.chunks.append(chunk)
                self._try_to_emit(claim)
                claim.last_chunk_at = time.monotonic()
        else:
            self._worker_files.assigned.pop(position, None)
            self.look_for_cancels()

    def end(self, position: int, outcome: Outcome) -> None:
        if claim := self._owners.pop(position, None):
            claim.ended[position] = outcome
            self._try_to_emit(claim)
        else:
            self._worker_files.assigned.pop(position, None)
        self.withdrawn.discard(position)
        self._streamed.discard(position)

    def void(self, group: Iterable[int]) -> None:
        """Those positions are about to run again."""
        for position in self._streamed.intersection(group):
            self._streamed.remove(position)
            if claim := self._owners.get(position):
                claim.chunks.append(Chunk(claim.open[position], None))
                self._try_to_emit(claim)

    def look_for_cancels(self) -> None:
        before = time.monotonic() - _CHECK_EVERY
        for claim in [claim for claim in self._claims.values() if claim.open and claim.sent_at < before]:
            self._try_to_emit(claim)

    def admit(self, places: int) -> list[Newcomer]:
        """What has been claimed for the call, which wants to hold that many inputs."""
        if self._error is not None or not (places or self._is_admitting):
            return []
        self._is_admitting, newcomers = places > 0, []
        try:
            batches = cast(PipelinedQueue, self._lease.queue).admit(self._first.batch, places)
        except LeaseLost as error:
            self._abandon(error)
            return []
        for batch in batches:
            self.has_joined = True
            newcomers += [(position, *_entry(batch, at)) for position, at in self._add(batch).open.items()]
        return newcomers

    def regroup(self) -> Batch:
        """After a call with newcomers has failed: what is still open, as one batch that has new positions."""
        self.void(list(self._streamed))
        places = [(claim, claim.open[position]) for position, claim in self._owners.items()]
        for claim in self._claims.values():
            claim.open = {}
        self._owners, self.withdrawn, self._worker_files.assigned = {}, set(), {}
        for position, (claim, at) in enumerate(places):
            self._owners[position], claim.open[position] = claim, at
        entries = [_entry(claim.batch, at) for claim, at in places]
        return replace(
            self._first.batch, records=[entry[0] for entry in entries], params=[entry[1] for entry in entries]
        )

    def finish(self, report: Report) -> Report:
        """Reports for the batches that joined, and returns the first one's report. After DiskFull, call it again."""
        if self._error is not None and not isinstance(self._error, DiskFull):
            raise self._error
        for claim in list(self._claims.values()):
            if claim.chunks or claim.ended or claim.deferring_since:
                self._emit(claim)
        outcomes = dict(enumerate(report.outcomes))
        for claim in [claim for claim in self._claims.values() if claim is not self._first]:
            self._hand_in(claim, outcomes)
        seconds = time.monotonic() - self._counted_until if self.has_joined else report.seconds
        return replace(self._report(self._first, outcomes, seconds), too_many=report.too_many)

    def _add(self, batch: Batch) -> _Claim:
        now, count = time.monotonic(), len(batch.records)
        claim = self._claims[batch.number] = _Claim(batch, now, now, {self._count + at: at for at in range(count)})
        self._owners.update(dict.fromkeys(claim.open, claim))
        self._count += count
        return claim

    def _burst_goes_on(self, claim: _Claim, position: int) -> bool:
        """A chunk that comes with a file never waits, because the file must be sent with it."""
        now = time.monotonic()
        claim.followers[claim.last_position] = position if now - claim.last_chunk_at < _BURST_GAP else -1
        claim.last_position, claim.last_chunk_at = position, now
        if claim.followers.get(position) not in claim.open or position in self._worker_files.assigned:
            return False
        claim.deferring_since = claim.deferring_since or now
        return now - claim.deferring_since < _LONGEST_BURST

    def _report(self, claim: _Claim, outcomes: Mapping[int, Outcome], seconds: float) -> Report:
        own: list[Outcome] = [None] * len(claim.batch.records)
        files: dict[int, Sequence[File]] = {}
        if (assigned := self._worker_files.assigned) or outcomes:
            for position, at in claim.open.items():
                own[at] = outcomes.get(position)
                if position in assigned:
                    files[at] = assigned[position]
        return Report(own, seconds, self._load_seconds if claim is self._first else None, files)

    def _try_to_emit(self, claim: _Claim) -> None:
        """It may run inside the predictor, which must not see our errors."""
        if self._error is None or time.monotonic() > claim.sent_at + _RETRY_WHEN_FULL:
            try:
                self._emit(claim)
            except DiskFull as error:
                self._error = error
            except Exception as error:
                self._abandon(error)

    def _emit(self, claim: _Claim) -> None:
        records, claim.sent_at, claim.deferring_since = claim.batch.records, time.monotonic(), None
        report = self._report(claim, claim.ended, claim.sent_at - claim.began)
        try:
            held = self._lease.queue.emit(self._lease.worker, claim.batch, claim.chunks, report)
        except Unavailable as error:  # The chunks may be there or not, so the batch must start again.
            raise LeaseLost(str(error)) from None
        self._error = None
        for position in claim.open if report.files else ():
            self._worker_files.assigned.pop(position, None)
        for position in claim.ended:
            del claim.open[position]
        # An answer that comes late may still list records that have ended, so only a count of all proves nothing lost.
        if not len(held) == len(claim.open) == len(records):
            self._withdraw(claim, [position for position, at in claim.open.items() if records[at].id not in held])
        claim.chunks, claim.ended = [], {}
        if not claim.open and claim is not self._first:
            self._hand_in(claim, {})

    def _hand_in(self, claim: _Claim, outcomes: Mapping[int, Outcome]) -> None:
        """The call's time is divided among its batches, so that the stage's busy time adds up."""
        before, self._counted_until = self._counted_until, time.monotonic()
        report = self._report(claim, outcomes, self._counted_until - before)
        cast(PipelinedQueue, self._lease.queue).hand_in(claim.batch, report)
        del self._claims[claim.batch.number]

    def _withdraw(self, claim: _Claim, positions: Iterable[int]) -> None:
        for position in positions:
            del claim.open[position]
            self._owners.pop(position, None)
            self.withdrawn.add(position)

    def _abandon(self, error: Exception) -> None:
        self._error = error
        for claim in self._claims.values():
            self._withdraw(claim, list(claim.open))


def _entry(batch: Batch, at: int) -> tuple[Record, bytes]:
    return batch.records[at], batch.params[at] if batch.params else b""
