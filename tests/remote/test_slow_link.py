"""A link that moves bytes is alive, and the time that it takes counts against no input."""

import random

import pytest

from tests.served import ECHO, until
from tests.workers import KEY, wait_for_workers

pytestmark = pytest.mark.slow

FAR = """
import os, tempfile
from pathlib import Path
import pipeline, probe

def one(x):
    if x == "die":
        os._exit(9)
    if x == "file":
        (made := Path(tempfile.mkdtemp(dir=probe.HERE), "out.bin")).write_bytes(bytes(range(250)) * 4800)
        return made
    return "x" * x if isinstance(x, int) else len(x.read_bytes() if isinstance(x, Path) else x)

def predictor(inputs):
    probe.note("calls", len(inputs))
    return list(map(one, inputs))

def predictor_chunks(inputs):
    for _ in range(inputs[0]):
        yield 0, "x" * 1_000_000
    yield 0, pipeline.End("sent")
"""


@pytest.fixture
def linked(serve, standalone, tcp_proxy, tmp_path):
    def start(rate, *flags, name="model"):
        own = {"workers": 0, "attempts": 1, "timeout": 1, "batch_size": 1}
        config = {"worker_keys": [KEY], "stages": {"predictor_2": own}}
        server = serve(ECHO, FAR, config=config, folder=tmp_path / name, ready=False)
        wire = tcp_proxy(server)
        worker = standalone.remote(server, "predictor_2", *flags, url=f"ws://127.0.0.1:{wire.port}")
        wait_for_workers(server, 1)
        wire.rate = rate
        return server, worker

    return start


def test_fetching_a_file_and_sending_chunks_do_not_use_up_the_timeout(linked):
    server, _ = linked(12_000_000, "--ahead", "0")
    fetched = server.http.post("/jobs", files=[("inputs", ("in.bin", bytes(33_000_000)))]).json()["id"]
    assert server.result(fetched)["outputs"] == [33_000_000]
    assert server.result(server.submit([24], function="chunks"))["outputs"] == ["sent"]
    assert server.metric("pipeline_worker_restarts_total") == 0


def test_a_megabyte_crosses_at_50_kb_a_second_as_a_value_or_a_file_in_either_direction(linked):
    """The four cross at the same time, but each on a link of its own, which no other traffic keeps alive."""
    links = [linked(50_000, name=name) for name in ("value-in", "file-in", "value-out", "file-out")]
    value_in, file_in, value_out, file_out = servers = [server for server, _ in links]
    ids = [
        value_in.submit(["x" * 1_200_000]),
        file_in.http.post("/jobs", files=[("inputs", ("in.bin", random.randbytes(1_200_000)))]).json()["id"],
        value_out.submit([1_200_000]),
        file_out.submit(["file"]),
    ]

    jobs = [server.result(id) for server, id in zip(servers, ids, strict=True)]

    assert [job["status"] for job in jobs] == ["succeeded"] * 4
    assert [job["outputs"] for job in jobs[:3]] == [[1_200_000], [1_200_000], ["x" * 1_200_000]]
    assert file_out.http.get(f"/jobs/{ids[3]}/outputs/0").content == bytes(range(250)) * 4800
    assert [(worker.notes("calls"), "no connection" in worker.log) for _, worker in links] == [([1], False)] * 4


def test_news_of_a_crash_arrives_behind_an_output_that_is_still_on_its_way(linked):
    server, worker = linked(200_000)
    # Small calls over a slow link teach the server to send batches ahead.
    assert server.result(server.submit(["x" * 2000] * 5))["status"] == "succeeded"
    job = server.result(server.submit([800_000, "die"]))
    assert job["outputs"] == ["x" * 800_000, None] and "status 9" in job["errors"][0]["message"]
    until(lambda: server.metric("pipeline_worker_restarts_total", reason="crashed") == 1)
    assert len(worker.notes("calls")) == 7
