"""A state folder and a database from format 1, with a job in every state, are served by today's code."""

from pathlib import Path

import pytest

from tests.index.samples import restore, summary

STORED = Path(__file__).parent / "format_1"

FIRST = """
    import probe

    def predictor(inputs):
        probe.note("first", inputs)
        return [(text, "fresh") for text in inputs]
"""
SECOND = """
    def predictor(inputs, params):
        return [" ".join(v) if type(v) is tuple else v.read_text() + own["end"] for v, own in zip(inputs, params)]
"""
JOBS = {
    "empty": ("succeeded", [], []),
    "succeeded": ("succeeded", [{"text": "a"}, "b" * 17_000], []),
    "keyed": ("succeeded", ["C"], []),
    "failed": ("failed", ["D", None], [(1, "predictor_2", "predictor_error")]),
    "timed_out": ("timed_out", [None], [(0, "predictor_1", "queue_timeout")]),
    "cancelled": ("cancelled", [None], [(0, "predictor_1", "cancelled")]),
    "uploaded": ("cancelled", [None], [(0, "predictor_2", "cancelled")]),
    "split": ("succeeded", [["P", "q stored", "r"]], []),
    "later": ("succeeded", ["h stored", "i" * 17_000 + " stored"], []),
    "held": ("succeeded", ["j fresh", "k fresh"], []),
    "queued": ("succeeded", ["l fresh", "m fresh"], []),
}


@pytest.mark.parametrize("index", ["sqlite", "postgres"])
def test_every_job_of_format_1_is_whole_and_ends_rightly(index, serve, tmp_path):
    setting, ids = restore(STORED, index, tmp_path / "model")
    served = serve(FIRST, SECOND, env={"PIPELINE_INDEX": setting})

    assert {name: summary(served.result(id)) for name, id in ids.items()} == JOBS
    assert served.notes("first")[:2] == [["j"], ["k"]]
    assert [(stage["name"], stage["ran"]) for stage in served.job(ids["succeeded"])["stages"]] == [
        ("predictor_1", 0.5),
        ("predictor_2", 0.5),
    ]
    assert served.metric("pipeline_jobs_total", status="succeeded") == 7

    again = served.http.post("/jobs", json={"inputs": ["c"]}, headers={"Idempotency-Key": "order-1"})
    assert again.json()["id"] == ids["keyed"]
    for name, outputs in {"failed": ["D", "e stored"], "timed_out": ["f fresh"], "cancelled": ["g fresh"]}.items():
        served.http.post(f"/jobs/{ids[name]}/retry").raise_for_status()
        assert summary(served.result(ids[name])) == ("succeeded", outputs, [])
    served.wait_for_log(f"gave up the webhook of job {ids['uploaded']}")  # Its host is not among this server's.
    served.http.post(f"/jobs/{ids['uploaded']}/retry").raise_for_status()
    with served.events(ids["uploaded"]) as events:
        (_, chunk, _), (reset, _, _), (_, job, _) = events
    assert (chunk["data"], reset, job["outputs"], job["names"]) == ("chunk", "reset", ["n!"], ["../n.txt"])
    assert served.predict(["n"])["outputs"] == ["n fresh"]
