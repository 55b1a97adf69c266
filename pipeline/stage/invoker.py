"""Makes one call of a predictor: it decodes the inputs, and returns encoded outputs or a fault."""

import inspect
import sys
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from pipeline.core.child_protocol.link import Link
from pipeline.core.child_protocol.shared_status import SharedStatus
from pipeline.core.encoded_values import FILE_AS_TEXT, decode_portable
from pipeline.core.event_loop import Overdue, run_async
from pipeline.core.predictor_api import Retry, notice
from pipeline.core.records import Batch, Outcome, Record
from pipeline.core.states import Code, Delay, Failure, Flag
from pipeline.index.contract import DiskFull, Unavailable
from pipeline.stage import encoding
from pipeline.stage.chunk_writer import ChunkWriter
from pipeline.stage.out_of_memory import release_memory
from pipeline.stage.output_encoding import Encoder
from pipeline.stage.predictor_errors import delay_of, failure_of, own_traceback
from pipeline.stage.predictor_import import Model
from pipeline.stage.running_batch import NewcomerTerms, RunningBatch
from pipeline.stage.stop_check import StopCheck
from pipeline.stage.streaming import Stream
from pipeline.stage.validation import Validator
from pipeline.stage.worker_files import WorkerFiles, remove

_PAUSE_WHEN_FULL = 1.0

GetChunkWriter: TypeAlias = Callable[[], ChunkWriter]
"""Gives the batch's chunk writer, which is made only for a generator or a batch that is split."""


class Call(Struct, frozen=True):
    """Either each input has its outcome, or the call as a whole has a fault or must wait for the disk or the index."""

    seconds: float
    outcomes: Sequence[Outcome] = ()
    fault: Failure | None = None
    ended: Mapping[int, Outcome] = {}
    """By index in the call, the inputs that a generator had ended before it stopped."""
    storage_error: str = ""
    """Why its files could not be stored or read."""
    values: tuple[list[Any], Sequence[object]] | None = None
    """The inputs and the outputs themselves, if the stage has a `finalize`."""


