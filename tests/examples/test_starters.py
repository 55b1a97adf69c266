"""What `pipeline init --task` writes, against its model called directly, through OpenAI's client."""

import concurrent.futures
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from tests.http.openai.models import all_ready, client_of, embed, refused
from tests.served import run_command

pytestmark = [pytest.mark.examples, pytest.mark.timeout(1200)]  # The first run downloads the models.

STORY = "Write a long story about a night train."


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    """The example `assistant`, made as its README says."""
    folder = shutil.copytree(Path(__file__).parents[2] / "examples/assistant", tmp_path_factory.mktemp("copy") / "top")
    for words in re.findall(r"(?m)^pipeline (init .*)", (folder / "README.md").read_text()):
        assert run_command(*words.split(), cwd=folder).returncode == 0
    server = serve_for_module(folder=folder, ready=False)
    all_ready(server, 1000)
    assert "notice" not in server.log
    return server


@pytest.fixture
def client(server):
    with client_of(server) as client:
        yield client


def test_the_assistant_answers_from_the_right_passage(server):
    line = re.search(r"(?m)^python (.*)", (server.folder / "README.md").read_text())[1]
    words = [sys.executable, *shlex.split(line.replace("http://localhost:8080", server.url))]
    source, answer = subprocess.check_output(words, cwd=server.folder, text=True).split("\n", 1)
    assert source.startswith("From: The night train") and re.search("ten|10", answer)


def test_embeddings_and_rerank(server, client):
    import torch
    from sentence_transformers import CrossEncoder, SentenceTransformer

    texts = ["The night train leaves at ten.", "東京", "word " * 1000]
    reply = embed(client, texts)
    for item, vector in zip(
        reply.data, SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(texts), strict=True
    ):
        assert item.embedding == pytest.approx(vector.tolist(), abs=1e-4)
    assert reply.usage.prompt_tokens == 9 + 4 + 256

    results = server.http.post("/v1/rerank", json={"model": "rerank", "query": "When?", "documents": texts}).json()[
        "results"
    ]
    scores = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2").predict([["When?", text] for text in texts])
    expected = dict(enumerate(torch.tensor(scores).sigmoid().tolist()))
    assert {own["index"]: own["relevance_score"] for own in results} == pytest.approx(expected, rel=1e-2)


def ask(client, prompt, count, **more):
    return client.chat.completions.create(
        model="chat", messages=[{"role": "user", "content": prompt}], max_tokens=count, **more
    )


def test_a_prompt_that_joins_a_running_batch_gets_the_tokens_that_it_would_get_alone(client):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
    )

    def alone(prompt, count):
        messages = [{"role": "user", "content": prompt}]
        tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        made = model.generate(**tokens, max_new_tokens=count, do_sample=False)[0, tokens.input_ids.shape[1] :]
        return tokenizer.decode(made, skip_special_tokens=True)

    def text_of(stream):
        texts.append("".join(chunk.choices[0].delta.content or "" for chunk in stream))
        return texts[-1]

    # A stream begins with its first token. The second is the longest prompt, and so its leaving shortens the cache.
    requests = [(STORY, 90), ("Say what these have in common: " + "a ticket, a berth, " * 15, 6), ("東京とは?", 12)]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        texts = []
        answers = [pool.submit(text_of, ask(client, *request, stream=True)) for request in requests]
        ask(client, STORY, 500, stream=True).close()
        for wrong in ({"temperature": 9}, {"stop": [1]}, {"tools": [{}]}):
            with refused(openai.BadRequestError, "messages", match=next(iter(wrong))):
                ask(client, "a", 5, **wrong)
    assert [answer.result() for answer in answers] == [alone(*request) for request in requests]
    assert texts[-1] == answers[0].result()


def test_chat_honours_its_options(client):
    plain = ask(client, STORY, 20)
    text = plain.choices[0].message.content
    assert (plain.choices[0].finish_reason, plain.usage.completion_tokens) == ("length", 20)
    stopped = ask(client, STORY, 20, stop=["never said", text[30:38]], stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stopped) == text[: text.index(text[30:38])]
    one, again, other = (
        ask(client, STORY, 20, temperature=1.5, seed=seed).choices[0].message.content for seed in (1, 1, 2)
    )
    assert one == again and len({text, one, other}) == 3


def test_transcription(serve, tmp_path, program):
    subprocess.run(
        [program("espeak-ng"), "-s", "130", "-w", tmp_path / "a.wav", "Good morning. How are you today?"], check=True
    )
    assert run_command("init", tmp_path / "hear", "--task", "transcription").returncode == 0
    with client_of(serve(folder=tmp_path / "hear", ready=False).wait_until_ready(1000)) as client:
        transcribe = client.audio.transcriptions.create
        assert "how are you today" in transcribe(model="any", file=tmp_path / "a.wav", language="en").text.lower()
        assert transcribe(model="any", file=tmp_path / "a.wav", response_format="srt").startswith(
            "1\n00:00:00,000 --> 00:00:0"
        )
        with refused(openai.BadRequestError, "file", match="not a recording"):
            transcribe(model="any", file=("a.wav", b"no sound"))
