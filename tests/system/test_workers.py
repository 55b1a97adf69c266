"""A worker that dies, hangs or goes bad is replaced, and only the input that caused it pays."""

import re
import signal

import pytest

from tests.served import ECHO, is_gone, until

FRAIL = """
    import ctypes, os, resource, sys, time
    import probe

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    broken = False
    if (probe.HERE / "refuse").exists():
        raise RuntimeError("the weights are gone")

    def one(x):
        global broken
        broken = broken or x == "break"
        if broken:
            raise RuntimeError("CUDA error: device-side assert triggered")
        if x == "exit":
            sys.exit(0)
        if x == "abort":
            os.abort()
        if x == "segfault":
            ctypes.string_at(0)
        if x == "sleep":
            time.sleep(600)
        if x == "native":
            ctypes.PyDLL(None).sleep(600)
        if x == "slow":
            time.sleep(0.5)
        if x.startswith("hold"):
            probe.hold(x)
        return x.upper()

    def predictor(inputs):
        probe.note("calls", inputs)
        return [one(x) for x in inputs]
"""


def start(serve, *before, **settings):
    config = {"stages": {"default": {"batch_size": 8, "max_wait": 0, **settings}}}
    return serve(*before, FRAIL, example=["example"], config=config)


@pytest.fixture(scope="module")
def server(serve_for_module):
    return start(serve_for_module, ECHO, attempts=2, timeout=2)


def restarts(server, reason):
    return server.metric("pipeline_worker_restarts_total", reason=reason)


def calls_with(server, text):
    return [call for call in server.notes("calls") if text in call]


def fails_alone(server, culprit, code):
    job = server.predict(["a", culprit, "b"])
    [error] = job["errors"]
    assert job["outputs"] == ["A", None, "B"]
    assert (error["index"], error["stage"], error["code"]) == (1, "predictor_2", code)
    return error["message"]


@pytest.mark.both_indexes
@pytest.mark.parametrize(("culprit", "words"), [("exit", "status 0"), ("abort", "signal 6"), ("segfault", "signal 11")])
def test_only_an_input_that_crashes_alone_fails(server, culprit, words):
    before = restarts(server, "crashed")
    assert words in fails_alone(server, culprit, "worker_crashed")
    assert calls_with(server, culprit) == [["a", culprit, "b"], [culprit], [culprit]]
    assert restarts(server, "crashed") == before + 3


@pytest.mark.parametrize("culprit", [pytest.param("sleep", marks=pytest.mark.slow), "native"])
def test_a_hang_is_killed_at_the_timeout(server, culprit):
    before = restarts(server, "timeout")
    assert "timeout of 2 s" in fails_alone(server, culprit, "stage_timeout")
    assert calls_with(server, culprit) == [["a", culprit, "b"], [culprit]]
    assert restarts(server, "timeout") == before + 2


def test_a_slow_call_under_the_limit_runs_once(server):
    assert server.predict(["slow"])["outputs"] == ["SLOW"]
    assert calls_with(server, "slow") == [["slow"]]


@pytest.mark.slow
def test_a_worker_whose_example_fails_too_is_replaced(server):
    before = restarts(server, "crashed")
    assert "device-side assert" in fails_alone(server, "break", "worker_crashed")
    until(lambda: restarts(server, "crashed") == before + 3, "three restarts")


@pytest.mark.both_indexes
@pytest.mark.slow
def test_attempts_are_counted_across_restarts_of_the_server(serve):
    source = """
        import os, probe

        if (probe.HERE / "tried.notes").exists():
            probe.hold("loading")

        def predictor(inputs):
            probe.note("tried", inputs)
            os._exit(1)
    """
    first = serve(source, config={"stages": {"default": {"attempts": 2}}})
    id = first.submit(["poison"])
    first.wait_until_held("loading")
    until(lambda: restarts(first, "crashed") == 1, "the crash to be counted")
    first.kill()
    first.release("loading")
    second = serve(ready=False)
    assert [error["code"] for error in second.result(id)["errors"]] == ["worker_crashed"]
    assert second.notes("tried") == [["poison"], ["poison"]]


class TestSignalsFromOutside:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(serve_for_module, tmp_path_factory):
        config = {"stages": {"default": {"attempts": 1}}}
        return serve_for_module(FRAIL, example=["example"], config=config, folder=tmp_path_factory.mktemp("signals"))

    @pytest.mark.slow
    def test_a_frozen_worker_is_replaced_and_its_job_uses_no_attempt(self, server):
        id = server.submit(["hold frozen"])
        server.wait_until_held("hold frozen")
        worker = server.worker(0)
        worker.suspend()
        until(lambda: worker.status() == "stopped", "the worker to freeze")
        server.release("hold frozen")
        assert server.result(id)["outputs"] == ["HOLD FROZEN"]
        assert is_gone(worker)
        assert restarts(server, "silent") == 1

    @pytest.mark.both_indexes
    def test_a_terminated_worker_finishes_its_batch_and_is_replaced(self, server):
        id = server.submit(["hold on"])
        server.wait_until_held("hold on")
        worker = server.worker(0)
        worker.send_signal(signal.SIGTERM)
        server.release("hold on")
        assert server.result(id)["outputs"] == ["HOLD ON"]
        until(lambda: is_gone(worker), "the worker to end")
        assert server.predict(["a"])["outputs"] == ["A"]
        assert calls_with(server, "hold on") == [["hold on"]]
        assert restarts(server, "stopped") == 1

    @pytest.mark.slow
    def test_a_stage_that_keeps_dying_backs_off_says_why_and_recovers(self, server):
        (server.folder / "refuse").touch()
        server.worker(0).kill()
        server.wait_for_log(r"notice: 4 workers in a row have died; the last stopped with an error: .*weights are gone")
        delays = [float(delay) for delay in re.findall(r"weights are gone; starting another in (\S+) s", server.log)]
        assert 0 < delays[0] < delays[1] < delays[2]
        assert server.http.get("/health/ready").status_code == 503
        id = server.submit(["a"])
        (server.folder / "refuse").unlink()
        assert server.result(id)["outputs"] == ["A"]
