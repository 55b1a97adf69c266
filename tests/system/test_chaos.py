import asyncio

import pytest

from benchmarks.chaos.run import run
from tests import postgres


@pytest.mark.timeout(400)
def test_no_job_suffers_from_kills_freezes_and_poison(tmp_path):
    index, faults = ("postgres", 13) if postgres.IS_SERVED else ("sqlite", 10)
    verdict = asyncio.run(run(tmp_path, jobs=3000, faults=faults, deadly=2, seed=1, index=index))

    assert not verdict.wrongs
    assert verdict.statuses.total() == 3000
    assert verdict.statuses["failed"] > 0
    assert verdict.faults.total() == faults
