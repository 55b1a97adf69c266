import socket
import subprocess

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families as parse_openmetrics
from prometheus_client.parser import text_string_to_metric_families

from tests.http.harness import FIRST, ONE_AT_A_TIME, SECOND, held
from tests.served import until


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(FIRST, SECOND, config=ONE_AT_A_TIME)


def scrape(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [
        ((sample.name, *(value for _, value in sorted(sample.labels.items()))), sample.value)
        for family in families
        for sample in family.samples
    ]
    assert len(dict(samples)) == len(samples), "a series comes twice"
    return dict(samples)


@pytest.mark.both_indexes
def test_counters_and_histograms_count_what_happened(server):
    before = scrape(server)
    server.predict(["a", "b"])
    server.predict([{"fail": "no", "at": 2}])
    with held(server) as blocker:
        server.http.post(f"/jobs/{server.submit([1])}/cancel")
        server.predict([1], queue_timeout=0.01)
    server.result(blocker)
    rise = {series: value - before[series] for series, value in scrape(server).items()}
    endings, stages = ["succeeded", "failed", "cancelled", "timed_out"], ["predictor_1", "predictor_2"]
    assert [rise["pipeline_jobs_total", status] for status in endings] == [2, 1, 1, 1]
    assert rise["pipeline_job_seconds_count",] == 5
    records = [[rise["pipeline_records_total", outcome, stage] for outcome in endings] for stage in stages]
    assert records == [[4, 0, 1, 1], [3, 1, 0, 0]]
    for stage in stages:
        for histogram in ("pipeline_queue_wait_seconds", "pipeline_batch_size", "pipeline_batch_seconds"):
            assert rise[f"{histogram}_count", stage] == rise[f"{histogram}_bucket", "+Inf", stage] == 4
        assert rise["pipeline_batch_size_sum", stage] == rise["pipeline_batch_size_bucket", "1.0", stage] == 4
        assert rise["pipeline_busy_seconds_total", stage] == rise["pipeline_batch_seconds_sum", stage] > 0
        until(lambda stage=stage: server.metric("pipeline_up_seconds_total", stage=stage) > 0)


@pytest.mark.both_indexes
def test_gauges_and_stages_show_the_present(server):
    def gauges():
        now = scrape(server)
        workers = [now["pipeline_workers", "predictor_2", state] for state in ("loading", "idle", "busy")]
        return (
            now["pipeline_queue_depth", "predictor_2"],
            now["pipeline_queue_oldest_seconds", "predictor_2"] > 0,
            workers,
        )

    with held(server, at=2):
        id = server.submit([1, 2, 3])
        until(lambda: server.stages()[1]["depth"] == 3)
        assert gauges() == (3, True, [0, 0, 1])
        first, second = server.stages()
    assert (first["name"], first["depth"], first["workers"][0]["state"]) == ("predictor_1", 0, "idle")
    assert (second["name"], second["running"], second["batch_size"]) == ("predictor_2", 1, 1)
    assert second["load_seconds"] >= 0 and second["max_wait"] >= 0 and 0 <= second["utilisation"] <= 1
    [worker] = second["workers"]
    assert (worker["state"], worker["host"]) == ("busy", socket.gethostname()) and worker["hardware"]
    assert worker["pid"] in [process.pid for process in server.tree()]
    server.result(id)
    assert gauges() == (0, False, [0, 1, 0])


@pytest.mark.parametrize("accept", ["", "*/*", "text/plain;version=x", "application/openmetrics-text;version=1.x"])
def test_any_accept_header_gets_the_metrics(server, accept):
    reply = server.http.get("/metrics", headers={"Accept": accept})
    assert reply.status_code == 200 and "pipeline_jobs_total" in reply.text
    assert reply.text.endswith("# EOF\n") == ("openmetrics" in reply.headers["content-type"])


def test_openmetrics_is_sent_when_asked_for(server):
    reply = server.http.get("/metrics", headers={"Accept": "application/openmetrics-text;version=1.0.0,*/*;q=0.1"})
    assert reply.headers["content-type"].startswith("application/openmetrics-text")
    assert "pipeline_jobs" in [family.name for family in parse_openmetrics(reply.text)]


def test_promtool_has_no_complaint(server, program):
    command = [program("promtool"), "check", "metrics"]
    checked = subprocess.run(command, input=server.http.get("/metrics").text, capture_output=True, text=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")


@pytest.mark.slow
@pytest.mark.both_indexes
def test_series_stay_the_same_and_no_counter_falls_across_restarts(serve):
    server = serve(FIRST)
    scrapes = [scrape(server)]
    for number in range(20):
        server.result(server.submit([number]))
        assert server.http.get(f"/unknown/{number}").status_code == 404
    server.worker(0).kill()
    until(lambda: server.metric("pipeline_worker_restarts_total", stage="predictor_1") == 1)
    server.http.delete(f"/jobs/{server.predict([1])['id']}")
    scrapes.append(scrape(server))
    server.kill()
    scrapes.append(scrape(serve()))
    assert scrapes[-1]["pipeline_jobs_total", "succeeded"] == 21
    assert scrapes[0].keys() == scrapes[1].keys() == scrapes[2].keys()
    for series in scrapes[0]:
        if series[0].endswith(("_total", "_count", "_sum", "_bucket")):
            values = [one[series] for one in scrapes]
            assert values == sorted(values), series
