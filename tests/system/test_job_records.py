"""What is known of a job afterwards: its metadata, its line in the log, and its details."""

import json
import re

import msgspec
import pytest

from pipeline import Client
from tests.http.harness import FIRST, SECOND, refusal
from tests.served import ECHO, until
from tests.system.test_webhooks import CONFIG, receive  # noqa: F401

METADATA = {"order": 7, "note": "é\n\x1b[2J\u2028\x7f"}
SEES_PARAMS = "def predictor(inputs, params):\n    return params"


@pytest.mark.both_indexes
def test_metadata_comes_back_every_way_and_reaches_no_predictor(serve, request):
    server, receiver = serve(SEES_PARAMS, config=CONFIG), request.getfixturevalue("receive")()
    packed = msgspec.msgpack.encode({"inputs": [1], "metadata": METADATA})
    with Client(server.url) as client:
        assert client.submit([1], metadata=METADATA).state().metadata == METADATA
    jobs = [
        server.predict([1], metadata=METADATA),
        server.predict([1] * 1000, metadata=METADATA),
        server.http.post("/predict", files={"inputs": b"a"}, data={"metadata": json.dumps(METADATA)}).json(),
        msgspec.msgpack.decode(
            server.http.post("/predict", content=packed, headers={"Content-Type": "application/msgpack"}).content
        ),
        server.result(server.submit([1], metadata=METADATA, webhook=receiver.url)),
        receiver.await_calls(1)[0][1],
    ]
    assert [(job["metadata"], job["outputs"][0]) for job in jobs] == [(METADATA, {})] * 6
    assert server.http.get("/jobs").json()["jobs"][0]["metadata"] == METADATA
    assert "metadata" not in server.predict([1])

    def post(metadata):
        return server.http.post("/jobs", json={"inputs": [1], "metadata": metadata}, headers={"Idempotency-Key": "k"})

    assert "4096" in refusal(post({"a": "x" * 4089}), 413) and "an object" in refusal(post([1]), 422)
    assert post({"a": "x" * 4088}).status_code == 202
    refusal(post({"a": "y"}), 422)


@pytest.mark.parametrize("log_format", ["text", pytest.param("json", marks=pytest.mark.slow)])
def test_the_job_log_has_one_line_for_each_job_that_failed_or_was_slow(serve, log_format):
    slow = "import time\ndef predictor(inputs):\n    time.sleep(2 * ('slow' in inputs))\n    return inputs"
    server = serve(
        FIRST, slow, config={"job_log": 2, "log_format": log_format, "teams": {"red": {"keys": ["red"]}}}, ready=False
    )
    server.http.headers["Authorization"] = "Bearer red"
    server.wait_until_ready().predict(["quick"])
    failed = server.predict([{"fail": "no"}, 1], metadata=METADATA)
    server.http.delete(f"/jobs/{failed['id']}")
    late = server.predict(["slow"])
    server.wait_for_log(late["id"])
    lines = [line for line in server.log.split("\n") if '"seconds"' in line]
    assert all(line.isascii() and line.isprintable() for line in lines)
    logged = [
        json.loads(line)["job"] if log_format == "json" else json.loads(line.split(" | ", 1)[1]) for line in lines
    ]
    for line, job in zip(logged, [failed, late], strict=True):
        assert line == {name: job.get(name) for name in ("id", "status", "metadata", "stages")} | {
            "team": "red",
            "seconds": line["seconds"],
        }
    assert logged[1]["seconds"] >= 2
    assert "after 10 s if /predict" in refusal(server.http.get(f"/jobs/{failed['id']}"), 404)


@pytest.mark.slow
@pytest.mark.both_indexes
def test_jobs_show_tells_how_a_job_was_run_and_how_its_webhook_fared(serve, request, cli):
    server, receiver = serve(FIRST, SECOND, config=CONFIG), request.getfixturevalue("receive")()
    receiver.status = 500
    inputs = ["good", {"fail": "no", "text": "\x1b[2J" + "x" * 50_000}, {"fail": "no", "at": 2}]
    id = server.submit(inputs, params={"top": 3}, metadata={"order": 7}, webhook=receiver.url)
    until(lambda: server.metric("pipeline_webhook_tries_total", outcome="failed"))
    shown = cli("jobs", "show", id, server.folder).stdout
    assert 'Params: {"top": 3}\nMetadata: {"order": 7}\nWebhook: failed, and is tried again' in shown
    assert "it answered 500" in shown and "\x1b" not in shown
    for own in server.stages():
        assert re.search(f"{own['name']} .* {own['version']} +{own['workers'][0]['id']}", shown)
    assert re.search(
        r'1 +\{"fail":"no","text":"\\u001b\[2Jx{100,200}\.\.\.\n2 +\(the output of an earlier stage', shown
    )
    receiver.status = 204
    until(lambda: server.metric("pipeline_webhook_tries_total", outcome="delivered"))
    assert "Webhook: delivered" in cli("jobs", "show", id, server.folder).stdout


CHAINED = """
import sys, time

def predictor(inputs):
    if inputs == ["own"]:
        for line in ("Traceback (most recent call last):", "  File x", "KeyError: own"):
            print(line, file=sys.stderr)
            time.sleep(0.02)
        return inputs
    try:
        1 / 0
    except Exception as error:
        raise ValueError("two\\nlines") from error
"""


def test_a_traceback_is_one_record_in_a_json_log(serve):
    server = serve(CHAINED, ECHO, config={"log_format": "json"})
    for text, ending in (("own", "KeyError: own"), ("a", "ValueError: two")):
        server.predict([text])
        server.wait_for_log(ending)
    own, chained = [
        record["message"] for record in map(json.loads, server.log.splitlines()) if record["level"] == "error"
    ]
    assert own == "Traceback (most recent call last):\n  File x\nKeyError: own"
    assert "ZeroDivisionError" in chained and chained.endswith("ValueError: two\nlines")
