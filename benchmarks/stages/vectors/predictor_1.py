"""Imitates an embedding model on a GPU."""

import time

import numpy as np


def predictor(inputs: list[str]) -> np.ndarray:
    time.sleep(0.01 + 0.0005 * len(inputs))
    return np.random.default_rng().random((len(inputs), 384), "float32")
