"""Stand-ins for a model of each task, which do as their inputs say."""

import contextlib

import openai
import pytest
import yaml

from tests.served import PATIENCE, until, write_folder

EMBEDDINGS = """
import numpy as np, probe
from pipeline import Invalid

def embed(text, params):
    order, _, name = text.partition(" ")
    if order in ("note", "fail"):
        probe.note(name, params)
    if order == "hold":
        probe.hold(name)
    vector = np.array([len(text), 4, 12], "float32")
    return {
        "refuse": Invalid("too rude"), "fail": ValueError("broken"), "matrix": [[1.0]], "nan": vector * np.nan,
        "counted": {"embedding": vector, "usage": {"prompt_tokens": 7}},
    }.get(order, vector)

def predictor(inputs, params):
    return list(map(embed, inputs, params))
"""

# The last message is a list of steps. `first` and `later` are steps for the first run alone, and for the others.
CHAT = """
import json, os, time, probe
from pipeline import End, Invalid

def steps_of(steps, params, name):
    again = (probe.HERE / f"{name}.notes").exists()
    probe.note(name, params)
    for step in steps:
        if isinstance(step, list) and step[0] in ("first", "later"):
            if again != (step[0] == "later"):
                continue
            step = step[1]
        match step:
            case ["hold", name]: probe.hold(name)
            case ["exit"]: os._exit(1)
            case ["raise"]: raise ValueError("broken")
            case ["refuse"]: yield Invalid("too rude")
            case ["end", value]: yield End(value)
            case ["forever"]:
                while not time.sleep(0.01):
                    yield "."
            case _: yield step

def predictor(inputs, params):
    for at, (messages, options) in enumerate(zip(inputs, params)):
        name, _, steps = messages[-1]["content"].partition(" ")
        for step in steps_of(json.loads(steps), options, name):
            yield at, step
"""

RERANK = """
import probe

def score(query, document):
    if document.startswith("fail "):
        probe.note(document[5:], query)
        return ValueError("broken")
    return "high" if document == "word" else len(set(query.split()) & set(document.split())) / 4

def predictor(inputs):
    return [score(*pair) for pair in inputs]
"""

TRANSCRIPTION = """
import json, probe

def predictor(inputs, params):
    probe.note("heard", [inputs[0].name, params[0]])
    return [json.loads(path.read_bytes()) for path in inputs]
"""

MODELS = {"embed": (EMBEDDINGS, "embeddings"), "talk": (CHAT, "chat"), "rank": (RERANK, "rerank")}
MODELS["hear"] = TRANSCRIPTION, "transcription"


def write_models(top, names=tuple(MODELS), **settings):
    for name in names:
        source, task = MODELS[name]
        write_folder(top / name, source, config={"task": task, "stages": {"default": {"batch_size": 4}}})
    (top / "config.yaml").write_text(yaml.safe_dump({"pipelines": {name: name for name in names}} | settings))
    return top


def options(server, key="none"):
    return {"base_url": f"{server.url}/v1", "api_key": key, "timeout": PATIENCE, "_strict_response_validation": True}


def client_of(server, key="none", **more):
    return openai.OpenAI(**options(server, key) | more, http_client=openai.DefaultHttpxClient(trust_env=False))


def embed(client, input="a", **more):
    """As floats, since the client's strict validation refuses the base64 that it asks for by default."""
    return client.embeddings.create(**{"model": "embed", "input": input, "encoding_format": "float"} | more)


def all_ready(server, seconds=PATIENCE):
    def states():
        reply = server.http.get("/pipelines", headers={"Authorization": "Bearer plain"})
        return {own["state"] for own in reply.json()["pipelines"]}

    until(lambda: states() == {"ready"}, "every pipeline", seconds)
    return server


def notes(server, model, name):
    return server.notes(f"{model}/{name}")


@contextlib.contextmanager
def refused(kind, param=None, code=None, match=None):
    with pytest.raises(kind, match=match) as caught:
        yield
    assert set(caught.value.body) == {"message", "type", "param", "code"}
    assert caught.value.param == param
    assert code in (None, caught.value.code)
