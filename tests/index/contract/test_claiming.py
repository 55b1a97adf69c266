import msgspec
import pytest

from pipeline.core import stage_timings
from pipeline.core.backlog import BATCH_BYTES, Choice
from pipeline.core.config import StageConfig
from pipeline.core.encoded_values import INLINE, MSGPACK
from pipeline.core.jobs import Options
from pipeline.core.records import Example, Idle, Report, Worker
from pipeline.core.states import Code, Failure
from pipeline.index.sql.records import transitions
from pipeline.index.sql.workers import batch_selection, claiming
from tests.index.rig import BROKEN, Take, stages, values

OVER_HALF = BATCH_BYTES // 2 + 1


class Answer(Take):
    def __init__(self, choice):
        super().__init__()
        self._choice = choice

    def choose(self, backlog, now):
        return self._choice


def test_records_come_by_priority_and_then_by_age(rig):
    for value, priority in [(b"a", 0), (b"b", -1), (b"c", 5), (b"d", 0), (b"e", 5)]:
        rig.submit(value, priority=priority)
    assert rig.run(0) == [b"c", b"e", b"a", b"d", b"b"]
    assert rig.run(1) == [b"c0", b"e0", b"a0", b"d0", b"b0"]


def test_a_worker_claims_only_from_its_own_stage(rig):
    rig.submit(b"a", b"b")
    assert rig.run(1) == []
    rig.run(0, most=1)
    assert (rig.run(1), rig.run(0)) == ([b"a0"], [b"b"])


def test_a_held_record_goes_to_nobody_else(rig):
    rig.submit(b"a", b"b", b"c")
    assert [values(rig.hold(most=2)[1]) for _ in range(3)] == [[b"a", b"b"], [b"c"], []]
    assert rig.depths() == [(0, 3), (0, 0)]


def test_outputs_come_back_in_order_however_the_batches_end(rig):
    id = rig.submit(b"a", b"b", b"c")
    rig.run(0)
    first, second = rig.hold(1, most=1), rig.hold(1)
    rig.finish(*second)
    assert (rig.job(id).status, rig.job(id).done, rig.job(id).results) == ("running", 2, ())
    rig.finish(*first)
    assert (rig.job(id).status, rig.outcomes(id)) == ("succeeded", [b"a01", b"b01", b"c01"])


def test_each_outcome_of_a_batch_goes_to_its_own_record(rig):
    id = rig.submit(b"a", b"b", b"c", b"d")
    rig.run(0, BROKEN, b"B", None, b"D" * (INLINE + 1))
    rig.drain()
    assert rig.outcomes(id) == [Code.PREDICTOR_ERROR, b"B1", b"c01", b"D" * (INLINE + 1) + b"1"]
    failed = rig.job(id).results[0]
    assert (rig.job(id).status, failed.stage, failed.outcome) == ("failed", 0, BROKEN)


def test_a_failure_whose_text_is_not_unicode_is_kept_readably(rig):
    id = rig.submit(b"a")
    rig.run(0, Failure(Code.PREDICTOR_ERROR, "no file caf\udce9", "in caf\udce9"))
    assert rig.job(id).results[0].outcome == Failure(Code.PREDICTOR_ERROR, r"no file caf\udce9", r"in caf\udce9")


