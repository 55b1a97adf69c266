"""Branches and joins in a running server. `tests/index/contract/test_parts.py` tries random graphs on the index."""

import pytest

from tests.http.harness import unique
from tests.served import ECHO, run_command, until, write_folder
from tests.workers import KEY, wait_for_workers

# An input is Python source for the first stage's output, which is a dict with the source for each later stage.
FIRST = """
from pipeline import Done, Many, To

def predictor(inputs):
    return [eval(source) for source in inputs]
"""
BRANCH = """
import os, probe
import numpy as np
from pathlib import Path
from pipeline import Done, End, Many, Retry, To

def ran(name, fault=None):
    probe.note(name, __name__)
    if fault and not Path(f"{name}.open").exists():
        return fault
    return name

def written(name, text):
    Path(name).write_text(text)
    return Path(name).absolute()

def predictor(inputs):
    return [eval(order.get(__name__[-1], repr(__name__[-1]))) for order in inputs]

def predictor_loud(inputs):
    return [__name__.upper() for _ in inputs]

def half_a_stream(gate):
    yield 0, "half"
    probe.hold(gate)

def predictor_second_streams(inputs):
    return half_a_stream(inputs[0]["2"]) if __name__ == "predictor_2" else predictor(inputs)
"""
JOIN = """
from pathlib import Path

def predictor(inputs):
    return [{name: v.read_text() if isinstance(v, Path) else v for name, v in own.items()} for own in inputs]
"""
DIAMOND = {"predictor_3": {"after": ["predictor_1"]}, "predictor_4": {"after": ["predictor_2", "predictor_3"]}}


def both(second="2", third="3"):
    return {"predictor_2": second, "predictor_3": third}


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(FIRST, BRANCH, BRANCH, JOIN, example=["{}"], config={"stages": DIAMOND})


@pytest.mark.both_indexes
@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("{}", both()),
        ("To('predictor_3', {})", {"predictor_3": "3"}),
        ("To(['predictor_3', 'predictor_2'], {})", both()),
        ("""{'2': 'To("predictor_4", 7)'}""", both(7)),
        ("{'2': 'None'}", both(None)),
        ("Many([{}, To('predictor_2', {}), Done('early')])", [both(), {"predictor_2": "2"}, "early"]),
        ("To('predictor_2', Many([{}, {}]))", [{"predictor_2": "2"}] * 2),
        ("Many([])", []),
        ("{'2': 'Many([1, Many([2]), Done(3)])', '3': 'Many([])'}", both([1, [2], 3], [])),
        ("Many([{'3': 'Many([1, 2])'}])", [both("2", [1, 2])]),
        ("{'3': 'Done((1, 2))'}", [1, 2]),
        ("Many([{'2': 'Done((1,))'}, {}])", [[1], both()]),
        ("""{'2': 'written("note.txt", "a file")'}""", both("a file")),
        ("{'3': 'np.arange(5000)'}", both("2", list(range(5000)))),
    ],
)
def test_what_the_join_gets(server, source, output):
    assert server.predict([source])["outputs"] == [output]


@pytest.mark.both_indexes
@pytest.mark.parametrize(
    ("source", "stage", "code", "words"),
    [
        ("{'3': '1 / 0'}", 3, "predictor_error", "ZeroDivisionError"),
        ("To('predictor_4', {})", 1, "bad_output", "not among the stages that read it: predictor_2, predictor_3"),
        ("To([], {})", 1, "bad_output", "To with no stage"),
        ("To({}, 'predictor_2')", 1, "predictor_error", "To takes a stage's name"),
        ("To('predictor_2', To('predictor_3', {}))", 1, "bad_output", "To within To"),
        ("[To('predictor_2', {})]", 1, "bad_output", "pipeline.To belongs in an input's place"),
    ],
)
def test_a_fault_fails_its_input_and_no_other(server, source, stage, code, words):
    job = server.predict(["{}", source, "{}"])
    [error] = job["errors"]
    assert job["outputs"] == [both(), None, both()]
    assert (error["index"], error["stage"], error["code"]) == (1, f"predictor_{stage}", code)
    assert words in error["message"]


@pytest.mark.both_indexes
def test_branches_run_at_the_same_time(server):
    gate = unique()
    id = server.submit([repr(dict.fromkeys("23", f"probe.hold({gate!r})"))])
    until(lambda: len(server.notes(f"{gate}-held")) == 2, "both branches to run")
    server.release(gate)
    assert [visit["name"] for visit in server.result(id)["stages"]] == [f"predictor_{n}" for n in (1, 2, 3, 4)]


def test_a_skipped_stage_is_not_in_the_timings_and_makes_no_other_cold(server):
    visits = server.predict(["To('predictor_3', {})"])["stages"]
    assert [visit["name"] for visit in visits] == ["predictor_1", "predictor_3", "predictor_4"]
    server.predict(["{}"])
    assert not any(visit["cold"] for visit in server.predict(["To('predictor_3', {})", "{}"])["stages"])


