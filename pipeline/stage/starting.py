"""From a new process to a stage that is ready: load, warm up on the example, and measure batch sizes."""

import reprlib
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from pipeline.core.errors import SetupError
from pipeline.core.files import LINK, File
from pipeline.core.jobs import Sample
from pipeline.core.link import Pulse, Ready, WorkerBrief
from pipeline.core.records import Early, Example, Outcome, Parts, is_output, leaves
from pipeline.core.states import Failure
from pipeline.core.text import encodable
from pipeline.core.values import MSGPACK, Encoded, decode_portable
from pipeline.index.contract import Queue
from pipeline.stage import encoding, loading
from pipeline.stage.batching.batcher import Profile
from pipeline.stage.batching.batchers import Batchers
from pipeline.stage.calling import Caller
from pipeline.stage.faults import describe
from pipeline.stage.outputs import Encoder
from pipeline.stage.runner import Runner
from pipeline.stage.shelf import Shelf

_EXAMPLE_INPUTS = 8
_LONGEST_SAMPLE = 2000
_LONGEST_SHOWN = 100_000


class Started(Struct, frozen=True):
    runner: Runner
    ready: Ready
    """What to tell the supervisor."""
    load_seconds: float
    functions: tuple[str, ...]


def start(brief: WorkerBrief, queue: Queue, shelf: Shelf, pulse: Pulse) -> Started:
    """Raises SetupError."""
    name, config = list(brief.config.stages.items())[brief.stage]
    code, began = Path(brief.code), time.monotonic()
    loading.enter(code, name)
    model = loading.load_model(code, name)
    pulse.cells[Pulse.LOADED] = time.monotonic()
    load_seconds = time.monotonic() - began
    profile = _read_profile(brief.profile)
    is_last = brief.stage == len(brief.config.stages) - 1
    encoder = Encoder(name, shelf, is_last=is_last, most_parts=brief.config.limits.parts)
    caller = Caller(model, encoder, shelf, pulse, gathers=config.gather)
    runner = Runner(caller, shelf, Batchers(config, brief.stage, profile), config.batch_by)
    batcher = runner.batchers.usual
    if brief.too_many:
        batcher.lower_ceiling(brief.too_many)

    sample_file = _leave_own_example(code, brief.digest, queue, shelf) if brief.stage == 0 else None
    example = _await_example(queue, brief.stage, pulse)
    outputs: list[Outcome] = []
    files: list[File] = []
    problem = None
    how = "no example, so it learns from traffic"
    if example.values:
        verdict = runner.warm_up(example, config.batch_size)
        outputs = [encoding.snapshot(outcome) for outcome in verdict.outcomes if is_output(outcome)]
        files = [file for own in shelf.assigned.values() for file in own]
        failures = [outcome for outcome in verdict.outcomes if isinstance(outcome, Failure)]
        fault = next(iter(failures), None) if verdict.too_many else verdict.first_fault or next(iter(failures), None)
        problem = fault.message if fault else None
        if verdict.loss is not None or (brief.example_must_pass and not outputs):
            raise SetupError(f"{name}.py fails on the example: {verdict.loss.detail if verdict.loss else problem}")
        how = "measured" if brief.tunes and outputs else "not measured"
        if profile and profile.samples:
            how = "remembered"
        if how == "measured" and (too_many := runner.tune(config.batch_size)):
            pulse.begin_call(too_many)  # It counts as a crash in that call, so the next worker stays below it.
            raise SystemExit(f"{name}.py can no longer run the example after a call with {too_many} inputs")
    # Only now, so that the stages measure one after another and do not disturb each other.
    onward = _going_on(outputs[: len(example.values)])[:_EXAMPLE_INPUTS]
    queue.leave_example(brief.stage + 1, Example(onward, example.params, brief.digest), files)

    summary = f"loaded in {load_seconds:.1f} s"
    if brief.tunes:
        summary += f"; batch size {batcher.batch_size}, wait up to {round(batcher.max_wait * 1000, 1):g} ms ({how})"
    sample = _as_json(example.values[0], shelf) if example.values and brief.stage == 0 else None
    preview = _preview(outputs[0], shelf) if outputs and not brief.tunes else None
    shelf.clear()
    ready = Ready(summary, bool(outputs), problem, sample, sample_file, preview)
    return Started(runner, ready, load_seconds, model.functions)


def _going_on(outputs: Sequence[Outcome]) -> list[Encoded]:
    values: list[Encoded] = []
    for output in outputs:
        if isinstance(output, Parts):
            values += _going_on(output.outputs)
        elif isinstance(output, bytes | list):
            values.append(output)
    return values


def _read_profile(stored: str | None) -> Profile | None:
    try:
        return msgspec.json.decode(stored, type=Profile) if stored else None
    except msgspec.DecodeError:
        return None  # It can be measured again.


def _leave_own_example(code: Path, digest: str, queue: Queue, shelf: Shelf) -> str | None:
    """Returns the path of its first input, if that is a file."""
    inputs, params, name = loading.load_example(code)
    if missing := [value for value in inputs if isinstance(value, Path) and not value.exists()]:
        raise SetupError(f"example.py names the file {missing[0].absolute()}, which does not exist.")
    try:
        values = [encoding.for_next_stage(value, shelf) for value in inputs[:_EXAMPLE_INPUTS]]
        encoded = MSGPACK + msgspec.msgpack.encode(params) if params else b""
    except Exception as error:
        raise SetupError(f"example.py has a value that cannot be stored: {describe(error)}") from None
    files = list(shelf.fresh)
    shown = [] if files else [text for value in values if (text := _as_json(value, shelf, _LONGEST_SHOWN))]
    sample = Sample(encodable(name), list(map(msgspec.Raw, shown)), params, bool(files))
    queue.leave_example(0, Example(values, encoded, digest, _spelt(sample)), files)
    shelf.clear()
    return str(inputs[0].absolute()) if inputs and isinstance(inputs[0], Path) else None


def _spelt(sample: Sample) -> bytes:
    try:
        return msgspec.json.encode(sample)
    except TypeError:  # msgpack allows more kinds of key.
        return msgspec.json.encode(replace(sample, params={}))


def _await_example(queue: Queue, stage: int, pulse: Pulse) -> Example:
    while pulse.cells[Pulse.HOLD] or (example := queue.example(stage)) is None:
        time.sleep(0.01)
    return example


def _as_json(value: Encoded, shelf: Shelf, longest: int = _LONGEST_SAMPLE) -> str | None:
    try:
        text = msgspec.json.encode(decode_portable(encoding.for_caller(encoding.decode(value, shelf), shelf))).decode()
    except Exception:
        return None
    return text if len(text) <= longest and LINK not in text else None


def _preview(output: Outcome, shelf: Shelf) -> str:
    if isinstance(output, Parts):
        return f"Many of {len(output.outputs)} parts"
    short = reprlib.Repr()
    short.maxstring = short.maxother = 80
    try:
        text = " ".join(short.repr(encoding.decode(leaves([output])[0], shelf)).split())[:200]
    except Exception:
        return "a value that cannot be read back"  # The next stage says why.
    return f"Done({text})" if isinstance(output, Early) else text
