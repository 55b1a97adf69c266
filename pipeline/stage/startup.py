"""Takes a new worker from its start to being ready: it loads, warms up on the example, and measures batch sizes."""

import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from pipeline.core.child_protocol.events import Ready
from pipeline.core.child_protocol.link import Link
from pipeline.core.child_protocol.specs import WorkerSpec
from pipeline.core.code_versions import digest_of
from pipeline.core.encoded_values import MSGPACK, Encoded, decode_portable
from pipeline.core.errors import SetupError
from pipeline.core.file_references import LINK
from pipeline.core.graph import Graph
from pipeline.core.jobs import Sample
from pipeline.core.records import Example, Outcome, is_output
from pipeline.core.states import Delay, Failure
from pipeline.core.text import encodable
from pipeline.stage import encoding
from pipeline.stage.call_pacing import CallPacer
from pipeline.stage.debugged_stage import DebuggedStage
from pipeline.stage.example_flow import MOST_VALUES, ExampleFlow
from pipeline.stage.lease import Lease
from pipeline.stage.loaded_stage import LoadedStage
from pipeline.stage.predictor_errors import describe
from pipeline.stage.predictor_import import Model, load_example
from pipeline.stage.previews import preview_of
from pipeline.stage.upstream_health import Upstream
from pipeline.stage.worker_files import WorkerFiles

_LONGEST_SAMPLE = 2000
_LONGEST_SHOWN = 100_000


