"""Splits a question into words, and writes down when it was called with how many inputs."""

import os
import time
from pathlib import Path

from pipeline import Invalid, Many


def predictor(inputs):
    with Path(os.environ["CHAOS_SCRATCH"], "rated calls").open("a") as file:
        file.write(f"{time.monotonic()} {len(inputs)}\n")
    questions = [messages[-1]["content"] for messages in inputs]
    return [Invalid("poison") if "invalid" in question else Many(question.split()) for question in questions]
