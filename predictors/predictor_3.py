"""Token vectors in, one embedding of length 1 out, so that a dot product is a cosine similarity."""

import numpy as np


def predictor(inputs, batch_size=1):
    means = np.stack([vectors.mean(axis=0) for vectors in inputs])
    return means / np.linalg.norm(means, axis=1, keepdims=True)
