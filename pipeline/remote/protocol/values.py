"""Turns batches, reports and examples into messages and back. Large values go as attachments, without a copy."""

from collections.abc import Iterable, Sequence
from itertools import islice, repeat
from operator import attrgetter
from typing import Any

from msgspec import Struct

from pipeline.core.encoded_values import INLINE, Encoded, Pieces, Stored
from pipeline.core.file_references import File, base_name
from pipeline.core.records import (
    Batch,
    Chunk,
    DoneOutput,
    Example,
    ManyOutput,
    Outcome,
    Output,
    Record,
    Report,
    ToOutput,
)
from pipeline.core.states import Delay, Failure, Loss
from pipeline.core.text import encodable
from pipeline.remote.protocol import messages as wire
from pipeline.remote.protocol.frames import Buffer, ProtocolError

_DEEPEST = 64
_SENT_FIELDS: Any = attrgetter("id", "size", "flags", "parent", "value")


class ReceivedValue(Struct, frozen=True):
    """A stored value that came over the connection."""

    pieces: Pieces
    missing_reason: str = ""
    file: str = ""

    def load(self) -> Pieces:
        if self.missing_reason:
            raise OSError(self.missing_reason)
        return [memoryview(bytearray(piece)) for piece in self.pieces]


class Packer:
    """Collects one message's attachments."""

    def __init__(self) -> None:
        self.attachments: list[Buffer] = []

    def batch(self, batch: Batch, joins: int = 0, start_by: float | None = None) -> wire.PackedBatch:
        records = list(map(_SENT_FIELDS, batch.records))
        if not _are_inline([record.value for record in batch.records]):
            records = [(*fields, self._value(value)) for *fields, value in records]
        return wire.PackedBatch(
            batch.number,
            batch.claimed_at,
            batch.function,
            list(batch.params),
            records,
            batch.is_suspect,
            joins,
            start_by,
            dict(batch.traces) if batch.traces else None,
        )

    def report(self, report: Report) -> wire.PackedReport:
        files = {position: _named(own) for position, own in report.files.items()} if report.files else {}
        outcomes: list[Any] = list(report.outcomes)
        if not _are_inline(outcomes):
            outcomes = list(map(self._outcome, outcomes))
        return wire.PackedReport(outcomes, report.seconds, report.load_seconds, files, report.too_many)

    def emit(self, number: int, chunks: Sequence[Chunk], report: Report) -> wire.Emit:
        return wire.Emit(number, self.report(report), [(chunk.position, chunk.data) for chunk in chunks])

    def example(self, stage: int, example: Example, files: Sequence[File] = ()) -> wire.PackedExample:
        values = list(map(self._encoded, example.values))
        return wire.PackedExample(
            stage, values, example.params, example.code, example.sample, _named(files), example.origins
        )

    def _encoded(self, value: Encoded) -> bytes | wire.AttachedValue:
        if isinstance(value, bytes) and len(value) <= INLINE:
            return value
        pieces: Pieces = [value] if isinstance(value, bytes) else value
        self.attachments += pieces
        return wire.AttachedValue(len(pieces))

    def _stored(self, value: Stored) -> bytes | wire.AttachedValue | wire.MissingValue:
        try:
            return self._encoded(value if isinstance(value, bytes) else value.load())
        except OSError as error:
            return wire.MissingValue(str(error))

    def _value(self, value: Stored | tuple[Stored, ...]) -> wire.PackedValue:
        return wire.GatheredValue(list(map(self._stored, value))) if isinstance(value, tuple) else self._stored(value)

    def _output(self, output: Output) -> wire.PackedOutput:
        if isinstance(output, ManyOutput):
            return wire.SplitOutput(list(map(self._output, output.outputs)), output.readers)
        if isinstance(output, ToOutput):
            return wire.RoutedOutput(self._encoded(output.value), output.readers)
        return (
            wire.EarlyOutput(self._encoded(output.value)) if isinstance(output, DoneOutput) else self._encoded(output)
        )

    def _outcome(self, outcome: Outcome) -> wire.PackedOutcome:
        if isinstance(outcome, Failure):
            return wire.FailureOutcome(Failure(outcome.code, encodable(outcome.message), encodable(outcome.traceback)))
        if isinstance(outcome, Delay):
            return wire.DelayOutcome(outcome.after, encodable(outcome.cause))
        if isinstance(outcome, Loss):
            return wire.LossOutcome(outcome)
        return None if outcome is None else self._output(outcome)


