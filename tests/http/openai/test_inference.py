"""Models, embeddings, rerank and transcription, through OpenAI's own client with its strict validation."""

import asyncio
import base64
import json
import struct

import openai
import pytest

from tests.http.harness import connect, head, unique
from tests.http.openai.models import EMBEDDINGS, all_ready, client_of, embed, notes, options, refused, write_models
from tests.served import ECHO, until, write_folder

SPEECH = {
    "text": "Hello <there>. Bye.",
    "segments": [{"start": 0, "end": 1.5, "text": "Hello\n\n<there>."}, {"start": 1.5, "end": 3661.25, "text": "Bye."}],
}


def test_models_are_the_pipelines_that_have_a_task(client):
    assert {model.id for model in client.models.list()} == {"embed", "talk", "rank", "hear"}
    assert client.models.retrieve("talk").id == "talk"
    with refused(openai.NotFoundError, "model", "model_not_found"):
        client.models.retrieve("org/other")


def test_a_lone_pipeline_answers_to_any_name_and_lists_its_own(serve):
    server = serve(EMBEDDINGS, config={"task": "embeddings", "name": "org/small"})
    with client_of(server) as client:
        assert [model.id for model in client.models.list()] == ["org/small"]
        assert embed(client, model="text-embedding-3-small").model == "text-embedding-3-small"
    assert server.http.post("/v1/embeddings", json={"input": "a"}).json()["model"] == "org/small"
    assert server.predict(["abc"])["outputs"] == [[3, 4, 12]]


@pytest.mark.parametrize("root", ["/v1", pytest.param("/v1/models/small", marks=pytest.mark.slow)])
def test_a_root_path_that_begins_like_these_routes_hides_none_whether_or_not_a_proxy_strips_it(serve, root):
    server = serve(EMBEDDINGS, config={"task": "embeddings", "root_path": root})
    for prefix in (root, ""):
        url = f"http://127.0.0.1:{server.http.base_url.port}{prefix}"
        assert server.http.post(f"{url}/v1/embeddings", json={"input": "abc"}).json()["object"] == "list"
        assert server.http.get(f"{url}/v1/batches").json()["data"] == []
        assert server.http.post(f"{url}/predict", json={"inputs": ["abc"]}).json()["outputs"] == [[3, 4, 12]]


def test_without_a_task_the_refusal_says_to_set_one(serve):
    with client_of(serve(ECHO)) as client:
        assert list(client.models.list()) == []
        with refused(openai.NotFoundError, match="task: chat"):
            client.embeddings.create(model="any", input="a")


def test_embeddings_in_each_encoding(server, client):
    with client_of(server, _strict_response_validation=False) as usual:
        assert usual.embeddings.create(model="embed", input="abc").data[0].embedding == [3, 4, 12]
    reply = embed(client, ["abc", "counted", "東京"])
    assert [(own.index, own.embedding) for own in reply.data] == [(0, [3, 4, 12]), (1, [7, 4, 12]), (2, [2, 4, 12])]
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("embed", 7, 7)
    reply = embed(client, "abc")
    assert (reply.data[0].embedding, reply.usage.total_tokens) == ([3, 4, 12], 0)
    raw = client.embeddings.with_raw_response.create(model="embed", input="abc", encoding_format="base64")
    assert base64.b64decode(json.loads(raw.content)["data"][0]["embedding"]) == struct.pack("<3f", 3, 4, 12)


@pytest.mark.both_indexes
def test_many_embeddings_keep_their_order(client):
    reply = embed(client, ["x" * (n % 700) for n in range(2048)])
    assert [own.embedding[0] for own in reply.data] == [n % 700 for n in range(2048)]


def test_dimensions_cut_and_normalise(client):
    assert embed(client, "abc", dimensions=2).data[0].embedding == pytest.approx([0.6, 0.8])
    with refused(openai.BadRequestError, "dimensions", match="only 3"):
        embed(client, "abc", dimensions=4)


