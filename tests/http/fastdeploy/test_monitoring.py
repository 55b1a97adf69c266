import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.served import until

PREDICTOR = """
import probe
probe.hold("load")

def predictor(inputs):
    if "hold" in inputs:
        probe.hold("call")
    return [ValueError() if value == "bad" else value for value in inputs]
"""
PENDING = "fail_if_requests_older_than_x_seconds_pending"
UP_TIME = "fail_if_up_time_more_than_x_seconds"
FAILED = "fail_if_percentage_of_requests_failed_in_last_x_seconds_is_more_than_y"
TIMED_OUT = "fail_if_requests_timedout_in_last_x_seconds_is_more_than_y"


@pytest.mark.both_indexes
def test_health_and_the_gauges_follow_the_jobs_of_every_route(serve, program):
    server = serve(PREDICTOR, ready=False)

    def health(name, value):
        return server.http.get("/health", params={name: value}).status_code

    def gauges(seconds):
        families = text_string_to_metric_families(server.http.get(f"/prometheus_metrics?last_x_seconds={seconds}").text)
        return {one.name.replace("_in_last_x_seconds", ""): one.samples[0].value for one in families}

    assert server.http.get("/health").status_code == 503
    server.release("load")
    server.wait_until_ready()
    assert server.http.get("/health").json() == {"status": "ok"}
    assert [health(FAILED, "600,0"), health(TIMED_OUT, "600,0"), health(PENDING, 0)] == [200, 200, 200]
    assert [health(UP_TIME, 0), health(UP_TIME, 600), health(UP_TIME, "")] == [503, 200, 200]
    assert [health(UP_TIME, "x"), health(FAILED, "60"), health(FAILED, "x,5"), health(UP_TIME[:-1], 1)] == [400] * 4

    server.http.post("/infer", json=[1, 2, 3])
    server.predict([1])
    server.http.post("/infer", json=["bad", "bad"])
    held = server.submit(["hold"])
    server.wait_until_held("call")
    server.http.post("/infer?timeout=0", json=["given up"])

    now = gauges(600)
    assert now.pop("avg_total_time_per_req_for_reqs") > 0
    assert now.pop("avg_actual_total_time_per_req_for_reqs") > 0
    assert now == {
        "requests_received": 5,
        "requests_processed": 4,
        "number_of_requests_timedout": 1,
        "requests_received_that_failed": 1,
        "requests_processed_that_failed": 1,
        "requests_received_that_are_pending": 1,
        "requests_received_that_are_successful": 2,
        "requests_processed_that_are_successful": 2,
    }
    for name in (FAILED, TIMED_OUT):
        assert [health(name, f"600,{most}") for most in (24, 25, 26)] == [503, 503, 200]
    assert health(PENDING, 600) == 200
    until(lambda: health(PENDING, 0.2) == 503, "the running job to count as pending")
    server.http.post("/infer", json=[])  # A newer job does not hide it.
    assert health(PENDING, 0.2) == 503
    until(lambda: not any(gauges(0.1).values()), "the window to pass")
    assert health(FAILED, "0.1,1") == 200

    server.release("call")
    server.result(held)
    assert health(PENDING, 0) == 200
    text = server.http.get("/prometheus_metrics").text
    assert "last 30 s" in text
    subprocess.run([program("promtool"), "check", "metrics"], input=text, text=True, check=True)
