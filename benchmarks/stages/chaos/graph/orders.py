"""An input is a text with orders such as `split@1 stream@2 crash@3`, each for the stage of that number.

Each stage signs its inputs with its number and the edition of its code, so a stage that is skipped or applied twice
shows. A join also signs each value with the source that it came from, and writes down each time that it has made an
output.
"""

import hashlib
import os
import re
import signal
import time
from pathlib import Path

from edition import EDITION

from pipeline import Done, End, Invalid, Many, Retry, To

PARTS = CHUNKS = 3
LAST = 5
_calls = []


def run(stage, values):
    """Only a batch in which an input asks for it streams."""
    _calls.append(None)
    time.sleep(0.002)
    if len(_calls) > 1:
        _scratch("calls at once.seen").touch()
    _calls.pop()
    texts = list(map(_text, values))
    if any(f"stream@{stage}" in text for text in texts):
        return _stream(stage, texts)
    return [_output(stage, text) for text in texts] if _survives(stage, texts) else []


def admit(stage, inputs, batch):
    """Each input takes the steps of `_stream` by itself, while others come and go."""
    running = {i: _stream(stage, [_text(value)]) for i, value in enumerate(inputs)}
    while running:
        for i, value, _ in batch.admit():
            running[i] = _stream(stage, [_text(value)])
            _scratch("newcomers.seen").touch()
        for i in batch.cancelled():
            running.pop(i, None)
        for i, steps in list(running.items()):
            own, value = next(steps)
            yield 10**9 if own else i, value
            if isinstance(value, End):
                del running[i]


def _text(value):
    if isinstance(value, dict):
        return "+".join(f"{_text(own)}<{name}{'[]' * isinstance(own, list)}" for name, own in sorted(value.items()))
    if isinstance(value, list):
        return "+".join(map(_text, value))
    return value.read_text() if isinstance(value, Path) else value


def _stream(stage, texts):
    """Poison strikes between two chunks. The call's mark is in chunks and outputs, so a mix of two calls shows."""
    mark = f"~{os.urandom(4).hex()}"
    marks = [mark * (f"stream@{stage}" in text) for text in texts]
    for number in range(CHUNKS):
        yield from ((i, [text, number, mark]) for i, text in enumerate(texts) if marks[i])
        time.sleep(0.002)
        if number == 1 and not _survives(stage, texts):
            yield len(texts), "for no input"
    for i, text in enumerate(texts):
        yield i, End(_output(stage, text + marks[i]))


def _is_poison(text):
    """Of an input's parts, only the last is."""
    last = text.rpartition("+")[2]
    return "@" in last and "/0" not in last and "/1" not in last


def _survives(stage, texts):
    for text in filter(_is_poison, texts):
        if f"pause@{stage}" in text and _is_first_try("pause", stage, text):
            raise Retry(0.02)
        if f"raise@{stage}" in text or (f"gate@{stage}" in text and not _scratch(text.partition(".")[0]).exists()):
            raise ValueError("poison")
        if f"miscount@{stage}" in text:
            return False
        if f"crash@{stage}" in text:
            signal.raise_signal(signal.SIGSEGV)  # Sent to the process, it would let this thread finish first.
        if f"hang@{stage}" in text:
            time.sleep(3600)
    return True


def _is_first_try(*key):
    path = _scratch(hashlib.sha256(re.sub(r"~[0-9a-f]{8}|\^\w+\^", "", repr(key)).encode()).hexdigest())
    is_first = not path.exists()
    path.touch()
    return is_first


def _output(stage, text):
    """Of an input's parts, only the middle one obeys `done` and `right`."""
    if f"later@{stage}" in text and _is_first_try("later", stage, text):
        return Retry(0.05 if "file@" in text else None)
    if f"invalid@{stage}" in text and _is_poison(text):
        return Invalid("poison")
    if "<" in text:
        _note_join(stage, text)
    pack, signed = _as_file if f"file@{stage}" in text else str, f"{text}|{stage}^{EDITION}^"
    if f"done@{stage}" in text and "/0" not in text and "/2" not in text:
        return Done(pack(signed) if "/" in text else _final(pack(signed)))
    if stage == LAST:
        return _final(pack(signed))
    is_split = f"split@{stage}" in text
    values = [pack(f"{signed}/{number}") for number in range(PARTS)] if is_split else [pack(signed)]
    goes_left = f"left@{stage}" in text
    if f"right@{stage}" in text and not goes_left:
        values[len(values) // 2] = To("predictor_3", values[len(values) // 2])
    output = Many(values) if is_split else values[0]
    return To("predictor_2", output) if goes_left else output


def _final(value):
    """No two runs give the same output, so a result that was replaced shows."""
    return {"value": value, "run": os.urandom(4).hex()}


def _note_join(stage, text):
    if input := re.match(r"\d+\.\d+", text):
        part = re.search(r"/\d", text) if stage != LAST and "split@1" in text else None
        with _scratch("joins").open("a") as file:
            file.write(f"{input[0]}{part[0] if part else ''}@{stage} {time.monotonic()} {os.getpid()}\n")


def _as_file(text):
    path = _scratch(f"{os.urandom(8).hex()}.txt")
    path.write_text(text)
    return path


def _scratch(name):
    return Path(os.environ["CHAOS_SCRATCH"], name)
