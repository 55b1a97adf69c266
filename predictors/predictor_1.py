"""Text in, an array of token ids out."""

import os

import numpy as np
from hub import fetch
from tokenizers import Tokenizer, Truncation, set_max_threads

# The server gives each worker its share of the cores in OMP_NUM_THREADS.
set_max_threads(int(os.environ.get("OMP_NUM_THREADS") or 0) or None)

# The file pads and cuts every text to 128 tokens. The model is meant for up to 256, and the next stage pads each batch.
tokenizer = Tokenizer.from_file(fetch("tokenizer.json"))
tokenizer.padding = None
tokenizer.truncation = Truncation(max_length=256)
compiled = tokenizer.compile()


def predictor(inputs, batch_size=1):
    encodings = iter(compiled.encode_batch([text for text in inputs if isinstance(text, str)]))
    # An exception in an input's place fails that input alone.
    return [
        np.array(next(encodings).ids, dtype=np.int32)
        if isinstance(text, str)
        else TypeError(f"each input must be a string, not {type(text).__name__}")
        for text in inputs
    ]
