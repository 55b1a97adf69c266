import contextlib

import pytest

from tests.apart import port_of
from tests.remote.cable import Cable


@pytest.fixture
def cable():
    with contextlib.ExitStack() as stack:
        yield lambda server, **options: stack.enter_context(contextlib.closing(Cable(port_of(server), **options)))
