from pathlib import Path

import pytest

from tests.index.rig import Rig
from tests.index.sqlite.opening import connect


@pytest.fixture
def state(tmp_path) -> Path:
    return tmp_path / "state"


@pytest.fixture
def rig(state):
    rig = Rig(connect, state)
    yield rig
    rig.close()


@pytest.fixture
def spooled(state):
    """Lists the spool folder."""
    return lambda: sorted((state / "spool").iterdir())
