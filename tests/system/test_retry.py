"""`pipeline.Retry`, from a predictor to its caller."""

import datetime
import email.utils
import time

import pytest

from pipeline import Retry
from tests.served import run_command, until, write_folder
from tests.workers import KEY, wait_for_workers

SPLITTING = """
from pipeline import Many
def predictor(inputs):
    return [Many(x.split("+")) if "+" in x else x for x in inputs]
"""
# An input is "NAME HOW TIMES": that many of its tries end in Retry.
RETRYING = """
import asyncio, collections, os, time, probe
from pipeline import Done, End, Retry
tries = collections.Counter()

def how(text):
    tries[text] += 1
    _, how, times = text.split()
    return how if tries[text] <= int(times) else "done"

def predictor(inputs):
    probe.note(f"calls{os.environ.get('RANK', '')}", [time.monotonic(), inputs])
    hows = list(map(how, inputs))
    if "raise" in hows:
        raise Retry(0.05) from ConnectionError("429 from the service")
    if "whole" in hows:
        return Retry(0.05)
    made = {"place": lambda: Retry("0.3"), "long": lambda: Retry(600), "negative": lambda: Retry(after=-1)}
    made |= {"class": lambda: Retry, "inside": lambda: Done(Retry(0))}
    return [made[how]() if how in made else text.split()[0] for text, how in zip(inputs, hows)]

def predictor_stream(inputs):
    for i, text in enumerate(inputs):
        yield i, tries[text]
        if (now := how(text)) == "raise":
            raise Retry(0)
        yield i, Retry(0) if now == "place" else End()

async def predictor_group(inputs):
    async def one(text):
        if how(text) == "raise":
            raise Retry(0)
        return text.split()[0]
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(one(text)) for text in inputs]
    return [task.result() for task in tasks]
"""


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(SPLITTING, RETRYING, config={"stages": {"default": {"attempts": 1, "batch_size": 8}}})


def calls_with(server, name, notes="calls"):
    return [(at, inputs) for at, inputs in server.notes(notes) if any(text.split()[0] == name for text in inputs)]


@pytest.mark.both_indexes
def test_in_an_inputs_place_it_puts_back_only_that_input_for_that_long(server):
    assert server.predict(["a place 2", "b place 0"])["outputs"] == ["a", "b"]
    times = [at for at, _ in calls_with(server, "a")]
    assert (len(times), len(calls_with(server, "b"))) == (3, 1)
    assert times[2] - times[1] >= 0.3


@pytest.mark.parametrize("how", ["raise", "whole"])
def test_for_a_whole_batch_it_is_not_halved_and_uses_no_attempt(server, how):
    inputs = [f"{how}1 {how} 4", f"{how}2 place 0", f"{how}3 place 0"]
    assert server.predict(inputs)["outputs"] == [f"{how}1", f"{how}2", f"{how}3"]
    assert [called for _, called in calls_with(server, f"{how}2")] == [inputs] * 5
    assert sum(server.stages()[1]["restarts"].values()) == 0


def test_parts_task_groups_and_a_retry_inside_done(server):
    assert server.predict(["c place 1+d place 0", "e inside 1"])["outputs"] == [["c", "d"], "e"]
    assert server.predict(["f raise 1", "g raise 2"], function="group")["outputs"] == ["f", "g"]


@pytest.mark.both_indexes
@pytest.mark.parametrize("how", ["place", "raise"])
def test_a_stream_starts_again_and_an_input_that_had_ended_does_not(server, how):
    id = server.submit([f"h{how} place 0", f"i {how} 1"], function="stream")
    with server.events(id) as events:
        *before, (_, job, _) = events
    assert job["outputs"] == [[0], [1]]
    assert [(kind, data.get("data")) for kind, data, _ in before if data["index"] == 1] == [
        ("chunk", 0),
        ("reset", None),
        ("chunk", 1),
    ]


@pytest.mark.both_indexes
def test_a_delayed_input_is_shown_and_holds_no_worker(server, cli):
    id = server.submit(["j long 1"])
    stage = until(lambda: (stage := server.stages()[1])["delayed"] and stage)
    assert (stage["depth"], stage["running"], server.job(id)["status"]) == (1, 0, "running")
    assert server.metric("pipeline_queue_delayed") == 1
    assert "answers with Retry" in server.http.get("/stages").json()["bottleneck"]["summary"]
    assert "1 (1 delayed)" in cli("status", "--url", server.url).stdout
    assert server.predict(["k place 0"])["outputs"] == ["k"]
    server.http.post(f"/jobs/{id}/cancel")
    assert (server.result(id)["status"], server.stages()[1]["depth"]) == ("cancelled", 0)


@pytest.mark.both_indexes
def test_queue_timeout_ends_it_and_says_why(server):
    [error] = server.result(server.submit(["l raise 999"], queue_timeout=1))["errors"]
    tries = len(calls_with(server, "l"))
    assert (error["code"], error["stage"]) == ("queue_timeout", "predictor_2")
    assert error["message"].endswith(
        f"after {tries} tries that ended in Retry; the last cause was ConnectionError: 429 from the service"
    )


@pytest.mark.parametrize(
    ("how", "told"), [("negative", "seconds to wait, from 0"), ("class", "Retry(), with brackets")]
)
def test_a_mistaken_retry_fails_only_its_input(server, how, told):
    job = server.predict(["m place 0", f"n {how} 99"])
    assert job["outputs"] == ["m", None]
    assert told in job["errors"][0]["message"]


@pytest.mark.parametrize(
    "after", [-1, "-1", "soon", "", float("nan"), float("inf"), 1.8e9, 10**400, True, [1], OSError()]
)
def test_a_time_that_cannot_be_waited_is_refused(after):
    with pytest.raises(ValueError, match="Retry's `after` expects the seconds to wait"):
        Retry(after)


def test_the_ways_to_give_a_time():
    given = None, 0, 1.5, " 7 ", datetime.timedelta(minutes=2), "Wed, 21 Oct 2015 07:28:00 GMT"
    assert [Retry(after).after for after in given] == [None, 0, 1.5, 7, 120, 0]
    assert 3000 < Retry(email.utils.formatdate(time.time() + 3600, usegmt=True)).after <= 3600


@pytest.mark.slow
def test_the_example_is_tried_again_and_check_says_if_it_never_passes(tmp_path):
    passing = run_command("check", write_folder(tmp_path / "a", RETRYING, example=["a raise 2"]))
    assert (passing.returncode, "returned 'a'" in passing.stdout) == (0, True)
    failing = run_command("check", write_folder(tmp_path / "b", RETRYING, example=["a raise 99"]))
    assert failing.returncode == 1
    assert "it answered with Retry, because of ConnectionError: 429" in failing.stderr


@pytest.mark.slow
def test_on_a_remote_worker_with_ranks_whose_example_is_put_back(serve, standalone):
    config = {"worker_keys": [KEY], "stages": {"default": {"workers": 0, "ranks": 2, "attempts": 1}}}
    server = serve(RETRYING, example=["example long 9"], config=config, ready=False)
    worker = standalone.remote(server, "predictor_1")
    [before] = wait_for_workers(server, 0)
    assert server.predict(["a raise 2", "b place 1"])["outputs"] == ["a", "b"]
    assert len(calls_with(worker, "a", "calls0")) == len(calls_with(worker, "a", "calls1")) == 3
    [error] = server.result(server.submit(["c raise 999"], queue_timeout=1))["errors"]
    assert error["message"].endswith("ConnectionError: 429 from the service")
    assert wait_for_workers(server, 0)[0]["pid"] == before["pid"]
