"""One call of a predictor: stored values in, encoded outputs or a fault out."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct

from pipeline.core.link import Pulse
from pipeline.core.states import Code, Failure
from pipeline.core.values import Encoded, Pieces, Stored
from pipeline.stage import encoding
from pipeline.stage.faults import describe, is_out_of_memory, own_traceback, release_memory
from pipeline.stage.loading import Predictor


class Call(Struct, frozen=True, gc=False):
    """Either each input has its outcome, or the call as a whole has a fault."""

    seconds: float
    outcomes: Sequence[Encoded | Failure] = ()
    fault: Failure | None = None


class Caller:
    def __init__(self, predictor: Predictor, stage: str, pulse: Pulse, *, is_last: bool) -> None:
        self._predictor = predictor
        self._stage = stage
        self._pulse = pulse
        self._encode: Callable[[object], Encoded] = encoding.for_caller if is_last else encoding.for_next_stage

    def call(self, values: Sequence[Stored | Pieces], batch_size: int) -> Call:
        # Decoding and encoding can run the user's code too, so they are under its timeout and its blame.
        self._pulse.begin_call(len(values))
        cpu = time.process_time()
        call = self._call(values, batch_size)
        if call.fault is not None and call.fault.code is Code.OUT_OF_MEMORY:
            release_memory()
        self._pulse.end_call(time.process_time() - cpu)
        return call

    def _call(self, values: Sequence[Stored | Pieces], batch_size: int) -> Call:
        try:
            inputs = list(map(encoding.decode, values))
        except Exception as error:
            return Call(0.0, fault=_failure(Code.BAD_INPUT, error, "its stored value cannot be read: "))
        began = time.perf_counter()
        try:
            returned = self._predictor(inputs, batch_size)
        except SystemExit:
            raise
        except BaseException as error:
            return Call(time.perf_counter() - began, fault=_failure(Code.PREDICTOR_ERROR, error))
        seconds = time.perf_counter() - began
        outputs = _as_list(returned)
        if outputs is None or len(outputs) != len(values):
            came = f"a value of type {type(returned).__name__}" if outputs is None else _count(len(outputs), "output")
            message = (
                f"{self._stage}.py returned {came} for {_count(len(values), 'input')}; "
                "return a list with one output for each input, in order."
            )
            return Call(seconds, fault=Failure(Code.BAD_OUTPUT, message))
        outcomes = list(map(self._outcome, outputs))
        for outcome in outcomes:
            if type(outcome) is Failure and outcome.code is Code.OUT_OF_MEMORY:
                return Call(seconds, fault=outcome)
        return Call(seconds, outcomes)

    def _outcome(self, output: object) -> Encoded | Failure:
        if isinstance(output, BaseException):
            return _failure(Code.PREDICTOR_ERROR, output)
        try:
            return self._encode(output)
        except Exception as error:
            opening = f"{self._stage}.py returned a value of type {type(output).__name__} that cannot be passed on: "
            return _failure(Code.BAD_OUTPUT, error, opening)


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


def _failure(code: Code, error: BaseException, opening: str = "") -> Failure:
    code = Code.OUT_OF_MEMORY if is_out_of_memory(error) else code
    return Failure(code, opening + describe(error), own_traceback(error))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
