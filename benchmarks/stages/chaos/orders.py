"""An input is a text with orders such as `split@1 stream@2 crash@3`, each for the stage of that number.

Each stage signs its inputs, so a stage that is skipped or applied twice shows.
"""

import os
import signal
import time
from pathlib import Path

from pipeline import End, Many

PARTS = CHUNKS = 3


def run(stage, values, wrap=lambda value: value):
    """Each of `values` is the list of one input's parts. Only a batch in which an input asks for it streams."""
    time.sleep(0.002)
    texts = ["+".join(part.read_text() if isinstance(part, Path) else part for part in parts) for parts in values]
    if any(f"stream@{stage}" in text for text in texts):
        return _stream(stage, texts, wrap)
    return [wrap(_output(stage, text)) for text in texts] if _survives(stage, texts) else []


def _stream(stage, texts, wrap):
    """Poison strikes between two chunks. The call's mark is in chunks and outputs, so a mix of two calls shows."""
    mark = f"~{os.urandom(4).hex()}"
    marks = [mark * (f"stream@{stage}" in text) for text in texts]
    for number in range(CHUNKS):
        yield from ((i, [text, number, mark]) for i, text in enumerate(texts) if marks[i])
        time.sleep(0.002)
        if number == 1 and not _survives(stage, texts):
            yield len(texts), "for no input"
    for i, text in enumerate(texts):
        yield i, End(wrap(_output(stage, text + marks[i])))


def _survives(stage, texts):
    for text in texts:
        last = text.rpartition("+")[2]
        if "@" not in last or "/0" in last or "/1" in last:  # Of an input's parts, only the last is poison.
            continue
        if f"raise@{stage}" in text or (f"gate@{stage}" in text and not _scratch(text.partition(".")[0]).exists()):
            raise ValueError("poison")
        if f"miscount@{stage}" in text:
            return False
        if f"crash@{stage}" in text:
            os.kill(os.getpid(), signal.SIGSEGV)
        if f"hang@{stage}" in text:
            time.sleep(3600)
    return True


def _output(stage, text):
    pack = _as_file if f"file@{stage}" in text else str
    if f"split@{stage}" in text:
        return Many([pack(f"{text}|{stage}/{number}") for number in range(PARTS)])
    return pack(f"{text}|{stage}")


def _as_file(text):
    path = _scratch(f"{os.urandom(8).hex()}.txt")
    path.write_text(text)
    return path


def _scratch(name):
    return Path(os.environ["CHAOS_SCRATCH"], name)
