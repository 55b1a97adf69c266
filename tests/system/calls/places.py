"""A stage whose worker runs beside the server, or connects to it."""

import pytest

from tests.workers import KEY, wait_for_workers

SLOW_REMOTE = pytest.param("remote", marks=pytest.mark.slow)
LOCAL_ON_BOTH_INDEXES = pytest.param("local", marks=pytest.mark.both_indexes)


def in_places(*places):
    return pytest.mark.parametrize("start", places, indirect=True)


def start_stage(place, serve, standalone, source, *worker_flags, folder=None, **settings):
    """Serves one stage. Returns the server, and whichever command runs the worker."""
    if place == "local":
        server = serve(source, config={"stages": {"default": settings}}, folder=folder)
        return server, server
    config = {"worker_keys": [KEY], "stages": {"default": {"workers": 0, **settings}}}
    server = serve(source, config=config, folder=folder, ready=False)
    server.wait_for_log("ready at")
    worker = standalone.remote(server, "predictor_1", *worker_flags)
    wait_for_workers(server, 0)
    return server, worker
