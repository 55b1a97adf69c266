"""Token ids in, a vector for each token out."""

import os

import numpy as np
import onnxruntime
from hub import fetch

# The server gives each worker its share of the cores in OMP_NUM_THREADS, which ONNX Runtime does not read.
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS") or 0)
# Threads that spin between calls take cores from the other stages.
options.add_session_config_entry("session.intra_op.allow_spinning", "0")
session = onnxruntime.InferenceSession(fetch("onnx/model.onnx"), options, providers=["CPUExecutionProvider"])


def predictor(inputs, batch_size=1):
    ids = np.zeros((len(inputs), max(map(len, inputs))), dtype=np.int64)
    mask = np.zeros_like(ids)
    for row, tokens in enumerate(inputs):
        ids[row, : len(tokens)] = tokens
        mask[row, : len(tokens)] = 1

    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    (vectors,) = session.run(["last_hidden_state"], feed)
    # Without its padding, an output does not depend on what else was in the batch.
    return [vectors[row, : len(tokens)] for row, tokens in enumerate(inputs)]
