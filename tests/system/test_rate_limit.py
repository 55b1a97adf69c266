"""Every call of a stage with a `rate_limit` counts, whichever worker makes it."""

import time

import pytest

from tests.served import run_command, write_folder
from tests.workers import KEY, wait_for_workers

PAID = """
import time, probe
from pipeline import Retry
seen = set()

def predictor(inputs):
    probe.note("calls", [time.monotonic(), inputs])
    if "bad" in inputs:
        raise ValueError("no good")
    if "busy" in inputs and "busy" not in seen:
        seen.add("busy")
        raise Retry(0)
    return inputs
"""


@pytest.mark.both_indexes
def test_warm_up_halves_and_second_tries_share_the_rate_with_a_remote_worker(serve, standalone):
    own = {"rate_limit": "8 calls/s", "batch_size": 4}
    server = serve(PAID, example=list("abcdefgh"), config={"worker_keys": [KEY], "stages": {"default": own}})
    worker = standalone.remote(server, "predictor_1")
    wait_for_workers(server, 0, 2)
    assert [inputs for _, inputs in server.notes("calls") + worker.notes("calls")] == [["a", "b"]] * 2

    began = time.monotonic()
    inputs = ["w", "bad", "x", "y"] * 2 + ["busy", "z"]
    job = server.predict(inputs)

    assert job["outputs"] == [None if text == "bad" else text for text in inputs]
    times = sorted(at for at, _ in server.notes("calls") + worker.notes("calls") if at > began)
    assert len(times) >= 2 * 6 + 2  # A batch with a bad input takes five calls, and one on the example.
    # A slow machine can only make a call later, so this holds however busy it is.
    assert all(at - began >= before / 8 - 0.01 for before, at in enumerate(times))


def test_it_is_neither_tuned_nor_probed_on_the_example(tmp_path):
    folder = write_folder(tmp_path, PAID, example=list("abc"), config={"stages": {"default": {"rate_limit": "900/s"}}})
    assert "has a rate_limit" in run_command("tune", folder, "--again", "--memory").stdout
    assert len((folder / "calls.notes").read_text().splitlines()) == 1