class Invoker:
    def __init__(
        self,
        model: Model,
        encoder: Encoder,
        worker_files: WorkerFiles,
        link: Link,
        status: SharedStatus,
        validators: Mapping[str, Validator],
        *,
        gathers: bool,
    ) -> None:
        self._model = model
        self._encoder = encoder
        self._worker_files = worker_files
        self._shared_status = status
        self._overlaps = status is not link.shared_status
        # Reading it costs more with every thread, so a pool reads it for all its calls together.
        self._cpu_clock: Callable[[], float] = float if self._overlaps else time.process_time
        self._stop = StopCheck(link, status)
        self._validators = validators
        self._gathers = gathers
        self._paused_in: int | None = None

    def call(
        self,
        batch: Batch,
        group: Sequence[int],
        batch_size: int,
        chunk_writer: GetChunkWriter | None,
        terms: NewcomerTerms | None = None,
    ) -> Call:
        """Runs the records at those positions. Without `chunk_writer`, chunks go nowhere."""
        # Decoding and encoding can run the user's code too, so they are under its timeout and its blame.
        self._shared_status.begin_call(len(group))
        cpu, checkpoint = self._cpu_clock(), self._worker_files.checkpoint
        try:
            call = self._call(batch, group, batch_size, chunk_writer, terms)
        except (DiskFull, Unavailable) as error:
            call = Call(0.0, storage_error=str(error))
        # A call of several that fails as a whole blames nobody yet: it is made again in halves.
        if (call.fault and len(group) == 1) or Failure in map(type, call.outcomes):
            self._stop.before_blame()
            if self._worker_files.has_lost_copies():
                notice(lost := "scratch/ was removed from the state folder during a call")
                call = Call(0.0, ended=call.ended, storage_error=lost)
        if not call.outcomes:
            unfinished = [position for index, position in enumerate(group) if index not in call.ended]
            self._worker_files.roll_back(checkpoint, unfinished)
        if call.fault is not None and call.fault.code is Code.OUT_OF_MEMORY:
            release_memory()
        self._shared_status.end_call(self._cpu_clock() - cpu)
        if call.storage_error and len(group) == 1 and batch.number != self._paused_in:
            self._paused_in = batch.number
            print(
                f"a call will be made again, when its files can be stored and read: {call.storage_error}",
                file=sys.stderr,
            )
            time.sleep(_PAUSE_WHEN_FULL)
        return call

    def finalize(self, inputs: list[Any], outputs: Sequence[object]) -> None:
        self._shared_status.begin_call(0)
        cpu = time.process_time()
        try:
            self._model.finalize(inputs, outputs)
        except SystemExit:
            raise
        except BaseException as error:
            sys.stderr.write(f"finalize failed: {own_traceback(error)}\n")
        self._shared_status.end_call(time.process_time() - cpu)

    def _call(
        self,
        batch: Batch,
        group: Sequence[int],
        batch_size: int,
        chunk_writer: GetChunkWriter | None,
        terms: NewcomerTerms | None,
    ) -> Call:
        records = batch.records
        if len(group) < len(records):
            records = [records[at] for at in group]
            if chunk_writer:  # This time the predictor may return a list, or raise before it yields.
                chunk_writer().void(group)
        validator, converted = self._validators.get(batch.function), None
        try:
            if is_closing := records[0].flags and records[0].flags & Flag.CLOSING:
                inputs = encoding.decode_all([record.value for record in records], self._worker_files)
            else:
                if validator and not validator.takes_files:
                    converted = validator.convert_all(self._decode(records), lambda: _params(batch, group))
                # If one did not fit, all are decoded again, since a class's own checks may have changed the others.
                inputs, params = converted or (self._decode(records), lambda: _params(batch, group))
        except (DiskFull, Unavailable):
            raise
        except Exception as error:
            return Call(0.0, fault=_unreadable(error))
        if is_closing:
            return self._conclude(0.0, records, group, inputs, None)
        if converted or not validator:
            return self._run(batch, batch_size, chunk_writer, terms, records, group, inputs, params)
        each = list(map(validator.convert, inputs, params(), map(_is_file_as_text, records)))
        fitting = {index: one for index, one in enumerate(each) if isinstance(one, tuple)}
        refused: dict[int, Outcome] = {index: one for index, one in enumerate(each) if not isinstance(one, tuple)}
        if not fitting:
            return Call(0.0, list(refused.values()))
        if chunk_writer and self._model.streams:  # The call may go on for days.
            for index, outcome in refused.items():
                chunk_writer().end(group[index], outcome)
        records, group = [records[index] for index in fitting], [group[index] for index in fitting]
        inputs, own_params = map(list, zip(*fitting.values(), strict=True))
        made = self._run(batch, batch_size, chunk_writer, terms, records, group, inputs, lambda: own_params)
        return _with_refused(made, list(fitting), refused)

    def _decode(self, records: Sequence[Record]) -> list[Any]:
        inputs = encoding.decode_all([record.value for record in records], self._worker_files)
        if self._gathers:
            return [v if type(r.value) is tuple else [v] for r, v in zip(records, inputs, strict=True)]
        return inputs

    def _run(
        self,
        batch: Batch,
        batch_size: int,
        chunk_writer: GetChunkWriter | None,
        terms: NewcomerTerms | None,
        records: Sequence[Record],
        group: Sequence[int],
        inputs: list[Any],
        params: Callable[[], object],
    ) -> Call:
        model, stream, running = self._model, None, None
        given = list(inputs) if model.has_finalize else None
        if batch.function in model.admitting:
            stream = self._stream(records, group, writer := chunk_writer() if chunk_writer else None)
            running = RunningBatch(
                stream,
                writer,
                terms,
                partial(self._decode_newcomer, self._validators.get(batch.function)),
                self._shared_status,
            )
        began = time.perf_counter()
        try:
            call = model.start if self._overlaps else model.call
            returned = call(batch.function, inputs, batch_size, params, running)
            if self._overlaps and inspect.isawaitable(returned):
                returned = run_async(self._conclude_on_loop(returned, began, records, group, given))
                if type(returned) is Call:
                    return returned
            if type(returned) is not list and (inspect.isgenerator(returned) or inspect.isasyncgen(returned)):
                stream = stream or self._stream(records, group, chunk_writer() if chunk_writer else None)
                stream.run(returned)
            elif type(returned) is Retry:
                raise returned
            else:
                stream = None
        except SystemExit:
            raise
        except BaseException as error:
            seconds, ended = time.perf_counter() - began, stream.ended if stream else {}
            if delay := delay_of(error):
                return Call(seconds, stream.outcomes(delay) if stream else [delay] * len(group), ended=ended)
            if isinstance(error, Overdue):
                return Call(seconds, fault=Failure(Code.STAGE_TIMEOUT, f"{error}, and was cancelled"), ended=ended)
            return Call(seconds, fault=failure_of(Code.PREDICTOR_ERROR, error), ended=ended)
        seconds = time.perf_counter() - began
        if stream is not None:
            return _conclude_stream(seconds, stream, given + running.inputs if given and running else given)
        return self._conclude_list(seconds, records, group, returned, given)

    async def _conclude_on_loop(
        self,
        call: Awaitable[object],
        began: float,
        records: Sequence[Record],
        group: Sequence[int],
        given: list[Any] | None,
    ) -> object:
        """Copies the outputs before another task can run, since that may write to the same buffer or file."""
        returned = await call
        if inspect.isgenerator(returned) or inspect.isasyncgen(returned) or type(returned) is Retry:
            return returned
        try:
            made = self._conclude_list(time.perf_counter() - began, records, group, returned, given)
        except (DiskFull, Unavailable) as error:
            return Call(0.0, storage_error=str(error))
        return replace(made, outcomes=list(map(encoding.snapshot, made.outcomes)))

    def _conclude_list(
        self, seconds: float, records: Sequence[Record], group: Sequence[int], returned: object, given: list[Any] | None
    ) -> Call:
        outputs = _as_list(returned)
        if outputs is None or len(outputs) != len(group):
            came = f"a value of type {type(returned).__name__}" if outputs is None else _count(len(outputs), "output")
            message = (
                f"{self._model.stage}.py returned {came} for {_count(len(group), 'input')}; "
                "return a list with one output for each input, in order."
            )
            return Call(seconds, fault=Failure(Code.BAD_OUTPUT, message))
        return self._conclude(seconds, records, group, outputs, given)

    def _stream(self, records: Sequence[Record], group: Sequence[int], writer: ChunkWriter | None) -> Stream:
        return Stream(records, group, self._encoder, writer, self._stop, keeps_originals=self._model.has_finalize)

    def _decode_newcomer(
        self, validator: Validator | None, record: Record, encoded_params: bytes
    ) -> tuple[Any, Any, list[Path]] | Failure | Delay:
        """Its value, its params, and the folders to remove when it ends."""
        worker_files = self._worker_files
        worker_files.forget_sent()
        checkpoint = worker_files.checkpoint
        try:
            value = encoding.decode(record.value, worker_files)
        except (DiskFull, Unavailable):
            raise
        except Exception as error:
            return _unreadable(error)
        lent = [] if self._model.has_finalize else worker_files.lent_since(checkpoint)
        value = [value] if self._gathers and not record.flags & Flag.GATHERED else value
        params = decode_portable(encoded_params) if encoded_params else {}
        converted = validator.convert(value, params, _is_file_as_text(record)) if validator else (value, params)
        if isinstance(converted, tuple):
            return *converted, lent
        remove(lent)
        return converted

    def _conclude(
        self,
        seconds: float,
        records: Sequence[Record],
        group: Sequence[int],
        outputs: Sequence[object],
        inputs: list[Any] | None,
    ) -> Call:
        outcomes = self._encoder.outcomes(outputs, records, group)
        if self._worker_files.assigned and (name := self._worker_files.shared_name(group)):
            # One input's file may have overwritten another's. Split up, each gets its own.
            message = f"{self._model.stage}.py returned the file {name!r} for several inputs; give each its own path."
            return Call(seconds, fault=Failure(Code.BAD_OUTPUT, message))
        return _with_outcomes(seconds, outcomes, {}, inputs, outputs)


