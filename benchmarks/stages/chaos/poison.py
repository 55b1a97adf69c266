"""Each stage signs its inputs, so a stage that is skipped or applied twice shows. An input can name its own fate."""

import os
import signal
import time


def run(stage, inputs):
    time.sleep(0.002)
    for text in inputs:
        if f"raise@{stage}" in text:
            raise ValueError("poison")
        if f"miscount@{stage}" in text:
            return []
        if f"crash@{stage}" in text:
            os.kill(os.getpid(), signal.SIGSEGV)
        if f"hang@{stage}" in text:
            time.sleep(3600)
    return [f"{text}|{stage}" for text in inputs]
