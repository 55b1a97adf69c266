"""Jobs whose replies are read from the index, and sent, a piece at a time."""

import base64
import hmac
import http.client
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import msgspec
import pytest

from pipeline.http.dialects.fastdeploy.reply_encoding import zstd
from tests.http.harness import address, head, on_both_paths
from tests.served import PATIENCE

pytestmark = pytest.mark.both_indexes

STAGE = """
def predictor(inputs):
    return [ValueError(n) if n < 0 else {"n": 2**70 if n == 7777 else n, "text": "x" * 5000} for n in inputs]
"""
SECRET = base64.b64encode(b"s" * 32).decode()
NUMBERS = list(range(600))
MSGPACK = {"Accept": "application/msgpack"}


def output(n):
    return None if n < 0 else {"n": 2**70 if n == 7777 else n, "text": "x" * 5000}


@pytest.fixture(scope="module")
def server(serve_for_module):
    config = {"webhook_hosts": ["127.0.0.1"], "stages": {"default": {"batch_size": 200}}}
    return serve_for_module(STAGE, config=config, env={"PIPELINE_WEBHOOK_SECRET": f"whsec_{SECRET}"})


@on_both_paths
def test_predict_streams_its_reply(server):
    reply = server.http.post("/predict", json={"inputs": NUMBERS})
    assert reply.headers["transfer-encoding"] == "chunked"
    assert reply.json()["outputs"] == list(map(output, NUMBERS))


def test_every_way_of_reading_gives_the_same_job(server):
    inputs = [-1, *NUMBERS, 7777, -2]
    job = server.result(id := server.submit(inputs))
    assert job["outputs"] == list(map(output, inputs))
    assert [error["index"] for error in job["errors"]] == [0, 602]
    assert list(job) == list(server.predict([1]))
    assert 1 < job["stages"][0]["batch_size"] <= 200
    with server.events(id) as events:
        assert [event[:2] for event in events] == [("end", job)]
    assert server.http.get(f"/jobs/{id}/outputs/400").json() == output(399)
    assert server.http.get(f"/jobs/{id}/outputs/603").status_code == 404
    assert server.http.post("/result", json={"unique_id": id}).json()["reason"] == "prediction failed predictor 0"

    job["outputs"][601]["n"] = str(2**70)
    packed = msgspec.msgpack.decode(server.http.get(f"/jobs/{id}", headers=MSGPACK).content)
    assert packed == job | {"large_integers": [[601, "n"]], "versions": []}


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("format", ["json", "msgpack"])
def test_fastdeploy_streams_its_reply(server, format, compressed):
    codec, query = getattr(msgspec, format), {"input_type": format, "compressed": compressed, "unique_id": "a"}
    sent = zstd.compress(codec.encode(NUMBERS)) if compressed else codec.encode(NUMBERS)
    reply = server.http.post("/infer", params=query, content=sent)
    body = zstd.decompress(reply.content) if compressed else reply.content
    assert reply.headers["transfer-encoding"] == "chunked"
    assert not compressed or zstd.get_frame_info(reply.content).decompressed_size == len(body)
    expected = {"success": True, "unique_id": "a", "prediction": list(map(output, NUMBERS)), "reason": None}
    assert codec.decode(body) == expected


def test_a_webhook_has_its_length_and_its_signature(server):
    got = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            got.extend([self.headers, self.rfile.read(int(self.headers["content-length"]))])
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        receiver.timeout = PATIENCE
        (thread := threading.Thread(target=receiver.handle_request)).start()
        job = server.result(server.submit(NUMBERS, webhook=f"http://127.0.0.1:{receiver.server_port}/"))
        thread.join()
    headers, body = got
    signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
    assert headers["webhook-signature"] == f"v1,{base64.b64encode(hmac.digest(b's' * 32, signed, 'sha256')).decode()}"
    assert json.loads(body) == {"type": "job.succeeded", "timestamp": job["finished_at"]} | job


@pytest.mark.parametrize(("method", "path"), [("DELETE", ""), ("POST", "/retry")])
def test_a_reply_is_broken_off_if_its_job_changes(server, method, path):
    id = server.submit([*NUMBERS * 5, -1])  # The reply is more than the sockets hold.
    server.http.get(f"/jobs/{id}/outputs/0", params={"wait": PATIENCE - 5})
    with socket.socket() as peer:
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        peer.connect(address(server))
        peer.sendall(head(f"GET /jobs/{id}"))
        with http.client.HTTPResponse(peer) as reply:
            reply.begin()
            assert server.http.request(method, f"/jobs/{id}{path}").is_success
            server.http.get(f"/jobs/{id}/outputs/0", params={"wait": PATIENCE - 5})
            with pytest.raises(http.client.IncompleteRead):
                reply.read()


def test_the_cancel_of_a_large_job_answers_once_it_has_ended(serve):
    server = serve("import probe\ndef predictor(inputs):\n    probe.hold('call')\n    return inputs\n")
    id = server.submit(NUMBERS * 8)
    job = server.http.post(f"/jobs/{id}/cancel").json()
    assert (job["status"], len(job["errors"])) == ("cancelled", 4800)
