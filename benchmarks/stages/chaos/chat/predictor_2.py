"""Streams the words back in capitals. At the word `stumble` it starts again, once."""

import os
import time
from pathlib import Path

from pipeline import End, Retry


def predictor(inputs):
    for i, words in enumerate(inputs):
        stumbled = Path(os.environ["CHAOS_SCRATCH"], f"stumbled {words[0]}")
        for word in words:
            if word == "slowly":
                time.sleep(0.05)
            if word == "stumble" and not stumbled.exists():
                stumbled.touch()
                yield i, Retry(0.05)
                break
            yield i, f"{word.upper()} "
        else:
            yield i, End("".join(f"{word.upper()} " for word in words))
