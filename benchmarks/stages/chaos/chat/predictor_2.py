"""Streams the words back in capitals. At the word `stumble` it starts again, once."""

import os
import time
from pathlib import Path

from pipeline import End, Retry


def predictor(inputs):
    scratch = Path(os.environ["CHAOS_SCRATCH"])
    for i, words in enumerate(inputs):
        stumbled = scratch / f"stumbled {words[0]}"
        for word in words:
            if word == "slowly":
                time.sleep(0.2 if (scratch / "brake").exists() else 0.04)
            if word == "stumble" and not stumbled.exists():
                stumbled.touch()
                yield i, Retry(0.05)
                break
            yield i, f"{word.upper()} "
        else:
            yield i, End("".join(f"{word.upper()} " for word in words))