def test_the_async_client(server):
    async def ask():
        async with openai.AsyncOpenAI(
            **options(server), http_client=openai.DefaultAsyncHttpxClient(trust_env=False)
        ) as client:
            vectors = await asyncio.gather(*(embed(client, "x" * n) for n in range(9)))
            messages = [{"role": "user", "content": f'{unique()} ["a", "b"]'}]
            stream = await client.chat.completions.create(model="talk", messages=messages, stream=True)
            return [own.data[0].embedding[0] for own in vectors], [own.choices[0].delta.content async for own in stream]

    assert asyncio.run(ask()) == (list(range(9)), ["a", "b", None])


def test_a_request_is_an_ordinary_job_whose_other_fields_are_its_params(server, client):
    reply = embed(client, f"note {(name := unique())}", user="ann", extra_body={"a": None, "b": [1]})
    assert notes(server, "embed", name) == [{"user": "ann", "b": [1]}]
    assert server.http.get(f"/pipelines/embed/jobs/{reply._request_id}").json()["status"] == "succeeded"


@pytest.mark.parametrize(
    ("request_", "kind", "param", "words"),
    [
        ({"input": [1, 2]}, openai.BadRequestError, "input", "check_embedding_ctx_length=False"),
        ({"input": [[1, 2]]}, openai.BadRequestError, "input", "token ids"),
        ({"input": []}, openai.BadRequestError, "input", "empty"),
        ({"input": 5}, openai.BadRequestError, "input", "a list of texts"),
        ({"input": None}, openai.BadRequestError, "input", "missing"),
        ({"dimensions": 0}, openai.BadRequestError, "dimensions", "above 0"),
        ({"encoding_format": "int8"}, openai.BadRequestError, "encoding_format", "float or base64"),
        ({"user": "x" * 70_000}, openai.BadRequestError, "user", "over 65536 bytes"),
        ({"input": ["a", "refuse"]}, openai.BadRequestError, "input[1]", "too rude"),
        ({"input": "matrix"}, openai.InternalServerError, None, "must give a flat list"),
        ({"input": "nan"}, openai.InternalServerError, None, "must give a flat list"),
        ({"model": "other"}, openai.NotFoundError, "model", "those for embeddings are: embed"),
        (
            {"model": "talk"},
            openai.BadRequestError,
            "model",
            "for chat, not embeddings; call it at /v1/chat/completions",
        ),
    ],
)
def test_refusals_raise_the_right_class_and_say_what_was_expected(client, request_, kind, param, words):
    with refused(kind, param, match=words):
        embed(client, **request_)


@pytest.mark.parametrize(
    "body", [b"", b"[]", b'{"model": "embed", "input": "a"', b'{"model": "embed", "input": "\xff"}']
)
def test_a_body_that_is_no_request(server, body):
    reply = server.http.post("/v1/embeddings", content=body)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")


def test_an_unknown_route_lists_those_that_exist(client):
    with refused(openai.NotFoundError, match="chat/completions"):
        client.responses.create(model="talk", input="a")


def test_a_failing_input_runs_once_although_the_client_would_try_again(server, client):
    assert client.max_retries == 2
    with refused(openai.InternalServerError, "input[0]", "predictor_error", "ValueError: broken"):
        embed(client, f"fail {(name := unique())}")
    assert len(notes(server, "embed", name)) == 1


def test_a_caller_who_hangs_up_costs_the_model_nothing(server, client):
    hold, name, jobs = unique(), unique(), "/pipelines/embed/jobs"
    server.http.post(jobs, json={"inputs": [f"hold {hold}"]})
    server.wait_until_held(f"embed/{hold}")
    body = json.dumps({"model": "embed", "input": f"note {name}"}).encode()
    with connect(server, head("POST /v1/embeddings", f"Content-Length: {len(body)}") + body):
        [job] = until(lambda: server.http.get(jobs, params={"status": "queued"}).json()["jobs"])
    until(lambda: server.http.get(f"{jobs}/{job['id']}").json()["status"] == "cancelled")
    server.release(f"embed/{hold}")
    embed(client, "a")
    assert not notes(server, "embed", name)


@pytest.fixture(scope="module")
def strict(serve_for_module, tmp_path_factory):
    teams = {"red": {"keys": ["red"], "pipelines": ["embed"], "rate_limit": "1/h"}}
    top = write_models(tmp_path_factory.mktemp("strict"), ["rank", "embed"], api_keys=["plain"], teams=teams)
    write_folder(top / "embed", config={"task": "embeddings", "limits": {"body": "1kB", "inputs": 2}})
    return all_ready(serve_for_module(folder=top))


