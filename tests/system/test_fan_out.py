import pytest

from tests.http.harness import unique
from tests.served import ECHO, until

# An input is Python source for the stage's output. Each part is the source for the next stage's.
EVAL = """
import os, probe, itertools
import numpy as np
from pathlib import Path
from pipeline import Done, Many

def once(name, fault):
    if not Path(f"{name}.open").exists():
        fault()
    probe.note(name, "ran")
    return name

def predictor(inputs):
    return [eval(source) for source in inputs]
"""
SHOW = "def predictor(inputs):\n    return [repr(value) for value in inputs]"


@pytest.fixture(scope="module")
def server(serve_for_module):
    config = {"limits": {"parts": 50}, "stages": {"predictor_3": {"gather": True}, "default": {"attempts": 1}}}
    return serve_for_module(EVAL, EVAL, SHOW, ECHO, example=["Many(['1', '2'])"], config=config)


@pytest.mark.both_indexes
@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("Many(['1', '(2,)', 'b\"3\"'])", "[1, (2,), b'3']"),
        ("Many([])", "[]"),
        ("'7'", "[7]"),
        ("Many(str(n) for n in range(50))", repr(list(range(50)))),
        ("Many(np.array(['1', '2']))", "[1, 2]"),
        ("Done({'skipped': True})", {"skipped": True}),
        ("'Done(5)'", 5),
        ("Done(Many([1, Done(2)]))", [1, 2]),
        ("Many(['1', 'Done((2,))', Done('three')])", "[1, (2,), 'three']"),
        ("Many(['Done(1)'])", "[1]"),
        ("Many(['Many([1, 2])', '3', 'Done((4,))', 'Many([])'])", ["[1, 2]", "[3]", [4], "[]"]),
        ("Many([Many(['1', '2']), Many(['3'])])", ["[1, 2]", "[3]"]),
    ],
)
def test_what_the_gather_gets(server, source, output):
    assert server.predict([source])["outputs"] == [output]


@pytest.mark.both_indexes
@pytest.mark.parametrize(
    ("source", "stage", "code", "words"),
    [
        ("Many(['1', '1 / 0'])", 2, "predictor_error", "ZeroDivisionError"),
        ("Many(['1', 'Many([2, KeyError(3)])'])", 2, "predictor_error", "KeyError"),
        ("Many(['1', 'os._exit(1)', '3'])", 2, "worker_crashed", "status 1"),
        ("Many(str(1 / n) for n in (1, 0))", 1, "predictor_error", "ZeroDivisionError"),
        ("Many('text')", 1, "predictor_error", "Many takes a list"),
        ("Many(itertools.count())", 1, "bad_output", "more than 50 parts; make fewer, or raise limits.parts"),
        ("Many(['Many(range(30))'] * 2)", 2, "bad_output", "more than 50 parts"),
        ("{'inside': Many([1])}", 1, "bad_output", "pipeline.Many belongs in an input's place"),
        ("Many(['Many([])', 'Done(object())'])", 4, "bad_output", "type object"),
    ],
)
def test_a_failed_part_fails_its_input_and_no_other(server, source, stage, code, words):
    job = server.predict(["Many(['1', '2'])", source, "'3'"])
    [error] = job["errors"]
    assert job["outputs"] == ["[1, 2]", None, "[3]"]
    assert (error["index"], error["stage"], error["code"]) == (1, f"predictor_{stage}", code)
    assert words in error["message"]


@pytest.mark.both_indexes
def test_a_retry_runs_only_the_parts_that_did_not_succeed(server):
    good, bad = unique(), unique()
    server.release(good)
    id = server.submit([f"Many({[f'once({good!r}, None)', f'once({bad!r}, lambda: 1 / 0)']})"])
    assert server.result(id)["status"] == "failed"
    before = len(server.notes(good))
    server.release(bad)
    server.http.post(f"/jobs/{id}/retry")
    assert server.result(id)["outputs"] == [repr([good, bad])]
    assert len(server.notes(good)) == before


@pytest.mark.both_indexes
def test_a_file_passes_through_parts(server):
    [[shown, file]] = server.predict(["Many(['Many([])', 'Done(Path(\"probe.py\"))'])"])["outputs"]
    assert (shown, server.http.get(file["url"]).text) == ("[]", (server.folder / "probe.py").read_text())


@pytest.mark.both_indexes
@pytest.mark.slow
def test_two_gathers_close_two_levels_and_a_kill_loses_no_part(serve):
    split = "from pipeline import Many\ndef predictor(inputs):\n    return [Many(t.split({!r})) for t in inputs]"
    upper = """
        import probe
        def predictor(inputs):
            if "wait" in inputs:
                probe.hold("gate")
            return [word.upper() for word in inputs]
    """
    join = "def predictor(inputs):\n    return [{!r}.join(parts) for parts in inputs]"
    stages = {"predictor_3": {"batch_size": 2}, "predictor_4": {"gather": True}, "predictor_5": {"gather": True}}
    sources = split.format("."), split.format(" "), upper, join.format("-"), join.format("/")
    server = serve(*sources, config={"stages": stages}, example=["a b.c"])
    id = server.submit(["a b.c d e.wait f", "g"])
    server.wait_until_held("gate")
    server.kill()
    server.release("gate")
    job = serve().result(id)
    assert job["outputs"] == ["A-B/C-D-E/WAIT-F", "G"]
    assert [stage["name"] for stage in job["stages"]] == [f"predictor_{n}" for n in range(1, 6)]


@pytest.mark.slow
def test_a_huge_input_starves_no_small_job(serve):
    split = "from pipeline import Many\ndef predictor(inputs):\n    return [Many(range(n)) for n in inputs]"
    work = """
        import probe
        def predictor(inputs):
            if 500 in inputs:
                probe.hold("early")
            if 3000 in inputs:
                probe.hold("late")
            return inputs
    """
    total = "def predictor(inputs):\n    return [[len(parts), parts == list(range(len(parts)))] for parts in inputs]"
    server = serve(split, work, total, config={"stages": {"predictor_3": {"gather": True}}, "limits": {"queued": 2}})
    huge = server.submit([100_000])
    server.wait_until_held("early")
    depth = server.stages()[1]["depth"]
    small = server.submit([2])
    until(lambda: server.stages()[1]["depth"] == depth + 2, "the small job's parts")
    server.release("early")
    assert server.result(small)["outputs"] == [[2, True]]
    server.release("late")
    assert server.result(huge)["outputs"] == [[100_000, True]]