class Startup:
    def __init__(self, spec: WorkerSpec, lease: Lease, worker_files: WorkerFiles, link: Link) -> None:
        self._spec = spec
        self._queue = lease.queue
        self._lease = lease
        self._worker_files = worker_files
        self._link = link
        self._name = spec.stage_name
        self._digest = digest_of(spec.sources)

    def start(self, upstream: Upstream) -> tuple[LoadedStage, Ready, float]:
        """Returns the stage, what to tell the supervisor, and the seconds that loading took. Raises SetupError."""
        spec = self._spec
        upstream.wait()
        began = time.monotonic()
        model = self._load()
        self._link.shared_status.loaded_at = time.monotonic()
        load_seconds = time.monotonic() - began
        pacer = CallPacer(self._lease, self._link.shared_status)
        is_debugged = spec.task == "debug"  # A call on the example would reach the breakpoints before the job does.
        stage = (DebuggedStage if is_debugged else LoadedStage)(
            spec, model, self._worker_files, self._link, upstream, pacer
        )
        if spec.too_many:
            stage.batchers.default.lower_ceiling(spec.too_many)
        if spec.task == "resume":
            return stage, Ready(f"loaded in {load_seconds:.1f} s"), load_seconds
        sample_file = self._store_own_example() if spec.stage == 0 else None
        graph = Graph(spec.config.stages)
        sources = graph.sources[spec.stage]
        examples = dict.fromkeys(sources, Example()) if is_debugged else self._await_examples(sources)
        ready = self._run_example(stage, ExampleFlow(graph, spec.stage, examples))
        self._worker_files.clear()
        summary = f"loaded in {load_seconds:.1f} s{ready.summary}"
        return stage, replace(ready, summary=summary, sample_file=sample_file), load_seconds

    def _load(self) -> Model:
        code, ranks = Path(self._spec.code), self._spec.ranks
        if ranks is None:
            return Model(code, self._name)
        from pipeline.stage.ranks import leader, rendezvous

        return leader.GroupModel(code, self._name, leader.Followers(rendezvous.meet(ranks), self._link))

    def _run_example(self, stage: LoadedStage, flow: ExampleFlow) -> Ready:
        spec, worker_files, batcher, example = self._spec, self._worker_files, stage.batchers.default, flow.example
        outcomes, problem = self._warm_up(stage, example) if example.values else ([], None)
        outputs = list(filter(is_output, outcomes))
        files = [file for own in worker_files.assigned.values() for file in own]
        how = "not measured" if example.values else "no example, so it learns from traffic"
        if example.values and stage.batchers.has_samples:
            how = "remembered"
        elif spec.stage_config.rate_limit:
            how = "it has a rate_limit, so it learns from traffic"
        elif outputs and spec.task != "check":
            how = "measured"
            self._exit_if_fatal(stage.tune())
        fits = None
        if outputs and spec.task == "probe" and not spec.stage_config.rate_limit:
            # After a size that took the worker down, trying those just below would only do so again.
            fits, fatal = stage.probe(spec.too_many // 2 if spec.too_many else spec.stage_config.max_batch_size)
            self._exit_if_fatal(fatal)
        # Only now, so that the stages measure one after another and do not disturb each other.
        onward = flow.onward(outcomes, self._digest)
        self._lease.keep_trying(lambda: self._queue.leave_example(spec.stage + 1, onward, files))
        summary = f"; batch size {batcher.batch_size}, wait up to {round(batcher.max_wait * 1000, 1):g} ms ({how})"
        sample = _as_json(example.values[0], worker_files) if example.values and spec.stage == 0 else None
        if spec.task in ("check", "debug"):
            preview = preview_of(outputs[0], worker_files, spec.config.stages) if outputs else None
            return Ready("", bool(outputs), problem, sample, preview=preview)
        return Ready(summary, bool(outputs), problem, sample, fits=fits)

    def _warm_up(self, stage: LoadedStage, example: Example) -> tuple[list[Outcome], str | None]:
        """The outcomes, and what went wrong."""
        result = stage.warm_up(example)
        outcomes, has_output = list(map(encoding.snapshot, result.outcomes)), any(map(is_output, result.outcomes))
        failure = next((outcome for outcome in result.outcomes if isinstance(outcome, Failure)), None)
        fault = failure if result.too_many else result.first_fault or failure
        problem = fault.message if fault else None
        if result.loss is not None or (self._spec.example_must_pass and fault and not has_output):
            raise SetupError(f"{self._name}.py fails on the example: {result.loss.detail if result.loss else problem}")
        if not (has_output or problem) and (delays := [one for one in result.outcomes if isinstance(one, Delay)]):
            problem = "it answered with Retry" + (f", because of {delays[0].cause}" if delays[0].cause else "")
        return outcomes, problem

    def _exit_if_fatal(self, fatal_size: int | None) -> None:
        if fatal_size:
            # It counts as a crash in that call: the next worker stays below it.
            self._link.shared_status.begin_call(fatal_size)
            raise SystemExit(f"{self._name}.py can no longer run the example after a call with {fatal_size} inputs")

    def _store_own_example(self) -> str | None:
        """Returns the path of its first input, if that is a file."""
        worker_files = self._worker_files
        inputs, params, name = load_example(Path(self._spec.code), self._spec.files)
        if missing := [value for value in inputs if isinstance(value, Path) and not value.exists()]:
            raise SetupError(f"example.py names the file {missing[0].absolute()}, which does not exist.")
        try:
            values = [encoding.for_next_stage(value, worker_files) for value in inputs[:MOST_VALUES]]
            encoded = MSGPACK + msgspec.msgpack.encode(params) if params else b""
        except Exception as error:
            raise SetupError(f"example.py has a value that cannot be stored: {describe(error)}") from None
        files = list(worker_files.unassigned)
        shown = [] if files else [text for value in values if (text := _as_json(value, worker_files, _LONGEST_SHOWN))]
        sample = Sample(encodable(name), list(map(msgspec.Raw, shown)), params, bool(files))
        example = Example(values, encoded, self._digest, _encode_sample(sample))
        self._lease.keep_trying(lambda: self._queue.leave_example(0, example, files))
        worker_files.clear()
        return str(inputs[0].absolute()) if inputs and isinstance(inputs[0], Path) else None

    def _await_examples(self, sources: tuple[int, ...]) -> dict[int, Example]:
        """It waits for the stage with the number before too, source or not, so that no two measure at once."""
        while self._link.shared_status.awaits_example:
            time.sleep(0.01)
        left = {source: self._await_outputs_of(source) for source in dict.fromkeys((self._spec.stage - 1, *sources))}
        return {source: left[source] for source in sources}

    def _await_outputs_of(self, source: int) -> Example:
        pause = 0.01
        while (example := self._lease.keep_trying(lambda: self._queue.example(source + 1))) is None:
            time.sleep(pause := min(0.25, 2 * pause))
        return example


def _encode_sample(sample: Sample) -> bytes:
    try:
        return msgspec.json.encode(sample)
    except TypeError:  # msgpack allows more kinds of key.
        return msgspec.json.encode(replace(sample, params={}))


def _as_json(value: Encoded, worker_files: WorkerFiles, longest: int = _LONGEST_SAMPLE) -> str | None:
    try:
        portable = encoding.for_caller(encoding.decode(value, worker_files), worker_files)
        text = msgspec.json.encode(decode_portable(portable)).decode()
    except Exception:
        return None
    return text if len(text) <= longest and LINK not in text else None