def _conclude_stream(seconds: float, stream: Stream, inputs: list[Any] | None) -> Call:
    if isinstance(stream.fault, Failure):
        return Call(seconds, fault=stream.fault, ended=stream.ended)
    try:
        if stream.fault is not None:
            raise stream.fault
        return _with_outcomes(seconds, stream.outcomes(), stream.ended, inputs, stream.originals)
    except DiskFull as error:
        return Call(0.0, ended=stream.ended, storage_error=str(error))


def _is_file_as_text(record: Record) -> bool:
    values = record.value if type(record.value) is tuple else [record.value]
    return any(type(value) is bytes and value.startswith(FILE_AS_TEXT) for value in values)


def _with_refused(made: Call, fitting: Sequence[int], refused: dict[int, Outcome]) -> Call:
    """Makes a call of the inputs at the indexes `fitting` into a call of all."""
    ended = refused | {fitting[index]: outcome for index, outcome in made.ended.items()}
    outcomes = refused | dict(zip(fitting, made.outcomes, strict=True)) if made.outcomes else {}
    return replace(made, outcomes=[outcomes[index] for index in range(len(outcomes))], ended=ended)


def _unreadable(error: Exception) -> Failure:
    if isinstance(error, FileNotFoundError):
        notice(f"an input cannot run: {error}. Unless its job was just cancelled, look for what removes files")
    return failure_of(Code.BAD_INPUT, error, "its stored value cannot be read: ")


def _with_outcomes(
    seconds: float,
    outcomes: Sequence[Outcome],
    ended: Mapping[int, Outcome],
    inputs: list[Any] | None,
    outputs: Sequence[object],
) -> Call:
    for outcome in outcomes if Failure in map(type, outcomes) else ():
        if type(outcome) is Failure and outcome.code is Code.OUT_OF_MEMORY:
            return Call(seconds, fault=outcome, ended=ended)
    return Call(seconds, outcomes, ended=ended, values=None if inputs is None else (inputs, outputs))


def _params(batch: Batch, group: Sequence[int]) -> list[dict[str, Any]]:
    encoded = [batch.params[at] if batch.params else b"" for at in group]
    return [decode_portable(params) if params else {} for params in encoded]


def _as_list(returned: Any) -> Sequence[object] | None:
    if isinstance(returned, list | tuple):
        return returned
    # Going through a data frame gives its column names, not its rows.
    if hasattr(returned, "shape") and not hasattr(returned, "columns"):
        try:
            return list(returned)
        except Exception:
            return None
    return None


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
