"""A thread or a task that dies is a notice."""

import pytest

from tests.served import ECHO

THREADS = """
import sys, threading

def predictor(inputs):
    for name, target in (("leaver", sys.exit), ("refresher", lambda: 1 / 0)):
        (thread := threading.Thread(target=target, name=name)).start()
        thread.join()
    return inputs
"""
BROKEN_SENDER = """
from pipeline.http.delivery.webhook_sender import WebhookSender

async def broken(self):
    raise KeyError("a bug")

WebhookSender.{method} = broken
"""


def test_a_thread_that_raises_is_named_and_one_that_exits_is_not(serve):
    server = serve(THREADS)
    assert server.predict(["a"])["outputs"] == ["a"]
    server.wait_for_log("notice: the thread refresher has failed with ZeroDivisionError")
    server.wait_for_log("Traceback")
    assert "the thread leaver" not in server.log


def serve_with_broken(serve, folder, method):
    (folder / "sitecustomize.py").write_text(BROKEN_SENDER.format(method=method))
    return serve(ECHO, env={"PYTHONPATH": str(folder)})


def test_a_task_of_the_server_that_dies_is_named(serve, tmp_path):
    server = serve_with_broken(serve, tmp_path, "run")
    server.wait_for_log(r"notice: the task broken has failed with KeyError\('a bug'\)")
    assert server.predict(["a"])["outputs"] == ["a"]


@pytest.mark.slow
def test_webhooks_that_cannot_be_looked_up_are_a_notice(serve, tmp_path):
    server = serve_with_broken(serve, tmp_path, "_due")
    server.wait_for_log("notice: the search for webhooks that are due has failed with KeyError")
