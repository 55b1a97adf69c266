import contextlib
import io
import os

from pipeline.core.child_protocol.events import Dismissed
from pipeline.supervisor.children.child import Child
from pipeline.supervisor.children.process_group import Command, ProcessGroup
from pipeline.supervisor.reporting.log import Log
from pipeline.supervisor.reporting.notices import BURST, SECONDS_EACH, Notices


def test_a_noisy_source_is_limited_says_what_was_dropped_and_silences_no_other():
    stream, sent = io.StringIO(), []
    notices = Notices(Log(stream, []), sent.append)
    for _ in range(BURST + 5):
        notices.give("noisy", "again", now=0.0)
    notices.give("quiet", "once", now=0.0)
    notices.give("noisy", "later", now=SECONDS_EACH)
    texts = [line.partition("notice: ")[2] for line in stream.getvalue().splitlines()]
    assert texts == ["again"] * BURST + ["once", "later (and 5 notices were dropped)"]
    assert len(sent) == len(texts)


def test_a_call_is_not_timed_while_the_index_is_locked():
    with contextlib.closing(ProcessGroup([Command(["true"], Dismissed(), os.environ)])) as group:
        group.shared_status.begin_call(1)
        child, began = Child("a", group, timeout=4), group.shared_status.call_began_at
        child.is_ready = True

        def is_killed(after, locked_for):
            return bool(child.stuck(began + after, awake_since=0, writable_since=began + locked_for))

        assert [is_killed(*case) for case in [(5, 0), (13, 10), (15, 10), (100, 100)]] == [True, False, True, True]


def test_a_load_of_over_a_minute_is_told_once_but_waiting_for_another_stage_is_not():
    with contextlib.closing(ProcessGroup([Command(["true"], Dismissed(), os.environ)])) as group:
        loading, waiting = Child("a", group, timeout=1), Child("b", group, timeout=1)
        began = loading.started_at
        assert [bool(loading.slow_load(began + seconds)) for seconds in (59, 61, 62)] == [False, True, False]
        group.shared_status.loaded_at = began + 1
        assert waiting.slow_load(began + 61) is None
