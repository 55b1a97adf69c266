"""From a new process to a stage that is ready: load, warm up on the example, and measure batch sizes."""

import reprlib
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from pipeline.core.errors import SetupError
from pipeline.core.link import Pulse, Ready, WorkerBrief
from pipeline.core.states import Failure
from pipeline.core.values import Encoded, decode_portable
from pipeline.index.contract import Queue
from pipeline.stage import encoding, loading
from pipeline.stage.batching.batcher import Batcher, Profile
from pipeline.stage.calling import Caller
from pipeline.stage.faults import describe
from pipeline.stage.runner import Runner

_EXAMPLE_INPUTS = 8
_LONGEST_SAMPLE = 2000


def start(brief: WorkerBrief, queue: Queue, pulse: Pulse) -> tuple[Runner, Ready, float]:
    """Returns the stage, what to tell the supervisor, and the seconds that loading took. Raises SetupError."""
    name, config = list(brief.config.stages.items())[brief.stage]
    code, began = Path(brief.code), time.monotonic()
    loading.enter(code, name)
    predictor = loading.load_predictor(code, name)
    load_seconds = time.monotonic() - began
    profile = _read_profile(brief.profile)
    caller = Caller(predictor, name, pulse, is_last=brief.stage == len(brief.config.stages) - 1)
    runner = Runner(caller, Batcher(config, brief.stage, profile))
    if brief.too_many:
        runner.batcher.lower_ceiling(brief.too_many)

    example = _own_example(code) if brief.stage == 0 else _await_example(queue, brief.stage)
    outputs: list[Encoded] = []
    problem = None
    how = "no example, so it learns from traffic"
    if example:
        verdict = runner.warm_up(example, config.batch_size)
        outputs = [outcome for outcome in verdict.outcomes if isinstance(outcome, bytes | list)]
        failures = [outcome for outcome in verdict.outcomes if isinstance(outcome, Failure)]
        fault = next(iter(failures), None) if verdict.too_many else verdict.first_fault or next(iter(failures), None)
        problem = fault.message if fault else None
        if verdict.loss is not None or (brief.example_must_pass and not outputs):
            raise SetupError(f"{name}.py fails on the example: {verdict.loss.detail if verdict.loss else problem}")
        outputs = list(map(encoding.snapshot, outputs))
        how = "measured" if brief.tunes and outputs else "not measured"
        if profile and profile.samples:
            how = "remembered"
        if how == "measured" and (too_many := runner.tune(config.batch_size)):
            pulse.begin_call(too_many)  # It counts as a crash in that call, so the next worker stays below it.
            raise SystemExit(f"{name}.py can no longer run the example after a call with {too_many} inputs")
    # Only now, so that the stages measure one after another and do not disturb each other.
    queue.leave_example(brief.stage + 1, outputs[: len(example)])

    batcher = runner.batcher
    summary = f"loaded in {load_seconds:.1f} s"
    if brief.tunes:
        summary += f"; batch size {batcher.batch_size}, wait up to {batcher.max_wait * 1000:.3g} ms ({how})"
    sample = _as_json(example[0]) if example and brief.stage == 0 else None
    preview = _preview(outputs[0]) if outputs and not brief.tunes else None
    return runner, Ready(summary, bool(outputs), problem, sample, preview), load_seconds


def _read_profile(stored: str | None) -> Profile | None:
    try:
        return msgspec.json.decode(stored, type=Profile) if stored else None
    except msgspec.DecodeError:
        return None  # It can be measured again.


def _own_example(code: Path) -> Sequence[Encoded]:
    values = loading.load_example(code)[:_EXAMPLE_INPUTS]
    try:
        return [encoding.for_next_stage(value) for value in values]
    except Exception as error:
        raise SetupError(f"example.py has an input that cannot be stored: {describe(error)}") from None


def _await_example(queue: Queue, stage: int) -> Sequence[Encoded]:
    while (example := queue.example(stage)) is None:
        time.sleep(0.01)
    return example


def _as_json(value: Encoded) -> str | None:
    try:
        text = msgspec.json.encode(decode_portable(encoding.for_caller(encoding.decode(value)))).decode()
    except Exception:
        return None
    return text if len(text) <= _LONGEST_SAMPLE else None


def _preview(value: Encoded) -> str:
    short = reprlib.Repr()
    short.maxstring = short.maxother = 80
    try:
        return " ".join(short.repr(encoding.decode(value)).split())[:200]
    except Exception:
        return "a value that cannot be read back"  # The next stage says why.