class Unpacker:
    """Rebuilds the values of one message from its attachments. Its methods raise ProtocolError."""

    def __init__(self, attachments: Sequence[Buffer]) -> None:
        self._attachments = iter(attachments)

    def batch(self, work: wire.PackedBatch, stage: int) -> Batch:
        if not work.records:
            raise ProtocolError("a batch has no records")
        ids, sizes, flags, parents, values = zip(*work.records, strict=True)
        stored = values if {bytes}.issuperset(map(type, values)) else map(self._value, values)
        zero, blank = repeat(0), repeat(b"")  # A worker does not need the job, the priority or the times.
        records = list(map(Record, ids, zero, repeat(stage), zero, zero, zero, sizes, blank, stored, flags, parents))
        return Batch(
            work.number, work.claimed_at, records, work.function, work.params, work.is_suspect, (), work.traces
        )

    def report(self, packed: wire.PackedReport, records: int) -> Report:
        given = packed.outcomes or [None] * records
        if len(given) != records or max(packed.files, default=-1) >= records:
            raise ProtocolError(f"a report does not fit its batch of {records}")
        files = {position: files_of(own) for position, own in packed.files.items()}
        outcomes = [outcome if type(outcome) is bytes else self._outcome(outcome) for outcome in given]
        return Report(outcomes, packed.seconds, packed.load_seconds, files, packed.too_many)

    def example(self, message: wire.PackedExample) -> Example:
        return Example(
            list(map(self._encoded, message.values)), message.params, message.code, message.sample, message.origins
        )

    def _encoded(self, value: bytes | wire.AttachedValue) -> Encoded:
        if isinstance(value, bytes):
            return value
        pieces: Pieces = [memoryview(piece) for piece in islice(self._attachments, min(value.count, 2**31))]
        if len(pieces) != value.count or not pieces[0]:
            raise ProtocolError("a value lacks its attachments")
        return pieces

    def _stored(self, value: bytes | wire.AttachedValue | wire.MissingValue) -> Stored:
        if isinstance(value, wire.MissingValue):
            return ReceivedValue([], value.reason or "it is missing")
        return encoded if isinstance(encoded := self._encoded(value), bytes) else ReceivedValue(encoded)

    def _value(self, value: wire.PackedValue) -> Stored | tuple[Stored, ...]:
        return tuple(map(self._stored, value.parts)) if isinstance(value, wire.GatheredValue) else self._stored(value)

    def _output(self, output: wire.PackedOutput, depth: int = 0) -> Output:
        if depth > _DEEPEST:
            raise ProtocolError("parts are nested too deeply")
        if isinstance(output, wire.SplitOutput):
            return ManyOutput([self._output(part, depth + 1) for part in output.parts], output.readers)
        if isinstance(output, wire.RoutedOutput):
            return ToOutput(self._encoded(output.value), output.readers)
        return (
            DoneOutput(self._encoded(output.value)) if isinstance(output, wire.EarlyOutput) else self._encoded(output)
        )

    def _outcome(self, outcome: wire.PackedOutcome) -> Outcome:
        if outcome is None or isinstance(outcome, bytes):
            return outcome
        if isinstance(outcome, wire.FailureOutcome):
            return outcome.failure
        if isinstance(outcome, wire.DelayOutcome):
            return Delay(outcome.after, outcome.cause)
        return outcome.loss if isinstance(outcome, wire.LossOutcome) else self._output(outcome)


def _are_inline(values: Sequence[Any]) -> bool:
    return set(map(type, values)) == {bytes} and max(map(len, values)) <= INLINE


def files_of(pairs: Iterable[tuple[str, str]]) -> list[File]:
    return [File(key, base_name(name)) for key, name in pairs]


def _named(files: Iterable[File]) -> list[tuple[str, str]]:
    return [(file.key, file.name) for file in files]
