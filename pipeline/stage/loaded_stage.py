"""A loaded stage: its predictor, what it has learnt of the predictor's costs, and its example."""

import copy
import sys
import time
from collections.abc import Callable, Collection, Sequence
from difflib import get_close_matches
from itertools import islice

from msgspec.structs import replace

from pipeline.core.child_protocol.link import Link
from pipeline.core.child_protocol.shared_status import SharedStatus
from pipeline.core.child_protocol.specs import WorkerSpec
from pipeline.core.encoded_values import Encoded, decode_portable, length, lengths
from pipeline.core.graph import INPUT, Graph
from pipeline.core.log_throttle import LogThrottle
from pipeline.core.predictor_api import notice
from pipeline.core.records import Batch, Example, Record, is_output, leaves
from pipeline.core.states import Cause, Code, Delay, Failure, Loss
from pipeline.stage.batching.function_batchers import Batchers
from pipeline.stage.batching.initial_tuning import tune
from pipeline.stage.batching.memory_ceiling import largest_that_fits
from pipeline.stage.call_pacing import CallPacer
from pipeline.stage.failure_isolation import BatchResult, isolate
from pipeline.stage.invoker import Call, GetChunkWriter, Invoker
from pipeline.stage.json_schemas import schemas_of
from pipeline.stage.output_encoding import Encoder
from pipeline.stage.predictor_import import Model
from pipeline.stage.running_batch import NewcomerTerms
from pipeline.stage.upstream_health import Upstream
from pipeline.stage.validation import validators_of
from pipeline.stage.worker_files import WorkerFiles

_TRACEBACKS_AT_ONCE = 10
_SECONDS_A_TRACEBACK = 1.0
_NOT_RUN = frozenset({Failure, Delay})
_PAID_EXAMPLES = 2
_LONGEST_EXAMPLE_WAIT = 5.0
"""A call on the example is left out if `rate_limit` or a `Retry` would hold it for longer."""
_WARM_UP_TRIES = 3


