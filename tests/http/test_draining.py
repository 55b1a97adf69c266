import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.http.harness import FIRST, connect, head, on_both_paths, post, read_reply, refusal
from tests.served import PATIENCE, until

pytestmark = pytest.mark.both_indexes


@on_both_paths
def test_a_drain_refuses_new_jobs_and_answers_who_waits(serve):
    server = serve(FIRST, config={"drain": PATIENCE})
    with connect(server, post("/predict", [{"hold": "gate"}])) as peer:
        server.wait_until_held("gate")
        server.process.send_signal(signal.SIGTERM)
        until(lambda: server.http.get("/health/ready").status_code == 503)
        for path in ("/jobs", "/predict"):
            reply = server.http.post(path, json={"inputs": [1]})
            assert "draining" in refusal(reply, 503) and "retry-after" in reply.headers
        assert server.http.get("/health/live").status_code == 200
        server.release("gate")
        assert read_reply(peer).status_code == 200
    assert server.process.wait(PATIENCE) == 0


@pytest.mark.parametrize("drain", [0, pytest.param(0.2, marks=pytest.mark.slow)])
def test_predict_gives_202_if_the_drain_ends_first_and_the_job_is_kept(serve, drain):
    server = serve(FIRST, config={"drain": drain, "durability": "power"})
    # Syncing commits take another path, on which each group waits for the one before.
    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(lambda n: server.predict([n])["outputs"], range(60))) == [[n] for n in range(60)]
    with connect(server, post("/predict", [{"hold": "gate"}])) as peer:
        server.wait_until_held("gate")
        assert server.stop() == 0
        reply = read_reply(peer)
    assert (reply.status_code, reply.json()["finished_at"]) == (202, None)
    server.release("gate")
    with connect(serve(), head(f"GET {reply.headers['location']}?wait=50")) as peer:
        assert read_reply(peer).json()["outputs"] == [{"hold": "gate"}]
