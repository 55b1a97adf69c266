"""Running out of memory lowers the batch size, and fails only an input that does so alone."""

import sys

import pytest

from tests.served import ECHO, until

HUNGRY = """
    import os, resource
    import probe, psutil

    def predictor(inputs):
        probe.note("calls", inputs)
        if inputs.count("large") > 4 or "cuda" in inputs:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        if "host" in inputs:
            most = psutil.Process().memory_info().vms + 200_000_000
            resource.setrlimit(resource.RLIMIT_AS, (most, resource.RLIM_INFINITY))
            bytearray(1_000_000_000)
        if "killed" in inputs:
            os._exit(137)
        return inputs
"""
CONFIG = {"stages": {"default": {"batch_size": 16, "max_wait": 0, "attempts": 2}}}


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(HUNGRY, config=CONFIG)


def restarts(server):
    return server.metric("pipeline_worker_restarts_total", reason="out_of_memory")


@pytest.mark.parametrize(
    "culprit",
    [
        "cuda",
        *[pytest.param("host", marks=pytest.mark.slow)] * (sys.platform == "linux"),
        pytest.param("killed", marks=pytest.mark.slow),
    ],
)
def test_an_input_that_runs_out_of_memory_alone_ends_the_worker_with_137_and_then_fails(server, culprit):
    before, exits = restarts(server), server.log.count("(exit status 137)")
    job = server.predict(["a", culprit, "b"])
    assert job["outputs"] == ["a", None, "b"]
    assert [error["code"] for error in job["errors"]] == ["out_of_memory"]
    assert server.notes("calls").count([culprit]) == 2
    until(lambda: restarts(server) >= before + 2, "the restarts to be counted")
    assert server.metric("pipeline_worker_restarts_total", reason="crashed") == 0
    assert server.log.count("(exit status 137)") >= exits + 2


def test_a_batch_too_large_is_halved_and_the_ceiling_outlasts_a_restart(serve):
    def sizes_for_32(server):
        before = len(server.notes("calls"))
        assert server.predict(["large"] * 32)["outputs"] == ["large"] * 32
        return [len(call) for call in server.notes("calls")[before:]]

    first = serve(HUNGRY, config=CONFIG)
    assert sizes_for_32(first) == [16, 8, *[4] * 8]
    assert first.metric("pipeline_worker_restarts_total") == 0
    assert first.stop() == 0
    assert sizes_for_32(serve()) == [4] * 8


@pytest.mark.slow
def test_a_crash_a_hang_or_a_broken_model_while_measuring_lowers_the_size_and_the_start_goes_on(serve):
    source = """
        import os, time, probe

        broken = []

        def predictor(inputs):
            if len(inputs) > 4:
                probe.note(__name__, len(inputs))
                {}
            assert not broken
            return inputs
    """
    faults = {"predictor_1": "os._exit(1)", "predictor_2": "time.sleep(600)", "predictor_3": "broken.append(True)"}
    stages = {name: {"after": ["input"], "timeout": 2, "attempts": 1} for name in faults}
    stages["predictor_4"] = {"after": list(faults), "batch_size": 64}
    server = serve(*map(source.format, faults.values()), ECHO, example=["a"], config={"stages": stages})
    for inputs in (["alone"], list(range(40))):
        assert server.predict(inputs)["outputs"] == [dict.fromkeys(faults, value) for value in inputs]
    assert {name: server.notes(name) for name in faults} == {name: [8] for name in faults}


@pytest.mark.slow
def test_each_librarys_wording_lowers_the_ceiling_in_two_failed_calls(serve):
    errors = [
        'Exception("Available memory of 12 is smaller than requested bytes of 96")',
        'ValueError("RESOURCE_EXHAUSTED: Attempting to allocate 4.00G.")',
        'RuntimeError("Invalid buffer size: 14.40 GB")',
    ]
    source = """
        import probe

        def predictor(inputs):
            if len(inputs) > 16:
                probe.note(__name__, len(inputs))
                raise {}
            return inputs
    """
    config = {"stages": {"default": {"batch_size": 64, "max_wait": "1m"}}}
    server = serve(*map(source.format, errors), config=config)
    assert server.predict(list(range(640)))["outputs"] == list(range(640))
    assert [server.notes(f"predictor_{number}") for number in (1, 2, 3)] == [[64, 32]] * 3
