import functools

import pytest

from tests.system.calls.places import SLOW_REMOTE, start_stage


@pytest.fixture(params=["local", SLOW_REMOTE])
def start(request, serve, standalone):
    return functools.partial(start_stage, request.param, serve, standalone)
