"""Writers in threads, each with a handle of its own. Any error fails the test, a deadlock in the database too."""

import contextlib
import itertools
import json
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.core.config import Limits, Rate
from pipeline.core.jobs import Options
from pipeline.core.records import Batch, Chunk, Report, Worker
from pipeline.core.states import Cause, Delay, Loss, State
from pipeline.index.contract import Conflict, LeaseLost
from tests.index.contract.splitting import Predictors, chain, graph
from tests.index.rig import BROKEN, Take, new_job, stages, values

pytestmark = pytest.mark.direct_only


class Race:
    """`helpers` are called over and over, each in a thread with its own handle, until the `main` ones have returned."""

    def __init__(self, rig):
        self._rig = rig
        self._is_over = threading.Event()

    def run(self, main, helpers=()):
        handles = [self._rig.connect() for _ in [*main, *helpers]]
        with ThreadPoolExecutor(len(handles)) as pool:
            start = threading.Barrier(len(handles))
            calls = [*main, *map(self._repeated, helpers)]
            futures = [pool.submit(self._guarded, start, *pair) for pair in zip(calls, handles, strict=True)]
            for future in futures[: len(main)]:
                future.exception()
            self._is_over.set()
        return [future.result() for future in futures][: len(main)]

    def until(self, condition):
        while not (self._is_over.is_set() or condition()):
            self._is_over.wait(0.01)

    def _repeated(self, call):
        def repeat(index):
            while not self._is_over.is_set():
                if not call(index):
                    self._is_over.wait(0.005)

        return repeat

    def _guarded(self, start, call, index):
        with contextlib.closing(index):
            start.wait()
            try:
                return call(index)
            except BaseException:
                self._is_over.set()
                raise


class Working:
    """One worker's loop, a turn at a time. `run(index, worker, batch)` gives a batch's outcomes."""

    numbers = itertools.count()

    def __init__(self, stage, run, most=4):
        self.worker, self._stage, self._run, self._most, self._turn = None, stage, run, most, None

    def __call__(self, index):
        try:
            if self.worker is None:
                self.worker = Worker(f"racer-{next(self.numbers)}", self._stage, 1, "host", "cpu", "ready")
                index.register(self.worker)
            if isinstance(batch := self._turn, Batch):
                report = Report(self._run(index, self.worker, batch), 0.001)
                self._turn = index.finish(self.worker, batch, report, Take(self._most))
            else:
                self._turn = index.claim(self.worker, Take(self._most))
        except LeaseLost:
            self.worker = self._turn = None
        return isinstance(self._turn, Batch)


def test_each_input_runs_once_each_job_ends_once_and_the_counters_are_exact(rig):
    race, ran, readings = Race(rig), [], []

    def run(index, worker, batch):
        ran.extend(values(batch))
        return [b"%s%d" % (value, worker.stage) for value in values(batch)]

    def submit(caller):
        def call(index):
            jobs = [[b"%d.%d.%d:" % (caller, job, n) for n in range(job % 12)] for job in range(40)]
            options = Options(webhook="http://receiver/")
            ids = [index.submit([new_job(*inputs, options=options)])[0] for inputs in jobs]
            race.until(lambda: len(index.ended(ids)) == len(ids))
            return dict(zip(ids, jobs, strict=True))

        return call

    def read_counters(index):
        counters = index.snapshot().counters
        readings.append([*counters.jobs, *[stage.records[State.SUCCEEDED] for stage in counters.stages]])

    workers = [Working(stage, run) for stage in (0, 0, 0, 1, 1, 1)]
    first, second = race.run([submit(0), submit(1)], [*workers, read_counters])

    jobs = first | second
    inputs = [value for own in jobs.values() for value in own]
    assert Counter(ran) == Counter(inputs + [value + b"0" for value in inputs])
    assert {id: rig.outcomes(id) for id in jobs} == {id: [v + b"01" for v in own] for id, own in jobs.items()}
    assert sorted(webhook.job for webhook in rig.index.due_webhooks(1000)) == sorted(jobs)
    counters = rig.index.snapshot().counters
    assert (counters.jobs[State.SUCCEEDED], sum(counters.job_seconds.counts)) == (len(jobs), len(jobs))
    for stage in counters.stages:
        assert stage.records[State.SUCCEEDED] == stage.batch_size.sum == sum(stage.queue_wait.counts) == len(inputs)
    for before, after in itertools.pairwise(readings):
        assert all(earlier <= later for earlier, later in zip(before, after, strict=True))
    assert (rig.depths(), rig.restart()) == ([(0, 0)] * 2, 0)


