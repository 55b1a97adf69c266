"""A Pipeline whose queue has no room waits for it, as a Client does."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline import JobFailed, Pipeline
from tests.client.model import FIRST
from tests.served import PATIENCE, write_folder


@pytest.mark.slow
def test_a_retry_waits_for_room(tmp_path):
    folder = write_folder(tmp_path, FIRST, config={"limits": {"queued": 1}})
    with ThreadPoolExecutor(1) as pool, Pipeline(folder, log=None) as pipeline:
        job = pipeline.submit(["bad"])
        with pytest.raises(JobFailed):
            job.result()
        (folder / "bad.open").touch()
        pipeline.submit(["hold gate"])
        retrying = pool.submit(job.retry)
        with pytest.raises(TimeoutError):
            retrying.result(0.2)
        (folder / "gate.open").touch()
        retrying.result(PATIENCE)
        assert job.result() == ["bad"]
