"""The repository's own pipeline, against its model called directly."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest

REPOSITORY = Path(__file__).parents[2]
MODEL = "Xenova/all-MiniLM-L6-v2"

pytestmark = pytest.mark.timeout(900)  # The first run downloads the model.


@pytest.fixture(scope="module")
def expected():
    """Paragraphs of mixed length, each with its vector from the model run on it alone."""
    onnxruntime = pytest.importorskip("onnxruntime")
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer, Truncation

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    session = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
    paragraphs = sorted({paragraph for topic in topics.values() for paragraph in topic.split("\n\n")})
    vectors = {}
    for text in [*random.Random(0).sample(paragraphs, 40), "", "naïve 東京 🙂", "long " * 1000]:
        [encoding] = tokenizer.encode_batch([text], padding=None, truncation=Truncation(max_length=256))
        ids = np.array([encoding.ids], dtype=np.int64)
        [tokens] = session.run(None, {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})
        vectors[text] = tokens[0].mean(axis=0) / np.linalg.norm(tokens[0].mean(axis=0))
    return vectors


@pytest.mark.parametrize(
    "settings",
    [{}, pytest.param({"PIPELINE_STAGES_DEFAULT_BATCH_SIZE": "7"}, marks=pytest.mark.slow)],
    ids=["no settings", "batches of 7"],
)
def test_the_vectors_match_the_model_however_they_were_batched(serve, tmp_path, expected, settings):
    shutil.copytree(REPOSITORY / "predictors", tmp_path / "predictors")
    shutil.copy(REPOSITORY / "config.yaml", tmp_path)
    server = serve(folder=tmp_path, env=settings)
    texts, vectors = list(expected), np.array(list(expected.values()))

    together = server.result(server.submit([*texts, 5]))
    with ThreadPoolExecutor(16) as pool:
        alone = list(pool.map(lambda text: server.predict([text])["outputs"][0], texts))

    np.testing.assert_allclose(together["outputs"][:-1], vectors, atol=1e-4)
    np.testing.assert_allclose(alone, vectors, atol=1e-4)
    assert [(error["index"], error["stage"]) for error in together["errors"]] == [(len(texts), "predictor_1")]
    if settings:
        assert together["stages"][1]["batch_size"] > 1