def test_workers_that_end_the_last_inputs_of_a_job_together_end_the_job(rig):
    rig.restart(stages=chain(count=1))
    handles, together = [rig.connect() for _ in range(4)], threading.Barrier(4)

    def finish(index, held):
        together.wait()
        index.finish(*held, Report([b"out"], 0.1))

    with ThreadPoolExecutor(4) as pool:
        for _ in range(25):
            id = rig.submit(b"a", b"b", b"c", b"d")
            list(pool.map(finish, handles, [rig.hold(0, most=1) for _ in handles]))
            assert rig.job(id).status == "succeeded"
    for index in handles:
        index.close()
    assert rig.index.snapshot().counters.jobs[State.SUCCEEDED] == 25


@pytest.mark.parametrize("batch_size", [None, 4])
def test_workers_that_claim_at_once_keep_to_one_rate_together(rig, batch_size):
    rig.restart(stages=stages("one", rate_limit=Rate(0.02), batch_size=batch_size))
    id, race, claims, put_back = rig.submit(*[b"%d" % number for number in range(120)]), Race(rig), [], set()

    def run(index, worker, batch):
        claims.append((batch.claimed_at, len(batch.records)))
        outcomes = [b"out" if value in put_back or int(value) % 3 else Delay(0.1) for value in values(batch)]
        put_back.update(values(batch))
        return outcomes

    def tick(index):
        rig.time += 0.05

    race.run([lambda index: race.until(lambda: index.ended([id]))], [tick, *(Working(0, run) for _ in range(4))])
    assert sum(size for _, size in claims) == 120 + 40
    assert max(sum(size for at, size in claims if start <= at <= start + 1) for start, _ in claims) <= 50 + 4
    assert (rig.outcomes(id), rig.depths()) == ([b"out"] * 120, [(0, 0)])


def test_a_key_that_many_servers_get_at_once_makes_one_job(rig):
    def submit(index):
        keys = [f"key-{number}" for number in range(40)]
        groups = [random.sample(keys[at : at + 4], 4) for at in range(0, len(keys), 4)]
        return {
            key: id
            for group in groups
            for key, id in zip(group, index.submit([new_job(b"a", key=key) for key in group]), strict=True)
        }

    first, *others = Race(rig).run([submit] * 4)
    assert others == [first] * 3
    assert (len(set(first.values())), rig.depths()[0]) == (40, (40, 0))


def test_the_queues_limit_is_passed_by_one_submission_of_each_other_server_at_most(rig):
    rig.restart(limits=Limits(queued=50))
    Race(rig).run([lambda index: [index.submit([new_job(b"a", b"b")]) for _ in range(30)]] * 4)
    assert 50 <= rig.depths()[0][0] <= 50 + 3 * 2


def test_a_reader_misses_no_event_of_a_job_that_many_workers_stream(rig):
    rig.restart(stages=chain(count=1))
    id, race, seen = rig.submit(*[b"%d" % number for number in range(60)]), Race(rig), []

    def stream(index, worker, batch):
        for chunk in range(5):
            index.emit(worker, batch, [Chunk(0, b"%d" % chunk)], Report([None], 0.0))
        return [b"out"]

    def follow(index):
        while not (page := index.events(id, seen[-1].id if seen else 0)).has_ended or page.events:
            seen.extend(page.events)

    race.run([follow], [Working(0, stream, most=1) for _ in range(4)])
    chunks = {number: [event.data for event in seen if event.index == number] for number in range(60)}
    assert chunks == {number: [b"0", b"1", b"2", b"3", b"4"] for number in range(60)}


