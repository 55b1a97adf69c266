"""What a command sends to a supervisor."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from pipeline.supervisor.listeners import listen_locally
from pipeline.supervisor.reload.control_socket import Request, ask_supervisor


class FirstReleaseRequest(msgspec.Struct):
    stages: tuple[str, ...] = ()


@pytest.mark.parametrize("asked", [Request(action="finish"), Request(action="rollback"), Request(together=True)])
def test_the_first_release_takes_no_other_request_for_a_plain_reload(tmp_path, asked):
    def answer():
        with listener.accept()[0] as peer, contextlib.suppress(msgspec.DecodeError):
            msgspec.json.decode(peer.recv(4096), type=FirstReleaseRequest)
            peer.sendall(b'{"is_done": true, "text": "reloaded predictor"}')

    with listen_locally(tmp_path / "reload.sock") as listener, ThreadPoolExecutor() as pool:
        pool.submit(answer)
        reply = ask_supervisor(tmp_path / "reload.sock", asked)
    assert not reply.is_done and "older" in reply.text
