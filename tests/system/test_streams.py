import signal

import pytest

from tests.http.harness import connect, head, unique
from tests.served import ECHO, until

pytestmark = pytest.mark.both_indexes

# Each input is a script. The inputs of a batch take their steps in turn, as those of a language model do.
STEPS = """
import os, probe
from pathlib import Path
from pipeline import Done, End, Many

def steps(inputs):
    probe.note("calls", inputs)
    try:
        for at in range(max(map(len, inputs))):
            for i, script in enumerate(inputs):
                match script[at : at + 1]:
                    case []:
                        pass
                    case ["end"]:
                        yield i, End()
                    case [{"end": value}]:
                        yield i, End(value)
                    case [{"hold": name}]:
                        probe.hold(name)
                    case [{"raise": name}] if not Path(f"{name}.open").exists():
                        raise ValueError("no more")
                    case [{"die": name}] if not Path(f"{name}.open").exists():
                        Path(f"{name}.open").touch()
                        os._exit(3)
                    case [{"raise": _} | {"die": _}]:
                        pass
                    case [{"yield": source}]:
                        yield eval(source)
                    case [{"repeat": count, "size": size}]:
                        for _ in range(count):
                            yield i, "x" * size
                    case [{"forever": name}]:
                        try:
                            while True:
                                yield i, "more"
                        finally:
                            probe.note(name, "closed")
                    case [chunk]:
                        yield i, chunk
    finally:
        probe.note("over", inputs)

def predictor_either(inputs):
    return inputs if inputs == [["a list if alone"]] else steps(inputs)

def predictor_returns(inputs):
    return inputs
    yield

def finalize(inputs, outputs):
    probe.note("finalized", [inputs, repr(outputs)[:200]])
"""
SYNC = STEPS + "predictor = steps\n"
ASYNC = (
    STEPS
    + """
import asyncio, contextlib
async def predictor(inputs):
    async with asyncio.timeout(100):
        with contextlib.closing(steps(inputs)) as items:
            for item in items:
                await asyncio.sleep(0)
                yield item
"""
)


@pytest.fixture(scope="module", params=[SYNC, ASYNC], ids=["sync", "async"])
def server(request, serve_for_module, tmp_path_factory):
    config = {"stages": {"default": {"batch_size": 8}}}
    return serve_for_module(request.param, config=config, folder=tmp_path_factory.mktemp("streams"))


def in_one_batch(server, *scripts, **fields):
    gate = unique()
    server.submit([[{"hold": gate}]])
    server.wait_until_held(gate)
    ids = [server.submit([script], **fields) for script in scripts]
    server.release(gate)
    return ids


def story(server, id, after=None):
    with server.events(id, after) as events:
        return [data["data"] if kind == "chunk" else (kind, data.get("status")) for kind, data, _ in events]


RESET, SUCCEEDED, FAILED = ("reset", None), ("end", "succeeded"), ("end", "failed")


def test_each_caller_of_a_batch_sees_its_own_chunks_as_they_are_made_and_a_short_one_ends_first(server):
    gate = unique()
    short, long = in_one_batch(server, ["a0", "a1", "end"], [*range(5), {"hold": gate}, *range(5, 40)])
    assert story(server, short) == ["a0", "a1", SUCCEEDED]
    assert server.job(short)["outputs"] == [["a0", "a1"]]
    with server.events(long) as events:
        first = [next(events)[:2] for _ in range(5)]
        assert first == [("chunk", {"index": 0, "part": [], "stage": "predictor_1", "data": n}) for n in range(5)]
        assert server.job(long)["status"] == "running"
        server.release(gate)
        *rest, (kind, job, _) = events
    assert [data["data"] for _, data, _ in rest] == list(range(5, 40))
    assert (kind, job["outputs"], job["stages"][0]["batch_size"]) == ("end", [list(range(40))], 2)