@pytest.mark.both_indexes
@pytest.mark.parametrize(("ending", "status"), [("Done(1)", "succeeded"), ("ValueError()", "failed")])
def test_an_input_that_ends_in_one_branch_does_not_wait_for_the_other(server, ending, status):
    gate = unique()
    id = server.submit([repr({"2": f"probe.hold({gate!r})", "3": ending})])
    assert server.result(id)["status"] == status
    server.release(gate)
    assert server.predict(["{}"])["outputs"] == [both()]


@pytest.mark.both_indexes
def test_a_retry_runs_only_the_branch_that_had_not_finished(server):
    name, gate = unique(), unique()
    id = server.submit([repr({"2": f"ran({name!r})", "3": f"probe.hold({gate!r}) or ran({name!r}, ValueError())"})])
    until(lambda: server.notes(name) and not any(server.stages()[1][key] for key in ("depth", "running")), "stage 2")
    server.release(gate)
    failed = server.result(id)
    assert (failed["status"], [visit["name"][-1] for visit in failed["stages"]]) == ("failed", ["1", "2", "3"])
    server.release(name)
    server.http.post(f"/jobs/{id}/retry").raise_for_status()
    assert server.result(id)["outputs"] == [both(name, name)]
    assert server.notes(name) == ["predictor_2", "predictor_3", "predictor_3"]


def test_a_named_function_runs_in_each_branch(server):
    assert server.predict(["{}"], function="loud")["outputs"] == [both("PREDICTOR_2", "PREDICTOR_3")]


@pytest.mark.both_indexes
@pytest.mark.slow
def test_a_half_finished_graph_outlasts_a_crash_and_cannot_be_rewired(serve):
    server = serve(FIRST, BRANCH, BRANCH, JOIN, config={"stages": DIAMOND})
    id = server.submit([repr({"2": "ran('first')", "3": "probe.hold('gate') or 3"})])
    server.wait_until_held("gate")
    until(lambda: server.notes("first") and not any(server.stages()[1][key] for key in ("depth", "running")), "stage 2")
    server.kill()
    server.release("gate")
    write_folder(server.folder, config={})
    refused = run_command("serve", server.folder, "--port", 0)
    assert refused.returncode != 0
    assert "predictor_4 (after predictor_2 and predictor_3), but" in refused.stdout + refused.stderr
    write_folder(server.folder, config={"stages": DIAMOND})
    server = serve()
    assert server.result(id)["outputs"] == [both("first", 3)]
    assert server.notes("first") == ["predictor_2"]


SPLIT = "from pipeline import Many\ndef predictor(inputs):\n    return [Many(text.split()) for text in inputs]"
LENGTHS = "def predictor(inputs):\n    return [len(value) for value in inputs]"
LONG_ONES = """
from pipeline import To
def predictor(inputs):
    return [word if len(word) > 3 else To("predictor_5", word) for word in inputs]
"""
SHOUT = """
from pipeline import End
def predictor(inputs):
    for i, word in enumerate(inputs):
        yield i, word
        yield i, End(word.upper())
"""
RECORD = """
def predictor(inputs):
    return [[own["input"], own["predictor_2"] + 0, own["predictor_3"] + [], own.get("predictor_4")] for own in inputs]
"""
DOCUMENTS = {
    "predictor_2": {"gather": True},
    "predictor_3": {"after": ["predictor_1"]},
    "predictor_5": {"after": ["input", "predictor_2", "predictor_3", "predictor_4"]},
}


@pytest.mark.slow
def test_parts_in_branches_with_streams_a_remote_join_and_a_reload(serve, standalone, cli):
    stages = DOCUMENTS | {"predictor_5": DOCUMENTS["predictor_5"] | {"workers": 0}}
    config = {"stages": stages, "worker_keys": [KEY]}
    server = serve(SPLIT, LENGTHS, LONG_ONES, SHOUT, RECORD, example=["a longer text"], config=config, ready=False)
    server.wait_for_log("ready at")
    worker = standalone.remote(server, "predictor_5")
    wait_for_workers(server, 4)
    worker.wait_for_log(r"\(measured\)")

    id = server.submit(["a long one", "no", ""])
    assert server.result(id)["outputs"] == [
        ["a long one", 3, ["a", "long", "one"], ["LONG"]],
        ["no", 1, ["no"], None],
        ["", 0, [], []],
    ]
    with server.events(id) as events:
        chunks = [data for kind, data, _ in events if kind == "chunk"]
    assert [(own["index"], own["part"], own["stage"], own["data"]) for own in chunks] == [
        (0, [1], "predictor_4", "long")
    ]

    (server.folder / "predictor_4.py").write_text(SHOUT.replace("upper", "title"))
    cli("reload", server.folder)
    assert server.predict(["long"])["outputs"] == [["long", 1, ["long"], ["Long"]]]


