"""From annotations to the OpenAPI document: first with no server, and then through real workers."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import AsyncIterator, Awaitable, Iterator
from pathlib import Path
from typing import Annotated, Literal, TypedDict

import jsonschema
import msgspec
import numpy as np
import pydantic
import pytest
from schemathesis.specs.openapi.definitions import OPENAPI_31_VALIDATOR

from pipeline import Done, End, Invalid, Many, To
from pipeline.core.config import Config, StageConfig
from pipeline.core.json_values import to_json_value
from pipeline.core.schemas import StageSchemas
from pipeline.http.routes import openapi
from pipeline.http.routes.openapi_types import add_types
from pipeline.remote.gateway.gateway import _refusal
from pipeline.remote.protocol.messages import Hello
from pipeline.stage.json_schemas import schemas_of
from tests.served import run_command, until
from tests.workers import KEY

FILE = {"url": "/jobs/a/files/b/c", "content_type": "text/plain", "size": 1}


@dataclasses.dataclass
class Health:
    """The server has a type of this name too."""

    pulse: int


class Tree(msgspec.Struct):
    children: list[Tree] = []


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    full_name: str = pydantic.Field("", alias="fullName")
    kittens: list[Cat] = []


class Größe(pydantic.BaseModel):
    kind: Literal["size"]


class Scan(pydantic.BaseModel, arbitrary_types_allowed=True):
    pixels: np.ndarray
    file: Path


class Mixed(TypedDict):
    cat: Cat
    tree: Tree
    pixels: np.ndarray


OtherCat = msgspec.defstruct("Cat", [("lives", int)])


class Both(msgspec.Struct):
    one: Cat
    other: OtherCat


def function(**annotations):
    def predictor(inputs, params): ...

    predictor.__annotations__ = {name.rstrip("_"): annotation for name, annotation in annotations.items()}
    return predictor


def document(*stages, gathers=(), after=None):
    """Each stage is its default function, or all its functions by name."""
    settings = [StageConfig(gather=at in gathers, after=(after or {}).get(at, ())) for at in range(len(stages))]
    config = Config(stages={f"predictor_{at}": own for at, own in enumerate(settings)})
    published = {
        at: schemas_of(own if isinstance(own, dict) else {"": own}, is_first=not at, is_last=at == len(stages) - 1)
        for at, own in enumerate(stages)
    }
    made = openapi.document(config)
    add_types(made, config, {at: msgspec.json.decode(text, type=StageSchemas) for at, text in published.items()})
    made = json.loads(msgspec.json.encode(made))
    OPENAPI_31_VALIDATOR.validate(made)
    return made


def fits(made, schema, value):
    return jsonschema.Draft202012Validator(schema | {"components": made["components"]}).is_valid(value)


def takes(made, **body):
    return fits(made, made["paths"]["/predict"]["post"]["requestBody"]["content"]["application/json"]["schema"], body)


def gives(made, output):
    return fits(made, made["components"]["schemas"]["JobReply"]["properties"]["outputs"], [output])


@pytest.mark.parametrize("annotation", [list, "list[Missing]", "Missing", "not Python", np.ndarray, str, None])
def test_with_nothing_to_say_the_document_is_unchanged(annotation):
    plain = json.loads(msgspec.json.encode(openapi.document(Config())))
    assert document(function(), function()) == plain
    assert document(function(inputs=annotation, params=annotation, return_=annotation)) == plain


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (str, "a", 1),
        (Health, {"pulse": 1}, {"status": "ok"}),
        (Tree, {"children": [{"children": []}]}, {"children": [{"children": 1}]}),
        (Health | Tree, {"pulse": 1}, 1),
        (Cat, {"kind": "cat", "kittens": [{"kind": "cat"}]}, {"kind": "cat", "kittens": [{}]}),
        (Annotated[Cat | Größe, pydantic.Field(discriminator="kind")], {"kind": "size"}, {"kind": "dog"}),
        (Mixed, {"cat": {"kind": "cat"}, "tree": {}, "pixels": [1]}, {"cat": {}, "tree": {}, "pixels": [1]}),
        (Both, {"one": {"kind": "cat"}, "other": {"lives": 1}}, {"one": {"lives": 1}, "other": {"kind": "cat"}}),
    ],
)
def test_a_type_describes_inputs_and_outputs(kind, good, bad):
    made = document(function(inputs=list[kind], return_="Missing"), function(return_=list[kind | Invalid]))
    assert (takes(made, inputs=[good]), takes(made, inputs=[bad])) == (True, False)
    assert (gives(made, good), gives(made, None), gives(made, bad)) == (True, True, False)
    assert "status" in made["components"]["schemas"]["Health"]["properties"]
    assert "#/$defs/" not in json.dumps(made) and "#/msgspec/" not in json.dumps(made)


def test_one_class_has_one_name_and_two_have_two():
    made = document(function(inputs=list[Tree], params=list[OtherCat], return_=list[Tree | Cat]))
    names = set(made["components"]["schemas"]) - set(openapi.document(Config())["components"]["schemas"])
    assert names == {"Tree", "Cat", "Cat_2"}


def test_a_pydantic_model_is_described_as_it_is_read_and_written():
    made = document(function(inputs=list[Cat], return_=list[Cat | Scan]))
    read, written = (made["components"]["schemas"][name]["properties"] for name in ("Cat", "Cat_2"))
    assert {"fullName" in own for own in (read, written)} == {True, False}
    assert not takes(made, inputs=[{"kind": "cat", "fullName": 1}])
    output = to_json_value(Cat(kind="cat"))
    assert gives(made, output) and not gives(made, dict.fromkeys(output, 1) | {"kind": "cat", "kittens": []})
    assert gives(made, {"pixels": [[1]], "file": FILE}) and not gives(made, {"pixels": [[1]], "file": "a"})


@pytest.mark.parametrize(
    ("returned", "good", "bad"),
    [
        (list[Many[int] | Done[str] | Exception], [1], 1),
        (list[Path], FILE, "a"),
        (Awaitable[list[int]], 1, "a"),
        (Iterator[tuple[int, str | Invalid]], ["a"], "a"),
        (AsyncIterator[tuple[int, str | End[Health]]], {"pulse": 1}, ["a"]),
    ],
)
def test_what_stands_in_an_inputs_place(returned, good, bad):
    made = document(function(return_=returned))
    assert (gives(made, good), gives(made, bad)) == (True, False)


def test_a_bare_end_leaves_the_output_open_and_describes_the_chunks():
    made = document(function(return_=Iterator[tuple[int, str | End]]))
    assert made["x-functions"] == {"": {"input": {}, "params": {}, "output": {}, "chunk": {"type": "string"}}}


@pytest.mark.parametrize("parts", [Many[str], To[Many[str]]])
def test_earlier_stages_add_to_the_shapes_of_an_output(parts):
    stages = function(return_=list[parts | Done[bool]]), function(return_=list[int])
    for gathers, expected in [((), [True, True, True, False]), ((1,), [True, True, False, False])]:
        assert [gives(document(*stages, gathers=gathers), output) for output in (1, True, [1], "a")] == expected


@pytest.mark.parametrize(
    ("sources", "may_be_a_list"), [(("predictor_0", "predictor_1"), True), (("input", "predictor_1"), False)]
)
def test_parts_that_a_join_collects_make_no_list_of_outputs(sources, may_be_a_list):
    made = document(function(return_=list[Many[str]]), function(), function(return_=list[int]), after={2: sources})
    assert (gives(made, 1), gives(made, [1])) == (True, may_be_a_list)


def test_each_named_function_has_its_own_request():
    first = {"": function(inputs=list[str]), "sum": function(inputs=list[int], params=list[Health]), "any": function()}
    made = document(first, {"": function(return_=list[str]), "count": function(return_=list[int])})
    assert takes(made, inputs=["a"]) and takes(made, inputs=["a"], function="count")
    assert takes(made, inputs=[1], function="sum", params={"pulse": 1}) and takes(made, inputs=[[]], function="any")
    for wrong in ({"inputs": [1]}, {"inputs": [1], "function": "sum"}, {"inputs": ["a"], "function": "sum"}):
        assert not takes(made, **wrong)
    assert [gives(made, output) for output in ("a", 1, [])] == [True, True, False]


def test_a_worker_of_the_first_release_is_refused_for_a_stage_that_validates():
    hello = Hello("old", "predictor", {}, "", 0)
    assert "sets validate" in _refusal(hello, {"predictor": StageConfig(validate=True)})
    assert _refusal(hello, {"predictor": StageConfig()}) is None


def typed(inputs, output):
    return f"def predictor(inputs{inputs}){output}:\n    return inputs\n"


@pytest.mark.slow
def test_schemas_follow_a_reload_and_come_from_remote_workers(serve, standalone):
    def types():
        own = server.http.get("/openapi.json").json().get("x-functions", {}).get("", {})
        return [own.get(part, {}).get("type") for part in ("input", "output")]

    def reload(source):
        (server.folder / "predictor_1.py").write_text(source)
        return run_command("reload", server.folder).returncode

    config = {"worker_keys": [KEY], "stages": {"predictor_3": {"workers": 0, "validate": True}}}
    sources = typed(": list[str]", ""), typed("", ""), typed(": list[int]", " -> list[int]")
    server = serve(*sources, config=config, ready=False)
    until(lambda: types() == ["string", None], "the first stage's schema")
    standalone.remote(server, "predictor_3")
    until(lambda: types() == ["string", "integer"], "the remote worker's schema")
    job = server.predict(["1", "a"])
    assert (job["outputs"], job["errors"][0]["code"]) == ([1, None], "invalid_input")

    assert (reload(typed(": list[float]", "")), types()) == (0, ["number", "integer"])
    (server.folder / "predictor_2.py").write_text("import time; time.sleep(1); 1 / 0")
    assert (reload(typed(": list[bool]", "")), types()) == (1, ["number", "integer"])
    (server.folder / "predictor_2.py").write_text(sources[1])
    assert (reload(typed("", "")), types()) == (0, [None, "integer"])
