import os
import signal

import pytest

from tests.served import until
from tests.system.calls.places import LOCAL_ON_BOTH_INDEXES, SLOW_REMOTE, in_places

# An input runs until a file of its name exists.
JOINING = """
import os, time, probe
from pathlib import Path
from pipeline import End
RANK = os.environ.get("RANK", "0")

def predictor(inputs, batch):
    probe.note(f"calls{RANK}", inputs)
    running, fresh = dict(enumerate(inputs)), list(range(len(inputs)))
    while running:
        for i, x, params in batch.admit(-1 if "bad limit" in running.values() else None):
            probe.note(f"admitted{RANK}", [i, x, params])
            running[i] = x
            fresh.append(i)
        for i in batch.cancelled():
            probe.note(f"cancelled{RANK}", running.pop(i))
        time.sleep(0.01)
        for i, x in list(running.items()):
            if i in fresh:
                fresh.remove(i)
                yield i, "first"
            elif x == "raise":
                raise ValueError(x)
            elif x == "die":
                os._exit(3)
            elif x == "stray":
                yield i + 1000, "lost"
            elif x.startswith("short") or Path(f"{x}.open").exists():
                del running[i]
                yield i, End(x.upper())
            else:
                yield i, "more"

def predictor_other(inputs):
    return ["other"] * len(inputs)

def finalize(inputs, outputs):
    probe.note("finalized", [inputs, outputs])
"""


def running(server, worker, x):
    id = server.submit([x])
    until(lambda: [x] in worker.notes("calls0") or x in [note[1] for note in worker.notes("admitted0")])
    return id


def cancel(server, id):
    assert server.http.post(f"/jobs/{id}/cancel").status_code == 200


@pytest.mark.both_indexes
@in_places("local", "remote")
def test_newcomers_join_up_to_the_batch_size_by_priority_and_leave_by_themselves(start):
    server, worker = start(JOINING, batch_size=2)
    long = running(server, worker, "long")
    assert server.predict(["short"], params={"a": 1})["outputs"] == ["SHORT"]
    second = running(server, worker, "second")
    low, high = server.submit(["short low"]), server.submit(["short high"], priority=1)
    assert server.job(high, 0.2)["status"] == "queued"
    cancel(server, second)
    assert [server.result(id)["outputs"] for id in (low, high)] == [["SHORT LOW"], ["SHORT HIGH"]]
    worker.release("long")
    assert server.result(long)["outputs"] == ["LONG"]

    assert worker.notes("calls0") == [["long"]]
    assert worker.notes("admitted0") == [
        [1, "short", {"a": 1}],
        [2, "second", {}],
        [3, "short high", {}],
        [4, "short low", {}],
    ]
    assert worker.notes("cancelled0") == ["second"]
    [(inputs, outputs)] = until(lambda: worker.notes("finalized"))
    assert (inputs[:2], outputs[:2], len(inputs), len(outputs)) == (["long", "short"], ["LONG", "SHORT"], 5, 5)


@pytest.mark.slow
def test_nobody_joins_past_an_input_that_cannot_or_after_a_stop(start):
    server, worker = start(JOINING, batch_by=["tone"])
    for number, fields in enumerate([{"function": "other"}, {"params": {"tone": "low"}}]):
        running(server, worker, f"long{number}")
        unlike, behind = server.submit(["short unlike"], **fields), server.submit(["short behind"])
        assert server.job(behind, 0.3)["status"] == "queued"
        worker.release(f"long{number}")
        assert [server.result(id)["status"] for id in (unlike, behind)] == ["succeeded"] * 2

    running(server, worker, "last")
    worker.process.send_signal(signal.SIGTERM)
    worker.wait_for_log("draining")
    worker.release("last")
    assert worker.process.wait(30) == 0


@in_places(LOCAL_ON_BOTH_INDEXES, SLOW_REMOTE)
def test_a_bad_newcomer_fails_alone(start):
    server, worker = start(JOINING, attempts=1)
    for x, code, words in [
        ("raise", "predictor_error", "ValueError: raise"),
        ("stray", "bad_output", "the index 1000"),
        ("bad limit", "predictor_error", "a whole number from 0 up, but got -1"),
        ("die", "worker_crashed", "status 3"),
    ]:
        first, second = running(server, worker, f"first {x}"), running(server, worker, f"second {x}")
        calls, bad = len(worker.notes("calls0")), server.submit([x])
        until(lambda calls=calls: len(worker.notes("calls0")) > calls)
        worker.release(f"first {x}")
        worker.release(f"second {x}")
        [error] = server.result(bad)["errors"]
        assert error["code"] == code
        assert words in error["message"]
        assert [server.result(id)["outputs"] for id in (first, second)] == [
            [f"FIRST {x.upper()}"],
            [f"SECOND {x.upper()}"],
        ]
        with server.events(second) as events:
            assert "reset" in [kind for kind, _, _ in events]


@pytest.mark.slow
def test_the_timeout_bounds_each_input_and_not_the_call(start):
    server, worker = start(JOINING, timeout=1.5)
    first = running(server, worker, "first")
    assert server.job(first, 0.7)["status"] == "running"
    second = running(server, worker, "second")
    assert [error["code"] for error in server.result(first)["errors"]] == ["stage_timeout"]
    assert server.predict(["short"])["outputs"] == ["SHORT"]
    assert [error["code"] for error in server.result(second)["errors"]] == ["stage_timeout"]
    assert worker.notes("calls0") == [["first"]]
    until(lambda: worker.notes("cancelled0") == ["first", "second"])


def test_every_rank_gets_the_same_newcomers_and_cancels(start):
    server, worker = start(JOINING, ranks=2)
    long, second = running(server, worker, "long"), running(server, worker, "second")
    cancel(server, second)
    assert server.predict(["short 1", "short 2"])["outputs"] == ["SHORT 1", "SHORT 2"]
    until(lambda: worker.notes("cancelled1") == ["second"])
    assert (
        worker.notes("admitted1")
        == worker.notes("admitted0")
        == [[1, "second", {}], [2, "short 1", {}], [3, "short 2", {}]]
    )
    cancel(server, long)
    assert server.predict(["short 3"])["outputs"] == ["SHORT 3"]


def test_calls_that_overlap_each_take_newcomers(start):
    server, worker = start(JOINING, concurrency=2, batch_size=2)
    ids = [running(server, worker, x) for x in "abcd"]
    assert (len(worker.notes("calls0")), len(worker.notes("admitted0"))) == (2, 2)
    for x in "abcd":
        worker.release(x)
    assert [server.result(id)["outputs"] for id in ids] == [[x] for x in "ABCD"]


WITH_FILES = """
import asyncio, probe
from pathlib import Path
from pipeline import End

async def predictor(inputs, batch):
    probe.note("calls0", inputs)
    while not Path("long.open").exists():
        for i, path, _ in batch.admit(1):
            probe.note("lent", str(path))
            yield i, End(path)
        await asyncio.sleep(0.005)
"""


def test_an_async_call_takes_as_many_as_it_asks_for_and_keeps_no_files_of_those_that_left(start):
    server, worker = start(WITH_FILES, "--ahead", "0")
    long = running(server, worker, "long")
    job = server.http.post("/predict", files=[("inputs", (f"{n}.txt", str(n))) for n in range(3)]).json()
    assert [server.http.get(file["url"]).text for file in job["outputs"]] == ["0", "1", "2"]
    until(lambda: not any(map(os.path.exists, worker.notes("lent"))))
    assert (len(worker.notes("lent")), server.job(long)["status"]) == (3, "running")
    worker.release("long")
    assert server.result(long)["outputs"] == [[]]
