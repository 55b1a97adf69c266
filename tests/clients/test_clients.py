"""Other people's clients, unchanged. They need `requirements.txt` from this folder, and Node: `pytest -m examples`."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.http.harness import unique
from tests.http.openai.conftest import server  # noqa: F401
from tests.http.openai.models import notes

pytestmark = [pytest.mark.examples, pytest.mark.timeout(600)]

CALL = {"tool_calls": [{"function": {"name": "weather", "arguments": {"city": "Oslo"}}}]}
TOOL = {"type": "function", "function": {"name": "weather", "description": "", "parameters": {"type": "object"}}}


@pytest.fixture
def models(request):
    return request.getfixturevalue("server")


def prompt(*steps):
    return f"{unique()} {json.dumps(steps)}"


COUNTED = prompt("a", "b", ["end", {"usage": {"prompt_tokens": 3, "completion_tokens": 2}}])


def test_node(models, tmp_path, program):
    for name in ("package.json", "calls.mjs"):
        shutil.copy(Path(__file__).with_name(name), tmp_path)
    subprocess.run([program("npm"), "install", "--silent", "--no-audit", "--no-fund"], cwd=tmp_path, check=True)
    assert json.loads(
        subprocess.check_output([program("node"), "calls.mjs", models.url], cwd=tmp_path, timeout=60)
    ) == {
        "models": ["embed", "hear", "rank", "talk"],
        "vector": [3, 4, 12],
        "whole": "ab",
        "streamed": ["ab", 2],
        "called": {"name": "f", "arguments": "{}"},
        "heard": "Hello",
        "refused": ["BadRequestError", "invalid_input"],
        "failed": ["InternalServerError", "predictor_error"],
        "batch": ["a", "b"],
        "files": ["batch_output", "batch_output", "batch"],
    }
    assert len(notes(models, "embed", "node")) == 1


def test_langchain(models):
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    options = {"base_url": f"{models.url}/v1", "api_key": "none"}
    embeddings = OpenAIEmbeddings(model="embed", check_embedding_ctx_length=False, **options)
    assert embeddings.embed_documents(["a", "abc"]) == [[1, 4, 12], [3, 4, 12]]
    chat = ChatOpenAI(model="talk", stream_usage=True, **options)
    first, *rest = chat.stream(COUNTED)
    for message in (chat.invoke(COUNTED), first + rest):
        assert (message.content, message.usage_metadata["total_tokens"]) == ("ab", 5)
    [call] = chat.bind_tools([TOOL]).invoke(prompt(["end", CALL])).tool_calls
    assert (call["name"], call["args"]) == ("weather", {"city": "Oslo"})


def test_litellm(models, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # Otherwise importing it fetches a list of prices.
    import litellm

    options = {"api_base": f"{models.url}/v1", "api_key": "none"}

    def ask(content, **more):
        return litellm.completion("openai/talk", [{"role": "user", "content": content}], **options, **more)

    assert (ask(COUNTED).choices[0].message.content, ask(COUNTED).usage.total_tokens) == ("ab", 5)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in ask(COUNTED, stream=True)) == "ab"
    assert ask(prompt(["end", CALL]), tools=[TOOL]).choices[0].message.tool_calls[0].function.name == "weather"
    assert litellm.embedding("openai/embed", ["abc"], **options).data[0]["embedding"] == [3, 4, 12]
    assert litellm.transcription("openai/hear", ("a.wav", b'"Hello"'), **options).text == "Hello"
    ranked = litellm.rerank("cohere/rank", "a", ["b", "a"], api_base=models.url, api_key="none")
    assert [own["index"] for own in ranked.results] == [1, 0]
    with pytest.raises(litellm.BadRequestError, match="too rude"):
        ask(prompt(["refuse"]))
    with pytest.raises(litellm.InternalServerError, match="broken"):
        litellm.embedding("openai/embed", ["fail litellm"], **options)
    assert len(notes(models, "embed", "litellm")) == 1


@pytest.mark.parametrize("version", ["Client", "ClientV2"])
def test_cohere(models, version):
    import cohere

    client = getattr(cohere, version)("none", base_url=models.url, httpx_client=models.http)
    results = client.rerank(model="rank", query="a b", documents=["z", "a b", "b"], top_n=2).results
    assert [(own.index, own.relevance_score) for own in results] == [(1, 0.5), (2, 0.25)]
    with pytest.raises(cohere.NotFoundError, match="no model"):
        client.rerank(model="other", query="a", documents=["a"])
    with pytest.raises(cohere.core.ApiError, match="broken"):
        client.rerank(model="rank", query="a", documents=[f"fail {version}"])
    assert len(notes(models, "rank", version)) == 1
