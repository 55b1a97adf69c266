import asyncio

import pytest

from benchmarks.chaos.entries import Entry
from benchmarks.chaos.judging import repeated_joins
from benchmarks.chaos.run import run
from tests import postgres

INDEX = "postgres" if postgres.IS_SERVED else "sqlite"
JOBS = 1000
KINDS_OF_FAULT = 26 if postgres.IS_SERVED else 20
MIXES = {"parts", "nested parts", "stream", "stream in a part", "reset", "file in", "file out", "large value"}
MIXES |= {"cancel", "retry at once", "retry after a restart", "Retry for an input", "Retry for a batch"}
MIXES |= {"Invalid", "validate", "calls at once", "newcomers", "metadata", "webhook", "webhook sent again"}
MIXES |= {"join", "join of each part", "To", "Done for a part", "failure in a branch or join"}
MIXES |= {f"{mix} in a branch" for mix in ("parts", "stream", "file", "Retry", "Done")}
MIXES |= {f"{what} asked by the other team" for what in ("job", "events", "output", "file", "cancel")}
MIXES |= {"quota", "key in both teams", "key in both pipelines", "job asked of the other pipeline"}
MIXES |= {"streamed chat", "streamed chat that ran twice", "line of a batch", "kill during a batch"}
MIXES |= {"calls near the rate_limit", "max_workers", "unload_after"}
MIXES |= {f"span of a {kind}" for kind in ("job", "wait", "run", "call")}
MIXES |= {f"output after a {command}" for command in ("reload", "reload --together", "rollback")}


@pytest.mark.timeout(400)
@pytest.mark.slow
@pytest.mark.both_indexes
def test_no_job_suffers_from_kills_freezes_reloads_and_poison(tmp_path):
    verdict = asyncio.run(run(tmp_path, jobs=JOBS, faults=KINDS_OF_FAULT, deadly=2, seed=1, index=INDEX, mixed=0.15))

    assert not verdict.wrongs, "\n".join([str(verdict.wrongs), *verdict.examples])
    assert verdict.statuses.total() == JOBS
    assert verdict.statuses["failed"] > 0
    assert len(verdict.faults) == KINDS_OF_FAULT
    assert not MIXES - verdict.mixes.keys()


@pytest.mark.parametrize(
    ("faults", "endings", "workers", "is_excused"),
    [
        ([(1, 2), (30, 31)], 1, "aaa", False),
        ([], 1, "aba", False),
        ([], 1, "abb", True),
        ([(12, 13)], 1, "aaa", True),
        ([], 2, "aaa", True),
    ],
)
def test_only_a_fault_a_death_or_a_retry_excuses_a_join_that_ran_twice(faults, endings, workers, is_excused):
    entry = Entry(0, ["0.0"], endings=[{}] * endings)
    notes = "0.0@4 10 {}\n0.0@4 20 {}\n0.1@4 21 {}\n".format(*workers)
    assert repeated_joins(notes, [entry], faults) == ([] if is_excused else ["0.0@4"])
