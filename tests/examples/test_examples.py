"""Each example against its model called directly. They need the examples' own requirements: `pytest -m examples`."""

import io
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import Image, ImageChops

REPOSITORY = Path(__file__).parents[2]

pytestmark = [pytest.mark.examples, pytest.mark.timeout(1200)]  # The first run downloads the models.


@pytest.fixture
def example(serve, tmp_path, program):
    def start(name, **env):
        folder = shutil.copytree(REPOSITORY / "examples" / name, tmp_path / name, ignore=shutil.ignore_patterns(".*"))
        server = serve(folder=folder, env=env, ready=False).wait_until_ready(1000)
        assert "notice" not in server.log
        program("curl")
        script = re.findall(r"```sh\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
        script = script.replace("localhost:8080", server.url)
        shown = subprocess.run(["sh", "-ec", script], cwd=REPOSITORY, capture_output=True, text=True, check=True).stdout
        assert set(re.findall(r'"status":"(\w+)"', shown)) == {"succeeded"}
        return server

    return start


def test_photos(example):
    from transformers import pipeline

    server, classify = example("photos"), pipeline("image-classification", "microsoft/resnet-50", top_k=3)
    sample = (server.folder / "sample.jpg").read_bytes()
    Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 50).save(other := io.BytesIO(), "PNG")
    files = {"sample.jpg": sample, "cut.jpg": sample[: len(sample) // 2], "other.png": other.getvalue()}

    job = server.http.post("/predict", files=[("inputs", file) for file in files.items()]).json()

    assert [(error["index"], error["stage"]) for error in job["errors"]] == [(1, "predictor_1")]
    for index in (0, 2):
        photo, output = Image.open(io.BytesIO(files[job["names"][index]])).convert("RGB"), job["outputs"][index]
        assert output["labels"] == [pytest.approx(label, abs=1e-3) for label in classify(photo)]
        picture = Image.open(io.BytesIO(server.http.get(output["picture"]["url"]).content))
        assert picture.size == photo.size
        assert ImageChops.difference(picture, photo).getbbox()[3] < 100


def test_documents(example):
    import numpy as np
    from transformers import pipeline

    server = example("documents", PIPELINE_STAGES_PREDICTOR_2_BATCH_SIZE="7", PIPELINE_STAGES_PREDICTOR_2_MAX_WAIT="5")
    encode = pipeline("feature-extraction", "sentence-transformers/all-MiniLM-L6-v2")
    documents = [["the night train", "leaves at ten", "sharp"], ["where is", "my parcel", "from 東京", "now?"]]

    ids = [server.submit([" ".join(texts)], params={"chunk_words": len(texts[0].split())}) for texts in documents]

    for id, texts in zip(ids, documents, strict=True):
        job = server.result(id)
        means = np.array([np.mean(encode(text)[0], axis=0) for text in texts])
        vectors = means / np.linalg.norm(means, axis=1, keepdims=True)
        [output] = job["outputs"]
        assert [chunk["text"] for chunk in output["chunks"]] == texts
        np.testing.assert_allclose([chunk["embedding"] for chunk in output["chunks"]], vectors, atol=1e-4)
        np.testing.assert_allclose(output["embedding"], vectors.sum(0) / np.linalg.norm(vectors.sum(0)), atol=1e-4)
        assert job["stages"][1]["batch_size"] == 7
    assert server.predict([" "])["errors"][0]["message"] == "ValueError: the document has no words"


def test_generation(example):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    server = example("generation", PIPELINE_STAGES_DEFAULT_BATCH_SIZE="4", PIPELINE_STAGES_DEFAULT_MAX_WAIT="5")
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def directly(prompt, count):
        tokens = tokenizer(prompt, return_tensors="pt")
        made = model.generate(**tokens, max_new_tokens=count, do_sample=False)[0, tokens.input_ids.shape[1] :]
        return tokenizer.decode(made, skip_special_tokens=True)

    requests = [("My name is", 40), ("The capital of France, a large country in Europe, is", 3), ("東京東京東", 8)]
    ids = [server.submit([prompt], params={"max_new_tokens": count}) for prompt, count in requests]
    warm = server.submit(["My name is"], params={"max_new_tokens": 40, "temperature": 5})

    jobs = []
    for id, request in zip(ids, requests, strict=True):
        with server.events(id) as events:
            *chunks, (_, job, _) = events
        assert job["outputs"] == ["".join(chunk["data"] for _, chunk, _ in chunks)] == [directly(*request)]
        assert len(chunks) > 1
        assert job["stages"][0]["batch_size"] == 4
        jobs.append(job)
    assert jobs[1]["finished_at"] < jobs[0]["finished_at"]
    assert server.result(warm)["outputs"] != jobs[0]["outputs"]
    assert "max_new_tokens" in server.predict(["a"] * 4, params={"max_new_tokens": 0})["errors"][0]["message"]
