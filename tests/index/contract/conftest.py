"""The rules of `pipeline.index.contract`. Only this file knows which implementations there are."""

import pytest

from tests.index.postgres.opening import connect as postgres
from tests.index.rig import Rig
from tests.index.sqlite.opening import connect as sqlite
from tests.remote.opening import Remote


@pytest.fixture(params=[sqlite, postgres, Remote], ids=["sqlite", "postgres", "remote"])
def connect(request):
    return request.param


@pytest.fixture
def rig(connect, tmp_path):
    rig = Rig(connect, tmp_path / "state")
    yield rig
    rig.close()
