"""A document in, as text or as a file; its chunks out, each of which goes on by itself."""

from pathlib import Path

from pipeline import Many


def chunks(document, size):
    words = (document.read_text("utf-8-sig") if isinstance(document, Path) else document).split()
    return [" ".join(words[start : start + size]) for start in range(0, len(words), size)]


def predictor(inputs, params):
    return [Many(chunks(document, own.get("chunk_words", 120))) for document, own in zip(inputs, params, strict=True)]
