"""A document's chunks in, in order (see `gather` in config.yaml); those and an embedding of the whole out."""

import numpy as np


def summarise(chunks):
    if not chunks:
        return ValueError("the document has no words")
    total = np.sum([chunk["embedding"] for chunk in chunks], axis=0)
    return {"embedding": total / np.linalg.norm(total), "chunks": chunks}


def predictor(inputs):
    return [summarise(chunks) for chunks in inputs]
