"""What goes wrong within a batch stays with the input that caused it."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import postgres
from tests.served import until

pytestmark = pytest.mark.both_indexes

# An input is text, or a dict that says what to do with it.
FIRST = """
    import probe

    class Unloadable:
        def __reduce__(self):
            return int, ("no number",)

    def predictor(inputs, batch_size):
        probe.note("first", {"inputs": [str(x)[:40] for x in inputs], "batch_size": batch_size})
        for x in inputs:
            if isinstance(x, dict) and "hold first" in x:
                probe.hold(x["hold first"])
        if "too few" in inputs:
            return inputs[1:]
        if "too many" in inputs:
            return ["extra", *inputs]
        if "none" in inputs:
            return None
        if "text" in inputs:
            return "x" * len(inputs)
        if "dict" in inputs:
            return dict(enumerate(inputs))
        special = {"unpicklable": lambda: 0, "unloadable": Unloadable(), "returned": KeyError("turned away")}
        return [special.get(x, x) if isinstance(x, str) else x for x in inputs]
"""
SECOND = """
    import numpy, probe

    BUFFER = numpy.zeros((64, 10_000))

    class Mute(Exception):
        def __str__(self):
            raise TypeError

    def one(row, x):
        if x == "raise":
            raise ValueError("no text")
        if x == "mute":
            raise Mute
        if x == "interrupt":
            raise KeyboardInterrupt
        if x == "surrogate":
            raise ValueError("half \\ud800")
        if isinstance(x, dict) and "hold" in x:
            probe.hold(x["hold"])
        if isinstance(x, dict) and "fill" in x:
            BUFFER[row] = x["fill"]
            return BUFFER[row]
        if isinstance(x, list):
            x.append("seen")
        return x

    def predictor(inputs):
        probe.note("second", [str(x)[:40] for x in inputs])
        return [one(row, x) for row, x in enumerate(inputs)]
"""
THIRD = """
    import probe

    def predictor(inputs):
        probe.note("third", [str(x)[:40] for x in inputs])
        return [x.mean() if hasattr(x, "mean") else x for x in inputs]
