"""The hold and the bars of a reload `--together`."""

import pytest

from pipeline.core.records import Worker
from tests.index.rig import Take, values

pytestmark = pytest.mark.direct_only


def test_a_hold_lets_begun_inputs_end_and_does_not_outlast_its_supervisor(rig):
    rig.submit(b"a", b"b", b"c")
    rig.run(0, most=1)
    worker, batch = rig.hold(0, 1)
    assert (rig.index.hold_inputs(), rig.run(0)) == (2, [])
    rig.finish(worker, batch)
    assert (rig.run(1), rig.index.hold_inputs()) == ([b"a0", b"b0"], 0)
    rig.restart()
    assert rig.run(0) == [b"c"]


def test_an_old_version_gets_no_work_until_it_is_allowed_even_if_it_joins_later(rig):
    def claims(version):
        rig.index.register(worker := Worker(version, 0, 1, "host", "cpu", "ready", version=version))
        return values(rig.index.claim(worker, Take(1)))

    rig.index.hold_inputs()
    assert rig.index.release_inputs({"one": ("old", "new")}) == []
    rig.submit(b"a", b"b")
    assert (claims("old"), claims("new")) == ([], [b"a"])
    rig.index.allow_versions({"one": "old"})
    assert claims("old") == [b"b"]
