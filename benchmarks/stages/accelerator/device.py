"""Stands in for a GPU: a call takes time but no CPU, and a fuller batch is cheaper for each input."""

import math
import time

INPUTS_PER_PASS = 32
SECONDS_PER_PASS = 0.004
SECONDS_PER_INPUT = 0.0001


def occupy(inputs: int) -> None:
    time.sleep(math.ceil(inputs / INPUTS_PER_PASS) * SECONDS_PER_PASS + inputs * SECONDS_PER_INPUT)
