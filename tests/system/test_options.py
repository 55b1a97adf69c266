import msgspec
import pytest

from tests.http.harness import refusal, unique
from tests.served import ECHO, run_command, until, write_folder

FIRST = """
import probe

def predictor(inputs, params, batch_size=1):
    for value in inputs:
        if isinstance(value, dict):
            probe.hold(value["hold"])
    probe.note("batches", [list(pair) for pair in zip(inputs, params)])
    outputs = [[value, dict(own)] for value, own in zip(inputs, params)]
    for own in params:
        own.clear()
    if "bad" in inputs:
        raise ValueError
    return outputs

def predictor_shout(inputs):
    probe.note("shouts", inputs)
    return [text.upper() for text in inputs]

def secret(inputs):
    return ["secret"] * len(inputs)

class predictor_class:
    pass
"""
SECOND = (
    ECHO + "async def predictor_count(inputs, *, params):\n    return [[len(v), p] for v, p in zip(inputs, params)]"
)


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(
        FIRST, SECOND, config={"stages": {"predictor_1": {"batch_size": 8, "batch_by": ["lang", "levl"]}}}
    )


def behind_a_gate(server, requests):
    gate = unique()
    server.submit([{"hold": gate}])
    server.wait_until_held(gate)
    ids = [server.submit(**request) for request in requests]
    server.release(gate)
    return list(map(server.result, ids))


@pytest.mark.both_indexes
def test_each_input_has_its_jobs_params_even_when_the_batch_runs_again(server):
    requests = [{"inputs": ["a", "b"], "params": {"n": 1}}, {"inputs": ["bad"]}, {"inputs": ["c"], "params": None}]
    jobs = behind_a_gate(server, requests)
    assert [job["outputs"] for job in jobs] == [[["a", {"n": 1}], ["b", {"n": 1}]], [None], [["c", {}]]]
    assert jobs[0]["stages"][0]["batch_size"] == 4


def test_params_can_come_in_msgpack_and_reach_a_later_stage(server):
    body = msgspec.msgpack.encode({"inputs": ["a"], "params": {"n": 7}, "function": "count"})
    reply = server.http.post("/predict", content=body, headers={"Content-Type": "application/msgpack"})
    assert msgspec.msgpack.decode(reply.content)["outputs"] == [[2, {"n": 7}]]


@pytest.mark.both_indexes
def test_a_batch_agrees_on_batch_by_and_is_filled_past_other_values(server):
    name, langs = unique(), ["en", "de", None, 1, True] * 8
    requests = [{"inputs": [name], "params": {"lang": lang, "other": n}} for n, lang in enumerate(langs)]
    behind_a_gate(server, requests)
    batches = [[repr(own["lang"]) for _, own in batch] for batch in server.notes("batches") if batch[0][0] == name]
    assert batches == [[repr(lang)] * 8 for lang in langs[:5]]


def test_a_misspelt_batch_by_brings_a_notice(server):
    server.predict(["a"], params={"level": 1})
    server.wait_for_log("notice: batch_by names 'levl', which no job has had, but one has the param 'level'")


def test_a_named_function_runs_where_it_is_defined_and_in_batches_of_its_own(server):
    functions = ["shout", None, "count", "shout"]
    jobs = behind_a_gate(server, [{"inputs": [f"f{n}"], "function": name} for n, name in enumerate(functions)])
    assert [job["outputs"] for job in jobs] == [["F0"], [["f1", {}]], [[2, {}]], ["F3"]]
    assert ["f0", "f3"] in server.notes("shouts")


@pytest.mark.parametrize("name", ["secret", "class", "predictor", "SHOUT", "__init__", "a\nb"])
def test_no_other_name_can_be_reached(server, name):
    detail = refusal(server.http.post("/predict", json={"inputs": ["a"], "function": name}), 422)
    assert "the named functions are count, shout" in detail


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"params": [1]}, 422, "`params` must be an object"),
        ({"params": {"a": "x" * 70_000}}, 413, "`params` is over"),
        ({"function": 3}, 422, "`function` must be text"),
        ({"function": ""}, 422, "`function` must be text"),
        ({"parms": {}}, 422, "Did you mean `params`"),
    ],
)
def test_bad_options_are_refused_with_the_cause(server, fields, status, words):
    assert words in refusal(server.http.post("/jobs", json={"inputs": ["a"], **fields}), status)


def test_options_are_part_of_an_idempotent_jobs_content(server):
    headers = {"Idempotency-Key": unique()}

    def post(**fields):
        return server.http.post("/jobs", json={"inputs": ["a"], **fields}, headers=headers)

    assert post(params={"a": 1, "b": 2}).json()["id"] == post(params={"b": 2, "a": 1}).json()["id"]
    refusal(post(params={"a": 2, "b": 2}), 422)
    refusal(post(params={"a": 1, "b": 2}, function="shout"), 422)


def test_a_job_accepted_while_stages_load_waits_to_learn_if_its_function_exists(serve):
    server = serve(FIRST, "import probe\nprobe.hold('loading')\n" + SECOND, ready=False)
    known, unknown = server.submit(["a"], function="count"), server.submit(["b"], function="none")
    server.submit(["c"])
    assert until(lambda: server.notes("batches")) == [[["c", {}]]]
    server.release("loading")
    assert server.result(known)["outputs"] == [[2, {}]]
    assert [error["code"] for error in server.result(unknown)["errors"]] == ["unknown_function"]


def test_the_examples_params_reach_every_stage(tmp_path):
    source = "def predictor(inputs, params):\n    return [v + p['end'] for v, p in zip(inputs, params)]"
    folder = write_folder(tmp_path, source, source)
    (folder / "example.py").write_text("example = ['a']\nparams = {'end': '!'}")
    assert "predictor_2: ok, returned 'a!!'" in run_command("check", folder).stdout


FINALIZING = """
import os, probe

def predictor(inputs):
    if "bad" in inputs:
        raise ValueError
    if "slow" in inputs:
        probe.hold("slow")
    return [(value, "out") for value in inputs]

def finalize(inputs, outputs):
    probe.note("finalized", [inputs, repr(outputs)])
    if "raise" in inputs:
        raise KeyError("in finalize")
    if "die" in inputs:
        os._exit(1)
    if "hang" in inputs:
        probe.hold("hang")
"""


@pytest.mark.slow
def test_finalize_follows_each_committed_call_and_its_faults_cost_no_input_anything(serve):
    config = {"stages": {"default": {"attempts": 1, "timeout": 2, "batch_size": 4}}}
    server = serve(FINALIZING, example=["example"], config=config)
    assert server.predict(["a", "b", "bad", "c"])["progress"]["done"] == 4
    cancelled = server.submit(["slow"])
    server.wait_until_held("slow")
    server.http.post(f"/jobs/{cancelled}/cancel")
    server.release("slow")
    for value in ("raise", "die", "hang", "last"):
        assert server.predict([value])["outputs"] == [[value, "out"]]
    notes = until(lambda: len(notes := server.notes("finalized")) >= 6 and notes)
    assert notes[0] == [["a", "b"], "[('a', 'out'), ('b', 'out')]"]
    assert [inputs for inputs, _ in notes[1:]] == [["c"], ["raise"], ["die"], ["hang"], ["last"]]
    assert "KeyError: 'in finalize'" in server.log