def test_a_value_of_any_size_arrives_whole(rig):
    for size in (1, INLINE - 1, INLINE, INLINE + 1, 3_000_000):
        value = (bytes(range(251)) * (size // 251 + 1))[:size]
        id = rig.submit(b"a", value, b"b")
        rig.drain()
        assert rig.outcomes(id) == [b"a01", value + b"01", b"b01"], size
        assert rig.job(id).results[1].size == size + 2


def test_a_value_in_pieces_keeps_its_pieces(rig):
    pieces = [b"head", b"", memoryview(b"x" * 300_000), b"tail", b""]
    rig.submit(pieces)
    [record] = rig.hold()[1].records
    assert list(map(bytes, record.value.load())) == list(map(bytes, pieces))


def test_the_chooser_sees_only_what_it_could_claim(rig):
    rig.submit(b"held", b"1", b"22", priority=1)
    rig.submit(b"333", b"4444")
    rig.hold(most=1)
    rig.time += 7
    rig.index.claim(rig.worker(), chooser := Take(3))
    seen = chooser.backlog
    assert (list(seen.sizes), seen.urgent, seen.oldest_wait) == ([1, 2, 3], 2, 7)
    assert (seen.unfinished, list(seen.workers)) == (5, [2, 0])


def test_the_chooser_picks_the_records_or_a_wait(rig):
    rig.submit(b"a", b"b", b"c")
    worker = rig.worker()
    assert rig.index.claim(worker, Answer(Choice(wait=0.25))) == Idle(0.25)
    assert values(rig.index.claim(worker, Answer(Choice([0, 2])))) == [b"a", b"c"]
    assert rig.run(0) == [b"b"]


def test_a_finish_can_claim_the_next_batch(rig):
    rig.submit(b"a", b"b")
    worker, batch = rig.hold(most=1)
    assert values(rig.index.finish(worker, batch, Report([b"A"], 0.1), Take())) == [b"b"]
    assert rig.depths() == [(0, 1), (1, 0)]


def test_a_result_tells_of_each_stage_that_ran_it(rig):
    id = rig.submit(b"a", b"b")
    rig.time += 2
    rig.index.finish(*rig.hold(), Report([b"A", b"B"], 0.25, load_seconds=3.0))
    rig.time += 1
    rig.run(1, most=1)
    rig.run(1, BROKEN)
    job = rig.job(id)
    assert stage_timings.visits([result.timings for result in job.results], job.stages) == [
        stage_timings.Visit("one", 2.0, 0.25, 2, True, 3.0, ("unknown",)),
        stage_timings.Visit("two", 1.0, 0.5, 1, False, None, ("unknown",)),
    ]


@pytest.mark.slow_on_postgres
def test_a_stage_pauses_until_the_next_has_claimed_its_excess(rig):
    rig.submit(b"a", b"b", b"c")
    rig.run(0, bytes(OVER_HALF), bytes(OVER_HALF), most=2)
    assert rig.run(0) == []
    rig.hold(1, most=1)
    assert rig.run(0) == [b"c"]


@pytest.mark.slow_on_postgres
def test_a_stage_goes_on_while_the_next_lacks_a_full_batch(rig):
    rig.restart(stages=stages("one", "two", batch_size=3))
    rig.submit(b"a", b"b", b"c", b"d")
    rig.run(0, bytes(OVER_HALF), bytes(OVER_HALF), most=2)
    assert (rig.run(0, most=1), rig.run(0)) == ([b"c"], [])


@pytest.mark.direct_only
@pytest.mark.parametrize(("fast", "slow"), [(1, 2), (2, 1)])
def test_pauses_cannot_deadlock_a_join_whose_branches_differ_a_hundredfold(rig, monkeypatch, fast, slow):
    for module in (batch_selection, claiming, transitions):
        monkeypatch.setattr(module, "BATCH_BYTES", 4500)
    sources = {"fork": (), "left": (), "right": ("fork",), "join": ("left", "right")}
    rig.restart(stages={name: StageConfig(after=after, batch_size=3) for name, after in sources.items()})
    id, value, workers = rig.submit(*[b"a"] * 20), bytes(1000), list(map(rig.worker, range(4)))

    def take_turns(stage, most):
        """How many inputs it ran, one at a time."""
        for turn in range(most):
            if isinstance(batch := rig.index.claim(workers[stage], Take(1)), Idle):
                return turn
            rig.finish(workers[stage], batch, value)
        return most

    # While the join is stopped, its backlog pauses both branches, and theirs pauses the fork.
    while sum([take_turns(0, 100), take_turns(fast, 100), take_turns(slow, 1)]):
        pass
    waiting = [waiting for waiting, _ in rig.depths()]
    assert waiting[0] > 0 and waiting[slow] == 5 and waiting[3] >= 3

    joined = 0
    while joined < 20:
        ran = [take_turns(0, 100), take_turns(fast, 100), take_turns(slow, 1), take_turns(3, 100)]
        assert any(ran), f"no stage can claim, with {rig.depths()} waiting"
        joined += ran[-1]
    assert (rig.outcomes(id), rig.depths()) == ([value] * 20, [(0, 0)] * 4)


def test_the_first_example_left_for_a_stage_stands_until_other_code_or_the_next_server(rig):
    assert rig.index.example(1) == Example()
    rig.index.register(Worker("loading", 0, 1, "host", "cpu"))
    assert (rig.index.example(0), rig.index.example(1)) == (Example(), None)
    rig.index.leave_example(1, Example([b"a", [b"b", memoryview(b"c")]], b"params"))
    rig.index.leave_example(1, Example([b"other"]))
    assert rig.index.example(1) == Example([b"a", [b"b", b"c"]], b"params")
    rig.index.leave_example(1, Example([b"newer"], code="changed"))
    assert rig.index.example(1).values == [b"newer"]
    rig.restart()
    assert rig.index.example(1) == Example()


@pytest.mark.direct_only
def test_batches_have_the_same_kind_only_if_they_could_have_been_one(rig):
    rig.restart(stages=stages("one", batch_by=("language",)))
    for params in (None, {"other": 1}, {"language": "de"}, {"language": "de", "other": 1}, {"language": "fr"}):
        rig.submit(b"a", options=params and Options(params=MSGPACK + msgspec.msgpack.encode(params)))
    worker, chooser, kinds = rig.worker(), Take(1), []
    for _ in range(5):
        kinds.append(rig.index.claim(worker, chooser).kind)
        assert chooser.backlog.kind == kinds[-1]
    assert () == kinds[0] == kinds[1] != kinds[2] == kinds[3] != kinds[4]
