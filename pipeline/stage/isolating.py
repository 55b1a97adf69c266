"""Runs a batch so that no input pays for another: a call that fails is split until the culprit runs alone."""

from collections.abc import Callable

from msgspec import Struct

from pipeline.core.records import Outcome
from pipeline.core.states import Cause, Code, Failure, Loss
from pipeline.core.values import Encoded
from pipeline.stage.calling import Call
from pipeline.stage.encoding import snapshot


class Verdict(Struct, gc=False):
    outcomes: list[Outcome]
    seconds: float = 0.0
    first_fault: Failure | None = None
    too_many: int | None = None
    """The smallest call of several inputs that ran out of memory."""
    loss: Loss | None = None
    """Why the worker must not go on."""


def isolate(count: int, call: Callable[[slice], Call], check_example: Callable[[], Failure | None]) -> Verdict:
    """`call` runs some of the batch from its original values. `check_example` tells whether the model still works."""
    verdict = Verdict([None] * count)
    groups = [slice(0, count)]
    culprits = 0
    unconfirmed: list[int] = []
    while groups:
        group = groups.pop()
        size = group.stop - group.start
        # Where most inputs fail, halving would only double the calls.
        hopeless = culprits > 1 and 2 * culprits >= group.start
        if size > 1 and (hopeless or (verdict.too_many and size > verdict.too_many // 2)):
            groups += _halves(group)
            continue
        made = call(group)
        verdict.seconds += made.seconds
        if (fault := made.fault) is None:
            # After a part of the batch come more calls, before anything is written.
            verdict.outcomes[group] = made.outcomes if size == count else map(_keep, made.outcomes)
            continue
        verdict.first_fault = verdict.first_fault or fault
        if size > 1:
            verdict.too_many = size if fault.code is Code.OUT_OF_MEMORY else verdict.too_many
            groups += _halves(group)
        elif fault.code is Code.OUT_OF_MEMORY:
            loss = Loss(Cause.OUT_OF_MEMORY, f"ran out of memory: {fault.message}")
            return _lose(verdict, loss, suspects=[group.start], innocent=unconfirmed)
        else:
            verdict.outcomes[group.start] = fault
            culprits += 1
            if fault.code is Code.PREDICTOR_ERROR:
                unconfirmed.append(group.start)
            # The example runs after the first culprit and after the last input, not after each of many.
            if culprits == 1 and not _confirm(verdict, unconfirmed, check_example):
                return verdict
    _confirm(verdict, unconfirmed, check_example)
    return verdict


def _keep(outcome: Encoded | Failure) -> Encoded | Failure:
    return outcome if isinstance(outcome, Failure) else snapshot(outcome)


def _halves(group: slice) -> list[slice]:
    middle = (group.start + group.stop) // 2
    return [slice(middle, group.stop), slice(group.start, middle)]


def _confirm(verdict: Verdict, unconfirmed: list[int], check_example: Callable[[], Failure | None]) -> bool:
    """An exception is the input's own fault only if the model still works afterwards."""
    if unconfirmed and (failure := check_example()):
        loss = Loss(Cause.CRASHED, f"could no longer run the example: {failure.message}")
        not_run = [position for position, outcome in enumerate(verdict.outcomes) if outcome is None]
        _lose(verdict, loss, suspects=unconfirmed + not_run, innocent=[])
        return False
    unconfirmed.clear()
    return True


def _lose(verdict: Verdict, loss: Loss, *, suspects: list[int], innocent: list[int]) -> Verdict:
    for position in suspects:
        verdict.outcomes[position] = loss
    for position in innocent:
        verdict.outcomes[position] = None
    verdict.loss = loss
    return verdict