def test_keys_teams_and_quotas_apply(strict):
    with client_of(strict, "wrong") as client, refused(openai.AuthenticationError, code="invalid_api_key"):
        client.models.list()
    with client_of(strict, "red", max_retries=0) as client:
        assert [model.id for model in client.models.list()] == ["embed"]
        reply = embed(client, "a")
        with refused(openai.RateLimitError, code="rate_limit_exceeded"):
            embed(client, "a")
        with refused(openai.NotFoundError, "model"):
            client.post("/rerank", body={"model": "rank", "query": "a", "documents": ["a"]}, cast_to=object)
    job = strict.http.get(f"/pipelines/embed/jobs/{reply._request_id}", headers={"Authorization": "Bearer red"})
    assert job.status_code == 200


def test_each_pipeline_keeps_its_own_limits(strict):
    def post(path, **request):
        return strict.http.post(path, json=request, headers={"Authorization": "Bearer plain"})

    for given, status, key in (("x" * 2000, 413, "limits.body"), (["a"] * 3, 413, "limits.inputs")):
        reply = post("/v1/embeddings", model="embed", input=given)
        assert (reply.status_code, key in reply.json()["error"]["message"]) == (status, True)
    assert post("/v1/rerank", model="rank", query="x" * 2000, documents=["a"] * 3).is_success


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_rerank(server, path):
    request = {"model": "rank", "query": "a b c", "documents": ["z", {"text": "a b"}, "c"]}
    results = server.http.post(path, json=request).json()["results"]
    assert [(own["index"], own["relevance_score"]) for own in results] == [(1, 0.5), (2, 0.25), (0, 0)]
    best = server.http.post(path, json=request | {"top_n": 1, "return_documents": True}).json()["results"]
    assert best == [{"index": 1, "relevance_score": 0.5, "document": {"text": "a b"}}]
    for documents, status, words in (([], 400, "`documents` must be"), (["word"], 424, "must give a number")):
        reply = server.http.post(path, json=request | {"documents": documents})
        assert (reply.status_code, words in reply.json()["message"]) == (status, True)


def transcribe(client, output, **more):
    return client.audio.transcriptions.create(model="hear", file=("talk.wav", json.dumps(output).encode()), **more)


@pytest.mark.both_indexes
def test_transcription_in_each_format(server, client):
    assert (
        transcribe(client, "Hello", language="en", temperature=0.5, timestamp_granularities=["word", "segment"]).text
        == "Hello"
    )
    params = {"language": "en", "temperature": 0.5, "timestamp_granularities": ["word", "segment"]}
    assert notes(server, "hear", "heard")[-1] == ["talk.wav", params]
    assert transcribe(client, SPEECH, response_format="text") == "Hello <there>. Bye.\n"
    verbose = transcribe(client, SPEECH, response_format="verbose_json")
    assert (verbose.duration, [(own.id, own.end) for own in verbose.segments]) == (3661.25, [(0, 1.5), (1, 3661.25)])
    assert transcribe(client, SPEECH, response_format="srt") == (
        "1\n00:00:00,000 --> 00:00:01,500\nHello <there>.\n\n2\n00:00:01,500 --> 01:01:01,250\nBye.\n\n"
    )
    assert transcribe(client, SPEECH, response_format="vtt") == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nHello &lt;there&gt;.\n\n00:00:01.500 --> 01:01:01.250\nBye.\n\n"
    )


@pytest.mark.both_indexes
def test_a_transcription_that_cannot_be_given_says_why_and_leaves_no_draft(server, client):
    with refused(openai.BadRequestError, "response_format", match="no `segments`"):
        transcribe(client, "Hello", response_format="srt")
    with refused(openai.InternalServerError, match="must give a text"):
        transcribe(client, 5)
    before = set(server.folder.glob("*/.pipeline/spool/*"))
    with refused(openai.BadRequestError, "stream"):
        transcribe(client, "Hello", stream=True)
    with refused(openai.NotFoundError, "model"):
        client.audio.transcriptions.create(model="whisper-1", file=("a.wav", b"a"))
    assert set(server.folder.glob("*/.pipeline/spool/*")) <= before
