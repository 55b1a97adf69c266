import pytest

from pipeline.core.errors import SetupError
from pipeline.core.states import Code
from pipeline.index.contract import Conflict
from tests.index.rig import stages

CHANGES = [["one"], ["two", "one"], ["one", "other"], ["one", "two", "three"]]


def test_other_stages_are_refused_under_unfinished_jobs(rig):
    id = rig.submit(b"a")
    rig.run(0)
    for names in CHANGES:
        with pytest.raises(SetupError, match=r"one, two.*--cancel-unfinished"):
            rig.restart(stages=stages(*names))
    assert rig.restart(stages=stages("one", "two")) == 1
    rig.drain()
    assert rig.outcomes(id) == [b"a01"]


@pytest.mark.parametrize("names", CHANGES, ids=str)
def test_cancelling_unfinished_jobs_is_the_way_out(rig, names):
    old = rig.submit(b"a", b"b", b"c")
    rig.run(0, most=2)
    rig.run(1, most=1)
    rig.hold(1)
    assert rig.restart(stages=stages(*names), cancel_unfinished=True) == 0
    new = rig.submit(b"d")
    rig.drain()
    assert (rig.outcomes(old), rig.job(old).stages) == ([b"a01", Code.CANCELLED, Code.CANCELLED], ("one", "two"))
    assert (rig.outcomes(new), rig.job(new).stages) == ([b"d012"[: 1 + len(names)]], tuple(names))


def test_a_job_can_be_retried_only_under_its_own_stages(rig):
    rig.index.cancel(id := rig.submit(b"a"))
    rig.restart(stages=stages("two"))
    with pytest.raises(Conflict, match="stages have changed"):
        rig.index.retry(id)
    rig.restart(stages=stages("one", "two"))
    rig.index.retry(id)
    rig.drain()
    assert rig.outcomes(id) == [b"a01"]
