import asyncio

import pytest

from benchmarks.chaos.run import run


@pytest.mark.timeout(400)
def test_no_job_suffers_from_kills_freezes_and_poison(tmp_path):
    verdict = asyncio.run(run(tmp_path, jobs=3000, faults=10, deadly=2, seed=1))

    assert not verdict.wrongs
    assert verdict.statuses.total() == 3000
    assert verdict.statuses["failed"] > 0
    assert verdict.faults.total() == 10
