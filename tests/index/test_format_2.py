"""Today's code serves all that format 2 stores. A later format must leave this file and its sample as they are."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from pipeline.supervisor.placement import cores
from tests.collector import Collector
from tests.command import main
from tests.index.format_2 import models
from tests.index.samples import restore, summary
from tests.served import environment, run_command, until
from tests.system.test_webhooks import receive  # noqa: F401

STORED = Path(__file__).parent / "format_2"
THEN = "2023-11-14T22:13:20.000Z"

JOBS = {
    "empty": ("succeeded", [], []),
    "succeeded": ("succeeded", [{"text": "a", "large": 2**70}, "b" * 17_000], []),
    "keyed": ("succeeded", ["C"], []),
    "at its rate": ("succeeded", ["D", "E"], []),
    "failed in a branch": ("failed", [None], [(0, "predictor_3", "predictor_error")]),
    "invalid": ("failed", [None], [(0, "predictor_1", "invalid_input")]),
    "timed out": ("timed_out", [None], [(0, "predictor_1", "queue_timeout")]),
    "cancelled": ("cancelled", [None], [(0, "predictor_1", "cancelled")]),
    "half joined": ("succeeded", ["kAB+" + "k" * 17_000 + "A3"], []),
    "joined": ("succeeded", ["lAB+lAC"], []),
    "one branch chosen": ("succeeded", ["mA3"], []),
    "split": ("succeeded", [["parked", "oA2+oA3", "done"]], []),
    "uploaded": ("succeeded", ["p!+p.txt3"], []),
    "streaming": ("succeeded", ["qA2+qA3"], []),
    "claimed": ("succeeded", ["r12+r13", "s12+s13"], []),
    "waiting": ("succeeded", ["w12+w13", ["x2+x3", "y2+y3"]], []),
    "named": ("succeeded", ["zn2+zn3"], []),
    "parts to add": ("succeeded", [[f"{text}2+{text}3" for text in "abcde"]], []),
    "fork to end": ("succeeded", ["early"], []),
    "to reopen": ("succeeded", ["c12+c13"], []),
    "delayed": ("succeeded", ["v12+v13"], []),
    "inputs to add": ("succeeded", [f"{text}12+{text}13" for text in "0123456789"], []),
    "to cancel": ("cancelled", [None], [(0, "predictor_1", "cancelled")]),
    "of a team": ("succeeded", ["t12+t13"], []),
}
AFTER_A_RETRY = {"failed in a branch": "gAB+gA3", "timed out": "i12+i13", "long delayed": "u12+u13"}


def of(team):
    return {"Authorization": f"Bearer {team}-key"}


@pytest.mark.parametrize("index", ["sqlite", "postgres"])
def test_all_in_an_index_of_format_2_is_whole_and_ends_rightly(index, serve, receive, tmp_path):  # noqa: F811
    folder, receiver = models.write_model(tmp_path / "model", models.SERVED), receive()
    setting, ids = restore(STORED, index, folder)
    if index == "sqlite":
        kept = folder / ".pipeline" / "code.json"
        kept.write_text(kept.read_text().replace(models.FOLDER, str(folder)))
    # A stored URL cannot name a free port, so the receiver gets the webhooks as their proxy.
    proxy = {"http_proxy": f"http://127.0.0.1:{receiver.server_port}", "no_proxy": "127.0.0.1"}
    with contextlib.closing(Collector()) as collector:
        served = serve(env={"PIPELINE_INDEX": setting} | proxy | collector.env)
        served.http.headers.update(of("operator"))

        assert {name: summary(served.result(ids[name])) for name in JOBS} == JOBS
        assert served.http.get(f"/jobs/{ids['to delete']}").status_code == 404
        check_details(served, ids)
        check_files_and_streams(served, ids)
        check_batches(served, ids)
        check_counts(served)
        check_teams(served, ids)
        check_what_was_owed(served, ids, receiver, collector)
        check_retries(served, ids)
        if index == "sqlite":
            run_command("rollback", folder, env=environment()).check_returncode()
            assert served.predict(["a"])["outputs"] == ["a12-a13"]


def check_details(served, ids):
    job = served.job(ids["succeeded"])
    assert (job["created_at"], job["finished_at"], job["metadata"]) == (THEN, THEN, {"order": 7})
    assert [[own[key] for key in ("name", "waited", "ran", "batch_size", "versions")] for own in job["stages"]] == [
        [f"predictor_{stage + 1}", waited, 0.5, 2, [f"v1-{stage}"]]
        for stage, waited in enumerate([0.25, 0.25, 0.5, 0.25])
    ]
    assert served.job(ids["failed in a branch"])["errors"][0]["message"] == "ValueError: no text"
    assert served.job(ids["waiting"])["metadata"] == {"order": 8}
    versions = [stage["versions"] for stage in served.job(ids["half joined"])["stages"]]
    assert versions == [["v1-0"], ["v1-1"], *[[stage["version"]] for stage in served.stages()[2:]]]
    assert {"time": THEN, "source": "pipeline", "text": "a stored notice"} in served.http.get("/notices").json()[
        "notices"
    ]


def check_files_and_streams(served, ids):
    [file] = served.job(ids["returned a file"])["outputs"]
    assert (file["url"].rpartition("/")[2], file["size"], served.http.get(file["url"]).text) == ("out.txt", 1, "F")
    assert served.job(ids["uploaded"])["names"] == ["../p.txt"]
    for name, chunk, kinds in [("keyed", "chunk", ["chunk", "end"]), ("streaming", "void", ["chunk", "reset", "end"])]:
        with served.events(ids[name]) as events:
            events = list(events)
        assert ([event[0] for event in events], events[0][1]["data"]) == (kinds, chunk)


def check_batches(served, ids):
    def get(path):
        return served.http.get(f"/v1/{path}", headers=of("search")).raise_for_status()

    def bodies(file):
        lines = map(json.loads, get(f"files/{file}/content").text.splitlines())
        return {line["custom_id"]: line["response"]["body"] for line in lines}

    assert get(f"files/{ids['file']}").json()["filename"] == "in.jsonl"
    assert len(get(f"files/{ids['file']}/content").text.splitlines()) == 4
    ended = get(f"batches/{ids['ended batch']}").json()
    assert (ended["status"], ended["completed_at"], ended["metadata"]) == ("completed", 1_700_000_000, {"night": "1"})
    assert bodies(ended["output_file_id"]) == dict.fromkeys("abcd", "stored")

    until(lambda: get(f"batches/{ids['open batch']}").json()["status"] == "completed", "the batch")
    batch = get(f"batches/{ids['open batch']}").json()
    assert batch["request_counts"] == {"total": 4, "completed": 3, "failed": 1}
    assert bodies(batch["error_file_id"]) == {"a": "stored"}
    vectors = {id: body["data"][0]["embedding"] for id, body in bodies(batch["output_file_id"]).items()}
    assert vectors == {"b": [0.5], "c": [len("embed12+embed13")], "d": [len("embed d12+embed d13")]}


def check_counts(served):
    """A job that is deleted while it is open counts as cancelled, and each line of a batch is a job."""
    counts = {"succeeded": 23, "failed": 3, "timed_out": 1, "cancelled": 3}
    assert {status: served.metric("pipeline_jobs_total", status=status) for status in counts} == counts
    assert served.metric("pipeline_invalid_inputs_total") == 1
    assert served.metric("pipeline_webhook_tries_total", outcome="failed") == 1
    assert served.metric("pipeline_team_inputs_total", team="search") == 5
    assert [(own["depth"], own["delayed"], own["running"]) for own in served.stages()] == [(1, 1, 0), *[(0, 0, 0)] * 3]


def check_teams(served, ids):
    assert [
        served.http.get(f"/jobs/{ids['of a team']}", headers=of(team)).status_code for team in ("search", "slow")
    ] == [200, 404]
    again = served.http.post("/jobs", json={"inputs": ["c"]}, headers=of("search") | {"Idempotency-Key": "order-1"})
    assert again.json()["id"] == ids["keyed"]
    assert served.http.post("/jobs", json={"inputs": ["c"]}, headers=of("slow")).status_code == 429


def check_what_was_owed(served, ids, receiver, collector):
    def bodies(path):
        return [json.loads(body) for url, _, body in receiver.calls if url == f"http://receiver.invalid/{path}"]

    until(lambda: all(map(bodies, ["owed", "later", "notice"])), "the webhooks")
    assert [body["id"] for body in bodies("owed") + bodies("later")] == [ids["returned a file"], ids["half joined"]]
    until(lambda: "a stored notice" in [body["text"] for body in bodies("notice")], "the notice")

    line = json.loads(served.wait_for_log(f'{{"id":"{ids["succeeded"]}".*')[0])
    assert (line["metadata"], line["stages"][3]["versions"]) == ({"order": 7}, ["v1-3"])

    def spans(trace):
        return {span.name for span in collector.spans if span.trace_id == trace}

    names = {"job", *(f"{word} predictor_{number}" for word in ("wait", "run") for number in range(1, 5))}
    until(lambda: names <= spans(b"e" * 16) & spans(b"o" * 16), "the spans of an ended job and of an open one")


def check_retries(served, ids):
    served.http.post(f"/jobs/{ids['long delayed']}/cancel").raise_for_status()
    for name, output in AFTER_A_RETRY.items():
        served.http.post(f"/jobs/{ids[name]}/retry").raise_for_status()
        assert summary(served.result(ids[name])) == ("succeeded", [output], [])


def test_what_a_stage_had_learnt_is_still_known(tmp_path, monkeypatch):
    restore(STORED, "sqlite", folder := models.write_model(tmp_path / "model", models.SERVED))
    monkeypatch.setattr(cores, "describe_hardware", lambda *_: models.HARDWARE)
    shown = CliRunner().invoke(main, ["tune", str(folder)]).output
    assert "predictor_1: batch size 6," in shown
    assert "handle 5.7 times as many inputs" in shown, "a call was stored as 100 ms, and 1 ms for each input"


def test_a_run_that_was_stopped_goes_on_and_repeats_nothing(tmp_path):
    run, model = shutil.copytree(STORED / "run", tmp_path / "run"), models.write_model(tmp_path / "model", models.RUN)
    ran = run_command("run", model, *models.RUN_WORDS, cwd=run, env=environment(MARK="fresh"))
    assert ran.returncode == 0, ran.stderr
    lines = list(map(json.loads, (run / "new.jsonl").read_text().splitlines()))
    assert [line["output"] for line in lines] == ["early stored stored", "late stored fresh", "reused old old"]
    assert len({line["version"] for line in lines}) == 1
