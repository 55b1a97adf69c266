"""Random histories, after each step of which the index must agree with `model.py`."""

import itertools
import re
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from pipeline.core.encoded_values import INLINE
from pipeline.core.jobs import EXACT_POSITIONS
from pipeline.core.records import Batch, Worker
from pipeline.core.states import Cause, Delay, Failure, Loss, State
from pipeline.index.contract import Conflict, LeaseLost
from tests.index.contract.model import ATTEMPTS, KEEP, STATUSES, Model
from tests.index.rig import BROKEN, Rig, stages, values

PICK = st.integers(0, 11)
OUTCOMES = ["small"] * 5 + ["large", BROKEN, None, Loss(Cause.CRASHED), Loss(Cause.OUT_OF_MEMORY), Delay(3), Delay(12)]
FOUR_OUTCOMES = st.lists(st.sampled_from(OUTCOMES), min_size=4, max_size=4)


@dataclass(eq=False)
class Claim:
    worker: Worker
    batch: Batch
    records: list = ()
    finished: bool = False
    retired: bool = False


class Machine(RuleBasedStateMachine):
    def __init__(self, connect, state):
        super().__init__()
        self.rig = Rig(connect, state, stages=stages("one", "two", attempts=ATTEMPTS), keep_results=KEEP)
        self.model = Model(2)
        self.ids, self.claims, self.numbers = [], [], itertools.count()

    def teardown(self):
        self.rig.close()

    def value(self, kind):
        return b"%d" % next(self.numbers) + (bytes(INLINE) if kind == "large" else b"")

    def running(self):
        return [claim for claim in self.claims if not claim.finished and not claim.retired]

    def lose(self, claim, cause):
        claim.retired = True
        for record in claim.records:
            if record.claim is claim:
                self.model.lose(record, cause, len(claim.records) == 1)

    @rule(
        kinds=st.lists(st.sampled_from(["small", "small", "large"]), max_size=4),
        priority=st.integers(0, 1),
        timeout=st.sampled_from([1000, 1000, 20, 5]),
        brief=st.booleans(),
    )
    def submit(self, kinds, priority, timeout, brief):
        inputs = list(map(self.value, kinds))
        self.ids.append(self.rig.submit(*inputs, priority=priority, queue_timeout=timeout, brief=brief))
        self.model.submit(self.ids[-1], inputs, priority, timeout, brief)

    @precondition(lambda self: self.model.open())
    @rule(pick=PICK, most=st.integers(1, 4))
    def claim(self, pick, most):
        stage = among(self.model.open(), pick).stage
        claim = Claim(*self.rig.hold(stage, most))
        claim.records = self.model.claim(stage, most, claim)
        assert values(claim.batch) == [record.value for record in claim.records]
        if claim.records:
            self.claims.append(claim)

    @precondition(lambda self: self.claims)
    @rule(pick=PICK, stale=st.booleans(), kinds=FOUR_OUTCOMES)
    def finish(self, pick, stale, kinds):
        claim = among(self.claims if stale else self.running() or self.claims, pick)
        outcomes = [self.value(kind) if isinstance(kind, str) else kind for kind in kinds[: len(claim.records)]]
        if claim.retired:
            with pytest.raises(LeaseLost):
                self.rig.finish(claim.worker, claim.batch, *outcomes)
            return
        self.rig.finish(claim.worker, claim.batch, *outcomes)
        claim.finished = True
        alone = sum(isinstance(outcome, Loss) for outcome in outcomes) == 1
        for record, outcome in zip(claim.records, outcomes, strict=True):
            if record.claim is not claim:
                continue
            if isinstance(outcome, bytes):
                self.model.output(record, outcome)
            elif isinstance(outcome, Failure):
                self.model.end(record, "failed", outcome.code)
            elif isinstance(outcome, Delay):
                self.model.delay(record, outcome.after)
            else:
                self.model.lose(record, outcome.cause if outcome else "stopped", alone)

    @precondition(lambda self: self.model.open())
    @rule(pick=PICK, most=st.integers(1, 4))
    def run_a_good_batch(self, pick, most):
        """Without this, few histories would get a job through both stages."""
        before = len(self.claims)
        self.claim(pick, most)
        if len(self.claims) > before:
            self.finish(0, True, ["small"] * 4)

    @precondition(lambda self: self.running())
    @rule(pick=PICK, cause=st.sampled_from(Cause))
    def retire(self, pick, cause):
        claim = among(self.running(), pick)
        self.rig.retire(claim.worker, cause)
        self.lose(claim, cause)

    @precondition(lambda self: self.ids)
    @rule(pick=PICK, forget=st.booleans())
    def cancel_or_delete(self, pick, forget):
        id = among(self.ids, pick)
        job = self.model.jobs.get(id)
        assert (self.rig.index.delete if forget else self.rig.index.cancel)(id) == (job is not None)
        if job:
            self.model.cancel(job)
            if forget:
                del self.model.jobs[id]

    @precondition(lambda self: self.model.open())
    @rule(pick=PICK, how=st.sampled_from(["cancel", "retry", "delete"]), kinds=FOUR_OUTCOMES)
    def overtake_a_batch(self, pick, how, kinds):
        """The race that the fence is for, which single steps seldom hit."""
        before = len(self.claims)
        self.claim(pick, 4)
        if len(self.claims) > before:
            job = among(self.claims[-1].records, pick).job
            back = list(self.model.jobs.values())[::-1].index(job)
            self.cancel_or_delete(self.ids[::-1].index(among(list(self.model.jobs), back)), how == "delete")
            if how == "retry":
                self.retry(back)
            self.finish(0, True, kinds)

    @precondition(lambda self: self.model.jobs)
    @rule(pick=PICK)
    def retry(self, pick):
        id, job = among(list(self.model.jobs.items()), pick)
        if job.ended_at is None:
            with pytest.raises(Conflict):
                self.rig.index.retry(id)
        else:
            assert self.rig.index.retry(id)
            self.model.retry(job)

    @precondition(lambda self: self.model.jobs)
    @rule(seconds=st.sampled_from([0, 5, 15]), expire=st.booleans(), sweep=st.booleans())
    def pass_time(self, seconds, expire, sweep):
        self.rig.time += seconds
        self.model.now += seconds
        self.rig.index.attend()
        if expire:
            assert not self.rig.index.expire()
            for stage in range(self.model.stages):
                self.model.end_delays(stage)
            self.model.expire(self.model.open())
        if sweep:
            assert not self.rig.index.sweep()
            self.model.sweep()

    @precondition(lambda self: self.running())
    @rule(downtime=st.sampled_from([0, 5000, -100]))
    def restart(self, downtime):
        self.rig.time += downtime
        for claim in self.claims:
            self.lose(claim, "server_died")
        assert self.rig.restart() == len(self.model.open())

    @invariant()
    def every_job_agrees(self):
        found = {job.id: job for job in self.rig.index.read(self.ids)}
        assert found.keys() == self.model.jobs.keys()
        for id, expected in self.model.jobs.items():
            job, records = found[id], expected.records
            assert (job.status, job.done) == (expected.status, sum(bool(record.ending) for record in records))
            if job.status == "queued":
                line = self.model.waiting(0)
                assert min(job.queue_position, EXACT_POSITIONS) == min(line.index(records[0]), EXACT_POSITIONS)
                assert job.queue_position < len(line)
            if expected.ended_at is not None:
                assert self.rig.outcomes(id) == [record.code or record.value for record in records]
                for result, record in zip(job.results, records, strict=True):
                    if record.code == "queue_timeout":
                        tries = re.search(r"after (\d+) tr", result.outcome.message)
                        assert (int(tries[1]) if tries else 0) == record.tries
                assert [result.stage for result in job.results] == [record.stage for record in records]

    @invariant()
    def the_counts_agree(self):
        snapshot, model = self.rig.index.snapshot(), self.model
        assert by_status(snapshot.counters.jobs) == [model.ended_jobs[status] for status in STATUSES]
        assert sum(snapshot.counters.job_seconds.counts) == model.ended_jobs.total()
        for number, stage in enumerate(snapshot.stages):
            running = sum(record.stage == number and bool(record.claim) for record in model.open())
            waiting, delayed = len(model.waiting(number)), len(model.delayed(number))
            assert (stage.waiting, stage.delayed, stage.running) == (waiting + delayed, delayed, running)
            assert by_status(stage.counters.records) == [model.left[number][status] for status in STATUSES]
            finished = [claim for claim in self.claims if claim.finished and claim.worker.stage == number]
            assert stage.counters.batch_size.sum == sum(len(claim.records) for claim in finished)


def among(items, pick):
    """Counts from the newest."""
    return items[-1 - pick % len(items)]


def by_status(counts):
    return [counts[State[status.upper()]] for status in STATUSES]


@pytest.mark.slow
def test_the_index_agrees_with_the_model(connect, tmp_path):
    numbers = itertools.count()
    run_state_machine_as_test(
        lambda: Machine(connect, tmp_path / str(next(numbers))),
        settings=settings(
            max_examples=80,
            stateful_step_count=60,
            derandomize=True,
            phases=[Phase.generate] if connect.__name__ == "Remote" else list(Phase),  # Shrinking would take too long.
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
