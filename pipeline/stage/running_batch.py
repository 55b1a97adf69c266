"""The `batch` that a generator is given, through which it takes in new inputs as it runs."""

import operator
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from msgspec import Struct

from pipeline.core.child_protocol.shared_status import SharedStatus
from pipeline.core.records import Record
from pipeline.core.states import Code, Delay, Failure
from pipeline.index.contract import DiskFull, Unavailable
from pipeline.stage.chunk_writer import ChunkWriter, Newcomer
from pipeline.stage.streaming import LiveInput, Stream


class Joinable(Protocol):
    def admit(self, limit: int | None = None) -> list[tuple[int, Any, dict[str, Any]]]: ...

    def cancelled(self) -> list[int]: ...


class NewcomerTerms(Struct, frozen=True):
    """The terms on which a call takes newcomers."""

    size: int
    timeout: float
    on_step: Callable[[], None]


def check_limit(limit: Any) -> None:
    if not hasattr(limit, "__index__") or limit < 0:
        raise ValueError(f"batch.admit takes the most inputs to add, a whole number from 0 up, but got {limit!r}")


class RunningBatch:
    def __init__(
        self,
        stream: Stream,
        writer: ChunkWriter | None,
        terms: NewcomerTerms | None,
        decode: Callable[[Record, bytes], tuple[Any, Any, list[Path]] | Failure | Delay],
        status: SharedStatus,
    ) -> None:
        """With no `terms`, as for the example or for half of a failed call, nobody joins."""
        self.inputs: list[Any] = []
        """The newcomers, if the stream keeps its originals."""
        self._stream = stream
        self._writer = writer
        self._terms = terms
        self._decode = decode
        self._status = status
        self._claimed: deque[Newcomer] = deque()
        self._overdue: list[int] = []
        self._clock, self._stepped_at = 0.0, time.monotonic()

    def admit(self, limit: int | None = None) -> list[tuple[int, Any, dict[str, Any]]]:
        """The index, value and params of each new input: enough to fill the batch, and at most `limit`."""
        stream, writer, terms = self._stream, self._writer, self._terms
        if limit is not None:
            check_limit(limit)
        if writer is None or terms is None or not stream.is_running:
            return []
        self._end_overdue(terms)
        room = max(0, terms.size - len(stream.live))
        room = room if limit is None else min(room, operator.index(limit))
        self._claimed += writer.admit(len(stream.live) + room)
        admitted: list[tuple[int, Any, dict[str, Any]]] = []
        while self._claimed and len(admitted) < room:
            position, record, params = self._claimed[0]
            try:
                decoded = None if position in writer.withdrawn else self._decode(record, params)
            except (DiskFull, Unavailable):
                break
            self._claimed.popleft()
            if isinstance(decoded, tuple):
                index = stream.add(LiveInput(record, position, self._clock, decoded[2]))
                admitted.append((index, decoded[0], decoded[1]))
            else:
                writer.end(position, decoded)
        if stream.originals:
            self.inputs += [value for _, value, _ in admitted]
        return admitted

    def cancelled(self) -> list[int]:
        """The indexes whose outputs nobody wants any more, after a cancel or a timeout. Each is given once."""
        stream, writer = self._stream, self._writer
        if writer is None:
            return []
        if self._terms is not None:
            self._end_overdue(self._terms)
        writer.look_for_cancels()
        gone = [index for index, one in stream.live.items() if one.position in writer.withdrawn]
        for index in gone:
            stream.end(index, None)
        gone, self._overdue = self._overdue + gone, []
        return gone

    def _end_overdue(self, terms: NewcomerTerms) -> None:
        """Each input has its own `timeout`, so the supervisor's bounds only the time from one step to the next."""
        live, now = self._stream.live, time.monotonic()
        if live:
            self._status.call_began_at = now
        # A very long step may be the machine's fault: it was frozen, or the index could not be written.
        self._clock += min(now - self._stepped_at, terms.timeout / 4)
        self._stepped_at = now
        terms.on_step()
        while live and self._clock - live[oldest := next(iter(live))].since > terms.timeout:
            message = f"the input was still running {terms.timeout:g} s after it joined a call, which is the timeout"
            self._stream.end(oldest, Failure(Code.STAGE_TIMEOUT, message))
            self._overdue.append(oldest)
