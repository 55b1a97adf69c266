"""A real server whose database stops answering, though no connection breaks."""

import contextlib

import pytest

from tests import postgres
from tests.http.harness import FIRST, connect, post, read_reply, refusal
from tests.index.postgres.relay import Relay
from tests.served import until


@pytest.mark.slow
def test_callers_are_refused_but_those_who_wait_go_on_waiting(serve, tmp_path):
    with contextlib.closing(Relay(postgres.shared().url_for(tmp_path))) as relay:
        server = serve(FIRST, env={"PIPELINE_INDEX": relay.url})
        ended = server.result(server.submit(["before"]))
        with connect(server, post("/predict", [{"hold": "call"}])) as caller:
            server.wait_until_held("call")
            server.submit(["once this is accepted, so is the one that is held"])
            relay.is_silent = True

            # This read has begun, and its connection would sit through the silence for longer than the client does.
            replies = [server.http.get(f"/jobs/{ended['id']}", timeout=10)]
            paths = "/jobs", "/stages", "/metrics", "/health/ready", f"/jobs/{ended['id']}/outputs/0"
            replies += [server.http.get(path, timeout=10) for path in paths]
            replies += [server.http.post(path, json={"inputs": [1]}, timeout=10) for path in ("/jobs", "/predict")]
            for reply in replies:
                assert "cannot reach its database" in refusal(reply, 503)
                assert reply.headers["retry-after"]
            assert [server.http.get(path).status_code for path in ("/health/live", "/")] == [200, 200]

            relay.is_silent = False
            server.release("call")
            assert read_reply(caller).json()["outputs"] == [{"hold": "call"}]
        until(lambda: server.http.get("/health/ready").status_code == 200)
        assert len(server.http.get("/jobs").json()["jobs"]) == 3
        server.kill()