def test_a_reconnect_misses_and_repeats_nothing(server):
    id = server.submit([list(range(6))])
    with server.events(id) as events:
        ids = [event[2] for event in events]
    assert list(map(int, ids)) == sorted(set(map(int, ids)))
    for seen in range(6):
        assert story(server, id, ids[seen]) == [*range(seen + 1, 6), SUCCEEDED]
    assert server.http.get(f"/jobs/{id}/events", headers={"Last-Event-ID": ids[-1]}).status_code == 204
    assert server.http.get(f"/jobs/{id}/events", headers={"Last-Event-ID": "x"}).status_code == 400
    assert server.http.get("/jobs/none/events").status_code == 404


def test_a_reader_who_leaves_or_stalls_holds_up_nobody(server):
    gate = unique()
    id = server.submit([[{"hold": gate}, {"repeat": 200, "size": 100_000}, {"end": None}]])
    with connect(server, head(f"GET /jobs/{id}/events")) as stalled:
        stalled.recv(1)
        with connect(server, head(f"GET /jobs/{id}/events")) as leaving:
            leaving.recv(1)
        server.release(gate)
        assert story(server, id) == ["x" * 100_000] * 200 + [SUCCEEDED]
    assert server.job(id)["outputs"] == [None]


def test_a_raise_voids_the_chunks_of_the_whole_batch_but_not_an_input_that_had_ended(server):
    name = unique()
    ended, good, bad = in_one_batch(server, [name, "end"], [1, 2, 3, 4, 5], [1, 2, 3, {"raise": name}])
    assert story(server, ended) == [name, SUCCEEDED]
    assert story(server, good) == [1, 2, 3, 4, RESET, 1, 2, 3, 4, 5, SUCCEEDED]
    assert story(server, bad) == [1, 2, 3, RESET, 1, 2, 3, FAILED]
    assert server.job(good)["outputs"] == [[1, 2, 3, 4, 5]]
    assert sum([name, "end"] in call for call in server.notes("calls")) == 1

    server.release(name)
    server.http.post(f"/jobs/{bad}/retry")
    assert story(server, bad)[7:] == [RESET, 1, 2, 3, SUCCEEDED]


def test_chunks_are_void_even_if_the_call_that_runs_their_input_again_does_not_stream(server):
    good, _ = in_one_batch(server, ["a list if alone"], [{"raise": unique()}], function="either")
    assert story(server, good) == ["a list if alone", RESET, SUCCEEDED]


def test_a_death_after_three_chunks_brings_a_reset(server):
    gate = unique()
    id = server.submit([[1, 2, 3, {"hold": gate}, {"die": unique()}, 4]])
    with server.events(id) as events:
        assert [next(events)[0] for _ in range(3)] == ["chunk"] * 3
    server.release(gate)
    assert story(server, id) == [1, 2, 3, RESET, 1, 2, 3, 4, SUCCEEDED]


def test_an_end_is_committed_before_the_generator_goes_on(server):
    name = unique()
    ended, dying = in_one_batch(server, [name, "b", "end"], [1, 2, {"die": name}, 3])
    assert story(server, ended) == [name, "b", SUCCEEDED]
    assert story(server, dying) == [1, 2, RESET, 1, 2, 3, SUCCEEDED]
    assert sum([name, "b", "end"] in call for call in server.notes("calls")) == 1


def test_a_generator_is_closed_when_all_its_callers_have_cancelled(server):
    name = unique()
    ended, waiting, endless = in_one_batch(server, ["end"], ["a"], [{"forever": name}])
    server.result(ended)
    server.http.post(f"/jobs/{endless}/cancel")
    assert story(server, endless)[-1] == ("end", "cancelled")
    assert (server.job(waiting)["status"], server.notes(name)) == ("running", [])
    server.http.post(f"/jobs/{waiting}/cancel")
    assert until(lambda: server.notes(name)) == ["closed"]
    assert server.predict([["next"]])["outputs"] == [["next"]]