"""
SIZES = {
    "default": {"max_wait": 0, "batch_size": 64},
    "predictor_1": {"batch_size": 8},
}
_gates = (f"gate-{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def shared(serve_for_module):
    return serve_for_module(FIRST, SECOND, THIRD, example=["example"], config={"stages": SIZES})


@pytest.fixture
def server(shared):
    for notes in shared.folder.glob("*.notes"):
        notes.unlink()
    yield shared
    assert shared.metric("pipeline_worker_restarts_total") == 0


def hold(server, key="hold"):
    gate = next(_gates)
    server.submit([{key: gate}])
    server.wait_until_held(gate)
    return gate


def queue_at_second(server, jobs, **fields):
    """Returns the gate that keeps the second stage from the jobs, and their ids."""
    gate = hold(server)
    ids = [server.submit(inputs, **fields) for inputs in jobs]
    until(lambda: server.stages()[1]["depth"] == sum(map(len, jobs)), "the inputs to reach the second stage")
    return gate, ids


def in_one_batch(server, jobs):
    gate, ids = queue_at_second(server, jobs)
    server.release(gate)
    return [server.result(id) for id in ids]


def only_error(job):
    [error] = job["errors"]
    assert job["status"] == "failed"
    return error


def test_one_raising_input_costs_63_other_callers_nothing_but_a_few_calls(server):
    texts = [f"good {number}" for number in range(63)]
    jobs = in_one_batch(server, [[text] for text in [*texts[:40], "raise", *texts[40:]]])
    assert only_error(jobs.pop(40)) == {
        "index": 0,
        "stage": "predictor_2",
        "code": "predictor_error",
        "message": "ValueError: no text",
    }
    assert [job["outputs"] for job in jobs] == [[text] for text in texts]
    calls = [call for call in server.notes("second")[1:] if call != ["example"]]
    assert len(calls[0]) == 64
    assert len(calls) <= 1 + 2 * 6
    assert not any("raise" in call for call in server.notes("third"))
    server.wait_for_log(r"predictor_2 +\| .*predictor_2.py\", line \d+, in one")


def test_a_stage_that_fails_everything_makes_about_one_call_for_each(server):
    [job] = in_one_batch(server, [["raise"] * 64])
    assert [error["index"] for error in job["errors"]] == list(range(64))
    assert len(server.notes("second")) <= 64 + 12


@pytest.mark.parametrize(
    ("culprit", "came"),
    [
        ("too few", "0 outputs"),
        ("too many", "2 outputs"),
        ("none", "a value of type NoneType"),
        ("text", "a value of type str"),
        ("dict", "a value of type dict"),
    ],
)
def test_a_miscount_shifts_no_result(server, culprit, came):
    job = server.predict(["a", "b", culprit, "c"])
    assert job["outputs"] == ["a", "b", None, "c"]
    assert only_error(job)["code"] == "bad_output"
    assert f"predictor_1.py returned {came} for 1 input" in only_error(job)["message"]


def test_no_call_is_larger_than_the_batch_size_and_jobs_come_back_in_order(server):
    jobs = [[f"{job}.{n}" for n in range(5)] for job in range(10)]
    jobs.insert(5, list(range(1000)))
    ids = [server.submit(inputs) for inputs in jobs]
    assert [server.result(id)["outputs"] for id in ids] == jobs
    calls = server.notes("first")
    assert max(len(call["inputs"]) for call in calls) == 8
    assert {call["batch_size"] for call in calls} == {8}
    assert sum(len(call["inputs"]) for call in calls) == 1050


def test_inputs_changed_in_place_are_retried_from_their_original_values(server):
    large = "x" * 400_000
    [job] = in_one_batch(server, [[["a"], [large], "raise", ["c"]]])
    assert job["outputs"] == [["a", "seen"], [large, "seen"], None, ["c", "seen"]]


def test_a_predictor_that_reuses_its_output_buffer_mixes_up_nothing_when_a_batch_is_split(server):
    [job] = in_one_batch(server, [[{"fill": 1}, {"fill": 2}, "raise", {"fill": 4}, {"fill": 5}]])
    assert job["outputs"] == [1, 2, None, 4, 5]


@pytest.mark.parametrize(
    ("culprit", "stage", "code", "words"),
    [
        ("unpicklable", "predictor_1", "bad_output", "type function"),
        ("returned", "predictor_1", "predictor_error", "KeyError: 'turned away'"),
        ("unloadable", "predictor_2", "bad_input", "no number"),
        ("mute", "predictor_2", "predictor_error", "Mute"),
        ("interrupt", "predictor_2", "predictor_error", "KeyboardInterrupt"),
        ("surrogate", "predictor_2", "predictor_error", "half \\ud800"),
    ],
)
def test_only_the_odd_input_fails_and_readably(server, culprit, stage, code, words):
    job = server.predict(["a", culprit, "b"])
    error = only_error(job)
    assert job["outputs"] == ["a", None, "b"]
    assert (error["index"], error["stage"], error["code"]) == (1, stage, code)
    assert words in error["message"]


def test_a_returned_exception_costs_no_second_call(server):
    assert server.predict(["a", "returned", "b"])["outputs"] == ["a", None, "b"]
    assert [call["inputs"] for call in server.notes("first")] == [["a", "returned", "b"]]


def test_an_input_whose_spool_file_is_gone_fails_alone(server):
    gate = hold(server, "hold first")
    before = set(server.spool())
    id = server.submit(["a", "x" * 100_000, "b"])
    [file] = set(server.spool()) - before
    if postgres.IS_SERVED:
        postgres.query(server.index, "DELETE FROM file_pieces WHERE key = %s", file)
    else:
        (server.folder / ".pipeline" / "spool" / file).unlink()
    server.release(gate)
    job = server.result(id)
    assert job["outputs"] == ["a", None, "b"]
    assert only_error(job)["code"] == "bad_input"
    assert "FileNotFoundError" in only_error(job)["message"]


def test_bodies_with_one_request_id_get_their_own_results(server):
    def ask(number):
        return server.http.post("/predict", json={"inputs": [number]}, headers={"X-Request-ID": "same"}).json()

    with ThreadPoolExecutor(10) as pool:
        assert [job["outputs"] for job in pool.map(ask, range(50))] == [[number] for number in range(50)]


def test_a_record_that_waits_too_long_at_the_first_stage_never_runs(server):
    gate = hold(server, "hold first")
    job = server.result(server.submit(["late"], queue_timeout=0.2))
    server.release(gate)
    assert job["status"] == "timed_out"
    assert [(error["stage"], error["code"]) for error in job["errors"]] == [("predictor_1", "queue_timeout")]
    assert server.predict(["next"])["outputs"] == ["next"]
    assert not any("late" in call["inputs"] for call in server.notes("first"))


@pytest.mark.slow
def test_a_record_that_waits_too_long_at_a_later_stage_never_runs_there(server):
    gate = hold(server)
    job = server.result(server.submit(["late"], queue_timeout=2))
    server.release(gate)
    assert job["status"] == "timed_out"
    assert [(error["stage"], error["code"]) for error in job["errors"]] == [("predictor_2", "queue_timeout")]
    assert server.predict(["next"])["outputs"] == ["next"]
    assert not any("late" in call for call in server.notes("second"))