def test_a_listing_has_every_job_that_was_accepted_before_it_began(rig):
    accepted = []

    def list_all(index):
        for _ in range(10):
            before, listed, start = set(accepted), [], None
            while (page := index.page(None, start, 25)).next is not None:
                listed += page.jobs
                start = page.next
            assert before <= {job.id for job in [*listed, *page.jobs]}

    def submit(index):
        if len(accepted) < 500:  # With no end, each listing would take longer than the last.
            accepted.extend(index.submit([new_job(b"a")]))

    Race(rig).run([list_all], [submit] * 3)


SHAPES = {
    "chain": chain(),
    "two gathers in a row": chain(2, 3),
    "two gathers apart": chain(1, 4),
    "diamond with the input": graph([-1], [0], [0], [1, 2, -1]),
    "a gather in a branch": graph([-1], [0], [1], [0], [2, 3], gathers=[2, 4]),
}


@pytest.mark.parametrize(
    "shape", [pytest.param(shape, marks=[pytest.mark.slow] * (shape != "a gather in a branch")) for shape in SHAPES]
)
@pytest.mark.parametrize("steps", [pytest.param("whole", marks=pytest.mark.slow), "tiny"])
def test_parts_and_branches_come_together_while_everything_happens_at_once(rig, shape, steps, request):
    if steps == "tiny":
        request.getfixturevalue("tiny_steps")
    rig.restart(stages=SHAPES[shape])
    predictors = Predictors(SHAPES[shape])
    chance, race, troubles = random.Random(shape), Race(rig), itertools.count()
    jobs = {}
    for number in range(5):
        inputs = [f"{number}.{n}" for n in range(4)]
        jobs[rig.submit(*[json.dumps(value).encode() for value in inputs], queue_timeout=100)] = inputs
    is_calm = threading.Event()

    def run(index, worker, batch):
        fails = 0 if is_calm.is_set() else 0.04
        if chance.random() < 2 * fails:
            return [Delay(1.0)] * len(batch.records)
        try:
            return [BROKEN if chance.random() < fails else predictors.outcome(r, chance) for r in batch.records]
        except FileNotFoundError:  # The batch was cancelled, and its records have gone on without it.
            return [BROKEN] * len(batch.records)

    def trouble(index):
        if is_calm.is_set() or next(troubles) > 60:
            is_calm.set()
            rig.time += 0.01
        elif (luck := chance.random()) < 0.3:
            index.cancel(chance.choice(list(jobs)))
        elif luck < 0.6 and (worker := chance.choice(workers).worker):
            index.retire(worker.name, worker.stage, Loss(Cause.CRASHED), replaced=True)
        elif luck < 0.65:
            rig.time += 60
        elif luck < 0.8:
            doomed.extend(index.submit([new_job(b'"x"', b'"y"', brief=True)]))
        elif doomed:
            index.delete(doomed.pop(0))

    def retry_until_done(index):
        def is_done():
            states = {job.id: job.status for job in index.read(list(jobs), 0)}
            for id in [id for id, status in states.items() if status in ("failed", "cancelled", "timed_out")]:
                with contextlib.suppress(Conflict):
                    index.retry(id)
            return is_calm.is_set() and set(states.values()) == {"succeeded"}

        race.until(is_done)

    def supervise(index):
        return index.expire() | index.advance()

    workers, doomed = [Working(stage, run) for stage in range(predictors.end) for _ in range(2)], []
    race.run([retry_until_done], [*workers, trouble, supervise, supervise])

    for id, inputs in jobs.items():
        for value, output in zip(inputs, rig.outcomes(id), strict=True):
            assert predictors.gives(value, json.loads(output)), value
    for id in [*jobs, *doomed]:
        rig.index.delete(id)
    rig.settle()
    assert (rig.stored_rows(), rig.depths(), rig.restart()) == ({}, [(0, 0)] * predictors.end, 0)
