"""A retried job's inputs enter the queue under the same limits as a new job's."""

import signal

import pytest

from tests.served import until

FAILS_THEN_WAITS = """
import probe

def predictor(inputs):
    if not (probe.HERE / "mended.open").exists():
        return [ValueError()] * len(inputs)
    probe.hold("gate")
    return inputs
"""


@pytest.mark.slow
@pytest.mark.both_indexes
def test_a_retry_is_refused_past_the_limit_and_in_a_drain_and_changes_nothing(serve):
    server = serve(FAILS_THEN_WAITS, config={"limits": {"queued": 4}})
    ids = [server.predict([1, 2, 3, 4])["id"] for _ in range(5)]
    server.release("mended")

    replies = [server.http.post(f"/jobs/{id}/retry") for id in ids]

    assert [reply.status_code for reply in replies] == [200, 429, 429, 429, 429]
    assert "limits.queued allows 4" in replies[1].json()["detail"]
    assert int(replies[1].headers["retry-after"]) >= 1
    assert [server.job(id)["status"] for id in ids[1:]] == ["failed"] * 4
    assert server.http.get("/health/ready").status_code == 200
    server.wait_until_held("gate")
    with server.events(ids[0]):
        server.process.send_signal(signal.SIGTERM)
        until(lambda: server.http.get("/health/ready").status_code == 503, "the drain")
        assert server.http.post(f"/jobs/{ids[1]}/retry").status_code == 503
        server.release("gate")
    assert server.process.wait(30) == 0

    smaller = serve(env={"PIPELINE_LIMITS_QUEUED": "3"})
    never = smaller.http.post(f"/jobs/{ids[1]}/retry")
    assert never.status_code == 409
    assert "4 inputs are more than limits.queued" in never.json()["detail"]