class LoadedStage:
    def __init__(
        self,
        spec: WorkerSpec,
        model: Model,
        worker_files: WorkerFiles,
        link: Link,
        upstream: Upstream,
        pacer: CallPacer,
    ) -> None:
        config = spec.stage_config
        self._spec = spec
        self._link = link
        self.model = model
        self.schemas = schemas_of(
            model.callables, is_first=spec.stage == 0, is_last=spec.stage == len(spec.config.stages) - 1
        )
        self.batchers = Batchers(config, spec.stage, spec.profile)
        functions = model.callables if config.validate else {}
        reads_callers = Graph(spec.config.stages).sources[spec.stage] == (INPUT,)
        self._validators = validators_of(model.stage, functions, reads_callers=reads_callers)
        self._equip(worker_files, link.shared_status)
        self._timeout = config.timeout
        self._upstream = upstream
        self._pacer = pacer if config.rate_limit else None
        self._fixed_size = config.batch_size
        self._unseen = set(config.batch_by)
        """The params in `batch_by` that no job has had."""
        self._example = Example()
        """Those of the example's inputs that are known to succeed."""
        self._logging = LogThrottle(_TRACEBACKS_AT_ONCE, _SECONDS_A_TRACEBACK)

    def for_another_call(self, worker_files: WorkerFiles, status: SharedStatus) -> "LoadedStage":
        """The same stage, with its own of what calls that run at once cannot share."""
        other = copy.copy(self)
        other._equip(worker_files, status)
        return other

    def run(
        self, batch: Batch, chunk_writer: GetChunkWriter, on_step: Callable[[], None], *, learns: bool
    ) -> BatchResult:
        batcher, admits, size = self.batchers.of(batch.function), batch.function in self.model.admitting, 0
        batch_size = max(batcher.limit if admits else batcher.batch_size, len(batch.records))
        if self._unseen and any(batch.params):
            self._check_batch_by(decode_portable(max(batch.params, key=len)))

        def call(group: Sequence[int]) -> Call:
            nonlocal size
            if made_already:
                return made_already.pop()
            is_paid = len(group) == len(batch.records) and not admits
            if not is_paid and self._pacer and not self._pacer.wait_for_turn(len(group)):
                return Call(0.0)
            made = self._invoker.call(batch, group, batch_size, chunk_writer)
            # An input that the predictor turned away, or never saw, says nothing of what one costs.
            if learns and made.seconds and not made.fault and _NOT_RUN.isdisjoint(map(type, made.outcomes)):
                sizes, output_bytes = [batch.records[at].size for at in group], sum(lengths(leaves(made.outcomes)))
                size += sum(sizes) + output_bytes
                with self.batchers.lock:
                    batcher.observe(sizes, made.seconds, output_bytes, time.monotonic())
            return made

        made_already = []
        if admits:
            terms = None if batch.is_suspect else NewcomerTerms(batch_size, self._timeout, on_step)
            first = self._invoker.call(batch, range(len(batch.records)), batch_size, chunk_writer, terms)
            made_already.append(first)
            if not first.outcomes and chunk_writer().has_joined:
                # Any input that was still running may be the cause. Several go straight to their halves.
                batch = chunk_writer().regroup()
                made_already = [replace(first, ended={})] if len(batch.records) > 1 else []
        result = isolate(len(batch.records), call, self._check_health) if batch.records else BatchResult([])
        result.size = size
        if self._upstream.exists:
            self._blame_upstream(result)
        self._link.shared_status.batches += result.loss is None
        return self._conclude(result, batch.function)

    def finalize(self, batch: Batch, result: BatchResult, committed: Collection[int] | None) -> None:
        """`committed` are the ids of the records whose outcomes were kept, unless newcomers have joined them."""
        kept = set(committed or ())
        for group, values in result.to_finalize:
            if committed is None or any(batch.records[at].id in kept for at in group):
                self._invoker.finalize(*values)

    def warm_up(self, example: Example) -> BatchResult:
        """Runs the first of the example in one call: at least two inputs if allowed, so that a miscount shows."""
        wanted = _PAID_EXAMPLES if self._pacer else max(2, len(example.values))
        values = [*example.values, *example.values][: min(self.batchers.default.limit, wanted)]
        self._example, size = Example(values, example.params), self._fixed_size or len(values)
        for tries in range(1, _WARM_UP_TRIES + 1):
            result = isolate(len(values), lambda group: self._call_on_example(group, size), lambda: None)
            pauses = [outcome.pause(tries, 0.0) for outcome in result.outcomes if isinstance(outcome, Delay)]
            if len(pauses) < len(values) or max(pauses) > _LONGEST_EXAMPLE_WAIT or tries == _WARM_UP_TRIES:
                break
            time.sleep(max(pauses))
        pairs = zip(values, result.outcomes, strict=True)
        self._example = Example([value for value, outcome in pairs if is_output(outcome)], example.params)
        return self._conclude(result, "")

    def tune(self) -> int | None:
        """Returns the size of a call that has left the model unable to run the example, if one has."""
        batcher, failed_size = self.batchers.default, 0

        def call(positions: Sequence[int]) -> float | None:
            nonlocal failed_size
            made = self._call_on_example(positions, self._fixed_size or len(positions))
            if made.fault is not None and made.fault.code is Code.OUT_OF_MEMORY:
                batcher.lower_ceiling(len(positions))
            failed_size = len(positions) if made.fault else 0
            return made.seconds if made.outcomes and Delay not in map(type, made.outcomes) else None

        if self._example.values:
            tune(call, list(map(length, self._example.values)), batcher)
        return failed_size if failed_size > 1 and self._check_example() else None

    def probe(self, most: int) -> tuple[int, int | None]:
        """The largest call that fits in memory, which becomes the ceiling; and, as from `tune`, a fatal one."""
        values = self._example.values
        fatal: int | None = None
        longest = max(range(len(values)), key=lambda at: length(values[at]))

        def fits(size: int) -> bool:
            nonlocal fatal
            if fatal:
                return False
            with self.worker_files.set_aside():
                has_failed = self._call_on_example([longest] * size, size).fault is not None
            if has_failed and self._check_example():
                fatal = size
            return not has_failed

        if (largest := largest_that_fits(fits, most)) < most:
            self.batchers.default.lower_ceiling(2 * largest)
        return largest, fatal

    def _equip(self, worker_files: WorkerFiles, status: SharedStatus) -> None:
        spec, model = self._spec, self.model
        encoder = Encoder(Graph(spec.config.stages), spec.stage, worker_files, most_parts=spec.config.limits.parts)
        self.worker_files = worker_files
        self._invoker = Invoker(
            model, encoder, worker_files, self._link, status, self._validators, gathers=spec.stage_config.gather
        )

    def _check_health(self) -> Failure | None:
        return Failure(Code.PREDICTOR_ERROR, "") if self._upstream.is_down() else self._check_example()

    def _blame_upstream(self, result: BatchResult) -> None:
        """An upstream that is down counts as a crash, since an input may have caused that, but the worker stays."""
        upstream, outcomes = self._upstream, result.outcomes
        if Failure not in map(type, outcomes) and result.loss is None:
            return
        if result.loss and result.loss.cause is Cause.OUT_OF_MEMORY:
            return
        if upstream.trouble or upstream.is_down():
            loss, result.loss = Loss(Cause.CRASHED, f"found its service down: {upstream.trouble}"), None
            for position, outcome in enumerate(outcomes):
                if isinstance(outcome, Loss) or (isinstance(outcome, Failure) and outcome.code is Code.PREDICTOR_ERROR):
                    outcomes[position] = loss

    def _check_batch_by(self, params: Collection[str]) -> None:
        """A misspelt `batch_by` would let a batch mix what it must not, and nothing else would show it."""
        self._unseen.difference_update(params)
        for name in list(self._unseen):
            if near := get_close_matches(name, [given[:100] for given in islice(params, 100)], 1, 0.7):
                self._unseen.discard(name)
                notice(f"batch_by names {name!r}, which no job has had, but one has the param {near[0]!r}")

    def _call_on_example(self, positions: Sequence[int], batch_size: int) -> Call:
        if self._pacer and not self._pacer.wait_for_turn(len(positions), _LONGEST_EXAMPLE_WAIT):
            return Call(0.0)
        batch = _as_batch([self._example.values[at] for at in positions], self._example.params)
        return self._invoker.call(batch, range(len(positions)), batch_size, None)

    def _check_example(self) -> Failure | None:
        if not self._example.values:
            return None
        with self.worker_files.set_aside():
            made = self._call_on_example([0], self.batchers.default.batch_size)
        if made.fault and made.fault.code is Code.BAD_INPUT:
            return None  # Newer code has replaced the example's files.
        return made.fault or next((outcome for outcome in made.outcomes if isinstance(outcome, Failure)), None)

    def _conclude(self, result: BatchResult, function: str) -> BatchResult:
        if result.first_fault is None and Failure not in map(type, result.outcomes):
            return result
        # If one input ran out of memory alone, the size of the batch was not to blame.
        if result.too_many and result.loss is None:
            with self.batchers.lock:
                self.batchers.of(function).lower_ceiling(result.too_many)
            print(f"{result.too_many} inputs at once ran out of memory; batches are smaller now", file=sys.stderr)
        failures = [outcome for outcome in result.outcomes if isinstance(outcome, Failure)]
        if result.first_fault and not failures and not result.too_many:
            self._log(result.first_fault, "a call failed")
        for failure in failures:
            if failure.code is not Code.INVALID_INPUT:  # Callers' mistakes must not crowd out the stage's own.
                self._log(failure, "an input failed")
        return result

    def _log(self, failure: Failure, opening: str) -> None:
        """A stage that fails everything must not spend its time, and the disk, on saying so."""
        if (unlogged := self._logging.take(time.monotonic())) is None:
            return
        skipped = f" (and {unlogged} failures were not logged)" if unlogged else ""
        details = failure.traceback if "\n" in failure.traceback else failure.message
        # One write, or the supervisor could read the last line apart from the rest.
        sys.stderr.write(f"{opening} with {failure.code}{skipped}: {details}\n")


def _as_batch(values: Sequence[Encoded], params: bytes) -> Batch:
    records = [Record(0, 0, 0, 0, 0.0, 0.0, length(value), b"", value) for value in values]  # type: ignore[arg-type]
    return Batch(0, 0.0, records, params=[params] * len(values))
