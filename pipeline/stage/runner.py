"""A loaded stage: its predictor, what it has learnt of the predictor's costs, and its example."""

import sys
import time
from collections.abc import Sequence

from pipeline.core.records import Record
from pipeline.core.states import Code, Failure
from pipeline.core.values import Encoded, length
from pipeline.stage.batching.batcher import Batcher
from pipeline.stage.batching.tuning import tune
from pipeline.stage.calling import Call, Caller
from pipeline.stage.isolating import Verdict, isolate

_TRACEBACKS_AT_ONCE = 10.0
_TRACEBACKS_A_SECOND = 1.0


class Runner:
    def __init__(self, caller: Caller, batcher: Batcher) -> None:
        self.batcher = batcher
        self._caller = caller
        self._example: list[Encoded] = []
        """Those of the example's inputs that are known to succeed."""
        self._may_log = _TRACEBACKS_AT_ONCE
        self._logged_at = 0.0
        self._unlogged = 0

    def run(self, records: Sequence[Record]) -> Verdict:
        batch_size = self.batcher.batch_size

        def call(group: slice) -> Call:
            made = self._caller.call([record.value for record in records[group]], batch_size)
            outputs = [outcome for outcome in made.outcomes if not isinstance(outcome, Failure)]
            # An input that the predictor turned away says nothing of what one costs.
            if len(outputs) == group.stop - group.start:
                sizes = [record.size for record in records[group]]
                self.batcher.observe(sizes, made.seconds, sum(map(length, outputs)), time.monotonic())
            return made

        return self._conclude(isolate(len(records), call, self._check_example))

    def warm_up(self, example: Sequence[Encoded], fixed_size: int | None) -> Verdict:
        """Runs the first of the example in one call: at least two inputs if allowed, so that a miscount shows."""
        values = [*example, *example][: min(self.batcher.limit, max(2, len(example)))]
        size = fixed_size or len(values)
        verdict = isolate(len(values), lambda group: self._caller.call(values[group], size), lambda: None)
        pairs = zip(values, verdict.outcomes, strict=True)
        self._example = [value for value, outcome in pairs if isinstance(outcome, bytes | list)]
        return self._conclude(verdict)

    def tune(self, fixed_size: int | None) -> int | None:
        """Returns the size of a call that has left the model unable to run the example, if one has."""
        failed_size = 0

        def call(positions: Sequence[int]) -> float | None:
            nonlocal failed_size
            made = self._caller.call([self._example[at] for at in positions], fixed_size or len(positions))
            if made.fault is not None and made.fault.code is Code.OUT_OF_MEMORY:
                self.batcher.lower_ceiling(len(positions))
            failed_size = len(positions) if made.fault else 0
            return None if made.fault else made.seconds

        if self._example:
            tune(call, list(map(length, self._example)), self.batcher)
        return failed_size if failed_size > 1 and self._check_example() else None

    def _check_example(self) -> Failure | None:
        if not self._example:
            return None
        made = self._caller.call(self._example[:1], self.batcher.batch_size)
        return made.fault or (made.outcomes[0] if isinstance(made.outcomes[0], Failure) else None)

    def _conclude(self, verdict: Verdict) -> Verdict:
        # If one input ran out of memory alone, the size of the batch was not to blame.
        if verdict.too_many and verdict.loss is None:
            self.batcher.lower_ceiling(verdict.too_many)
            print(f"{verdict.too_many} inputs at once ran out of memory; batches are smaller now", file=sys.stderr)
        failures = [outcome for outcome in verdict.outcomes if isinstance(outcome, Failure)]
        if verdict.first_fault and not failures and not verdict.too_many:
            self._log(verdict.first_fault, "a call failed")
        for failure in failures:
            self._log(failure, "an input failed")
        return verdict

    def _log(self, failure: Failure, opening: str) -> None:
        """A stage that fails everything must not spend its time, and the disk, on saying so."""
        now = time.monotonic()
        self._may_log = min(_TRACEBACKS_AT_ONCE, self._may_log + (now - self._logged_at) * _TRACEBACKS_A_SECOND)
        self._logged_at = now
        if self._may_log < 1:
            self._unlogged += 1
            return
        skipped = f" (and {self._unlogged} failures were not logged)" if self._unlogged else ""
        self._may_log, self._unlogged = self._may_log - 1, 0
        details = failure.traceback if "\n" in failure.traceback else failure.message
        print(f"{opening} with {failure.code}{skipped}: {details}", file=sys.stderr)
