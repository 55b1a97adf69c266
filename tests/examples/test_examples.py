"""Each example against its model called directly. They need the examples' own requirements: `pytest -m examples`."""

import io
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from PIL import Image, ImageChops

from tests.served import Running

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


def test_reviews(example):
    import numpy as np
    from transformers import pipeline

    server = example("reviews")
    encode = pipeline("feature-extraction", "sentence-transformers/all-MiniLM-L6-v2")
    classify = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    write = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    task = re.search(r'TASK = "(.*)"', (server.folder / "predictor_4.py").read_text())[1]

    def reply_to(text):
        chat = [{"role": "system", "content": task}, {"role": "user", "content": text}]
        [made] = write(chat, max_new_tokens=32, do_sample=False, stop_strings=".", tokenizer=write.tokenizer)
        return made["generated_text"][-1]["content"]

    mixed = ["The zip is flimsy and useless.", "A lovely colour.", "Delivery was slow, and nobody answered my letters."]
    reviews = {"coat": (mixed, [0, 2]), "lamp": (["Perfect for reading.", "I love it."], [])}
    inputs = [{"product": name, "text": "\n\n".join(texts)} for name, (texts, _) in reviews.items()]

    job = server.result(server.submit([*inputs, {"product": "pen"}, {"product": "pen", "text": " "}]))

    for output, (name, (texts, unfavourable)) in zip(job["outputs"], reviews.items(), strict=False):
        total = sum(mean / np.linalg.norm(mean) for mean in (np.mean(encode(text)[0], axis=0) for text in texts))
        scores = [own["score"] if own["label"] == "POSITIVE" else 1 - own["score"] for own in classify(texts)]
        assert output == {
            "product": name,
            "embedding": pytest.approx(list(total / np.linalg.norm(total)), abs=1e-4),
            "passages": [
                {"position": at, "text": text, "positive": pytest.approx(scores[at], abs=1e-4)}
                for at, text in enumerate(texts)
            ],
            "complaints": [{"position": at, "reply": reply_to(texts[at])} for at in unfavourable],
        }
    assert [(error["index"], error["code"]) for error in job["errors"]] == [(2, "invalid_input"), (3, "invalid_input")]
    assert "predictor_4" not in [visit["name"] for visit in server.predict(inputs[1:])["stages"]]
    assert {"Review", "Report", "Complaint"} <= server.http.get("/openapi.json").json()["components"]["schemas"].keys()


def test_enrichment(example, tmp_path):
    words = [sys.executable, REPOSITORY / "examples/enrichment/stand_in.py", "0"]
    api = Running(tmp_path, tmp_path / "api.log", words)
    try:
        url = api.wait_for_log(r"http://\S+")[0]
        server = example("enrichment", API_URL=url)
        before = httpx.get(f"{url}/bill", trust_env=False).json()
        passages = [[f"Passage {n} of report {report} visits Oslo." for n in range(30)] for report in range(10)]
        job = server.result(server.submit([*map("\n\n".join, passages), "word " * 2000]))
        bill = httpx.get(f"{url}/bill", trust_env=False).json()
    finally:
        api.kill()

    for output, own in zip(job["outputs"], passages, strict=False):
        assert output == {"names": {"Oslo": 30}, "passages": [{"text": text, "names": ["Oslo"]} for text in own]}
    assert [(error["index"], "413" in error["message"]) for error in job["errors"]] == [(10, True)]
    assert (bill["paid"] - before["paid"], bill["paid"]) == (300, bill["different_passages"])
    assert 10 < bill["answered_429"] < 40
    assert not any(sum(stage["restarts"].values()) for stage in server.stages())