@pytest.mark.parametrize(
    ("source", "code", "words"),
    [
        ("'no pair'", "bad_output", "yield `(i, chunk)`"),
        ("(-1, 'x')", "bad_output", "the index -1"),
        ("(len(inputs), 'x')", "bad_output", "the index 1"),
        ("('0', 'x')", "bad_output", "an index of type str"),
        ("(i, object())", "bad_output", "type object"),
        ("(i, Done(1))", "bad_output", "pipeline.Done"),
        ("(i, End)", "bad_output", "End(), with brackets"),
        ("(i, KeyError('k'))", "predictor_error", "KeyError"),
    ],
)
def test_a_bad_yield_fails_only_its_input(server, source, code, words):
    good, bad = in_one_batch(server, ["a", "b"], [{"yield": source}])
    assert server.result(good)["outputs"] == [["a", "b"]]
    [error] = server.result(bad)["errors"]
    assert error["code"] == code
    assert words in error["message"]


def test_a_chunk_can_be_a_file(server):
    with server.events(server.submit([[{"yield": "(i, {'source': Path('probe.py')})"}]])) as events:
        (_, chunk, _), (_, job, _) = events
    assert job["outputs"] == [[chunk["data"]]]
    assert server.http.get(chunk["data"]["source"]["url"]).text == (server.folder / "probe.py").read_text()


def test_finalize_gets_the_objects_that_were_yielded_and_skips_an_end_that_came_after_a_cancel(server):
    gate = unique()
    late, kept = [{"hold": gate}, "end"], [{"yield": "(i, Path('probe.py'))"}, {"yield": "(i, (1,))"}, "end", gate]
    id = server.submit([late])
    server.wait_until_held(gate)
    server.http.post(f"/jobs/{id}/cancel")
    server.release(gate)
    server.predict([kept])
    [outputs] = until(lambda: [outputs for inputs, outputs in server.notes("finalized") if inputs == [kept]])
    assert outputs == "[[PosixPath('probe.py'), (1,)]]"
    assert [late] not in [inputs for inputs, _ in server.notes("finalized")]


def test_parts_stream_from_a_middle_stage_and_the_next_gets_the_chunks_as_they_were_yielded(serve):
    split = "from pipeline import Many\ndef predictor(inputs):\n    return [Many(text) for text in inputs]"
    spell = """
        def predictor(inputs):
            reused = []
            for i, word in enumerate(inputs):
                for letter in word:
                    reused[:] = [(letter,)]
                    yield i, reused
    """
    server = serve(split, spell, "def predictor(inputs):\n    return list(map(repr, inputs))", example=[["x"]])
    with server.events(server.submit([[], ["ab", "c"]])) as events:
        *chunks, (_, job, _) = events
    assert [list(data.values()) for _, data, _ in chunks] == [
        [1, [0], "predictor_2", [["a"]]],
        [1, [0], "predictor_2", [["b"]]],
        [1, [1], "predictor_2", [["c"]]],
    ]
    assert job["outputs"] == [[], ["[[('a',)], [('b',)]]", "[[('c',)]]"]]


def test_the_last_chunks_of_a_burst_reach_their_reader_while_the_generator_pauses(server):
    gate = unique()
    with server.events(server.submit([[*range(50), {"hold": gate}]])) as events:
        assert [next(events)[1]["data"] for _ in range(50)] == list(range(50))
        server.release(gate)


def test_events_survive_the_death_of_everything(serve):
    server = serve(SYNC, ECHO)
    id = server.submit([[1, 2, {"hold": "gate"}, 3]])
    with server.events(id) as events:
        last = [next(events) for _ in range(2)][-1][2]
    server.kill()
    server.release("gate")
    assert story(serve(), id, last) == [RESET, 1, 2, 3, SUCCEEDED]


def test_a_generator_that_returns_its_outputs_is_told_to_yield_them(server):
    assert "yield `(i, End(value))` instead" in server.predict([["a"]], function="returns")["errors"][0]["message"]


@pytest.mark.slow
def test_a_drain_lets_a_stream_finish(serve):
    server = serve(SYNC, ECHO)
    with server.events(server.submit([[1, {"hold": "gate"}, 2]])) as events:
        next(events)
        server.process.send_signal(signal.SIGTERM)
        server.wait_for_log("draining")
        server.release("gate")
        assert [kind for kind, _, _ in events] == ["chunk", "end"]
    assert server.process.wait(60) == 0
