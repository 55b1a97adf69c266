"""The rules of `pipeline.index.contract`. Only this file knows which implementations there are."""

import pytest

from tests.index.rig import Rig
from tests.index.sqlite.opening import connect as sqlite


@pytest.fixture(params=[sqlite], ids=["sqlite"])
def connect(request):
    return request.param


@pytest.fixture
def rig(connect, tmp_path):
    rig = Rig(connect, tmp_path / "state")
    yield rig
    rig.close()