@pytest.mark.parametrize(
    ("example", "batch_size", "shown"),
    [
        (["longer words", "a b c d e f g h i", "last"], "auto", "['longer words', 2, ['longer', 'words'], ['LONGER', "),
        pytest.param(["word"], 1, "['word', 1, ['word'], ['WORD']]", marks=pytest.mark.slow),
        pytest.param(["a"], "auto", "returned 'a' to predictor_5", marks=pytest.mark.slow),
        pytest.param(["longer words"], 1, "not called", marks=pytest.mark.slow),
        pytest.param(["a b c d e f g h i"], "auto", "not called", marks=pytest.mark.slow),
        pytest.param(["one ends"], "auto", "not called", marks=pytest.mark.slow),
    ],
)
def test_the_example_brings_a_join_what_a_job_would_or_nothing(tmp_path, example, batch_size, shown):
    config = {"stages": DOCUMENTS | {"default": {"batch_size": batch_size}}}
    ends = LONG_ONES.replace("import To", "import Done, To").replace("[word", "[Done(0) if word == 'ends' else word")
    checked = run_command(
        "check", write_folder(tmp_path, SPLIT, LENGTHS, ends, SHOUT, RECORD, example=example, config=config)
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr
    assert shown in checked.stdout


@pytest.mark.slow
def test_a_branch_that_reads_the_input_cannot_ask_for_what_no_caller_can_send(tmp_path):
    typed = "import numpy as np\ndef predictor(inputs: list[np.ndarray]):\n    return inputs"
    stages = {
        "predictor_2": {"after": ["input"], "validate": True},
        "predictor_3": {"after": "predictor_1, predictor_2"},
    }
    checked = run_command("check", write_folder(tmp_path, ECHO, typed, ECHO, config={"stages": stages}))
    assert checked.returncode != 0
    assert "no caller can send a value of type ndarray" in checked.stdout + checked.stderr


@pytest.mark.slow
@pytest.mark.both_indexes
def test_a_large_value_is_stored_once_for_all_its_readers(serve):
    held = "import probe\ndef predictor(inputs):\n    probe.hold('gate')\n    return [len(value) for value in inputs]"
    stages = {f"predictor_{n}": {"after": ["input"]} for n in (2, 3)}
    stages["predictor_4"] = {"after": ["predictor_1", "predictor_2", "predictor_3"]}
    server = serve(held, held, held, ECHO, config={"stages": stages})
    first = server.submit(["x" * 600_000])
    until(lambda: len(server.notes("gate-held")) == 3, "all branches to run")
    [size] = set(server.spool().values())
    assert (len(server.spool()), size // 100_000) == (1, 6)

    second, third = server.submit(["y"]), server.submit(["z"])
    jobs = [server.job(id) for id in (first, second, third)]
    assert [(job["status"], job.get("queue_position")) for job in jobs] == [
        ("running", None),
        ("queued", 0),
        ("queued", 1),
    ]
    server.release("gate")
    assert server.result(first)["outputs"] == [{f"predictor_{n}": 600_000 for n in (1, 2, 3)}]
    until(lambda: not server.spool(), "the value to be deleted")


@pytest.mark.slow
def test_a_join_is_not_tried_on_an_example_that_a_source_has_not_seen(serve):
    strict = "def predictor(inputs):\n    return [own['predictor_2'] + own['predictor_3'] for own in inputs]"
    stages = DIAMOND | {"predictor_2": {"workers": 0}}
    server = serve(ECHO, ECHO, ECHO, strict, example=[1], config={"stages": stages}, ready=False)
    assert "no example" in server.wait_for_log(r"predictor_4.*loaded in.*")[0]
    assert "KeyError" not in server.log


@pytest.mark.both_indexes
def test_a_stream_that_done_cuts_off_is_reset(server):
    stream, done = unique(), unique()
    id = server.submit([repr({"2": stream, "3": f"probe.hold({done!r}) or Done(1)"})], function="second_streams")
    with server.events(id) as events:
        assert next(events)[0] == "chunk"
        server.release(done)
        [(kind, reset, _), (_, job, _)] = events
    server.release(stream)
    assert (kind, reset["stage"], job["outputs"]) == ("reset", "predictor_2", [1])


@pytest.mark.slow
def test_a_stage_whose_output_does_not_fit_its_reader_is_noticed(serve):
    typed = "def predictor(inputs: list[dict[str, int]]):\n    return inputs"
    server = serve(FIRST, BRANCH, BRANCH, typed, config={"stages": DIAMOND | {"default": {"validate": True}}})
    job = server.predict([repr({"3": "'three'"}), "{}"])
    assert (job["outputs"], job["errors"][0]["code"]) == ([None, both(2, 3)], "invalid_input")
    server.wait_for_log(r"notice: predictor_4.py's predictor got a value that does not fit its annotation: Expected")


def test_an_upload_is_a_path_at_a_typed_join_by_either_route(serve):
    typed = """
import dataclasses, pathlib
Found = dataclasses.make_dataclass("Found", [("input", pathlib.Path), ("predictor_1", int)])
def predictor(inputs: list[Found]):
    return [found.input.read_text() * found.predictor_1 for found in inputs]
"""
    stages = {"predictor_2": {"after": ["input", "predictor_1"], "validate": True}}
    server = serve("def predictor(inputs):\n    return [2] * len(inputs)", typed, config={"stages": stages})
    upload = {"inputs": ("a.txt", b"ab")}
    assert server.http.post("/predict", files=upload).json()["outputs"] == ["abab"]
    assert server.http.post("/infer", files=upload).json()["prediction"] == ["abab"]
