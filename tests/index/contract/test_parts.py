"""Whatever the order of batches and the faults between them, parts and branches come together as they should."""

import itertools
import json
import os
import random

import pytest

from pipeline.core import stage_timings
from pipeline.core.errors import SetupError
from pipeline.core.records import Batch, ManyOutput, Worker
from pipeline.core.states import Cause, Code, Delay
from tests.index.contract.splitting import Predictors, chain, random_graph
from tests.index.rig import BROKEN, Take, stages


@pytest.mark.parametrize("gathers", [(), (1,), (4,), (2, 3), (1, 4), (2, 3, 4), (0, 1, 2, 3, 4)], ids=str)
@pytest.mark.slow_on_postgres
def test_parts_come_together_through_faults_cancels_and_restarts(rig, gathers, tmp_path):
    run_with_faults(rig, chain(*gathers))
    assert list(tmp_path.glob("**/spool/*")) == []


@pytest.mark.parametrize("gathers", [(), (2, 3), (1, 4), (0, 1, 2, 3, 4)], ids=str)
@pytest.mark.direct_only
@pytest.mark.usefixtures("tiny_steps")
@pytest.mark.slow_on_postgres
def test_they_do_so_too_when_every_job_is_too_large_for_one_transaction(rig, gathers, tmp_path):
    run_with_faults(rig, chain(*gathers), advance=lambda: rig.index.advance())
    assert rig.stored_rows() == {}
    assert list(tmp_path.glob("**/spool/*")) == []


@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_GRAPHS", 6))))
@pytest.mark.slow_on_postgres
def test_random_graphs_give_what_the_interpreter_does(rig, seed, tmp_path, request):
    if seed % 2:
        request.getfixturevalue("tiny_steps")
    run_with_faults(rig, random_graph(seed), advance=lambda: rig.index.advance(), count=6)
    assert rig.stored_rows() == {}
    assert list(tmp_path.glob("**/spool/*")) == []


def run_with_faults(rig, config, advance=lambda: False, count=20):
    chance, predictors = random.Random(repr([(own.after, own.gather) for own in config.values()])), Predictors(config)
    rig.restart(stages=config)
    jobs = {}
    for number in range(count):
        inputs = [f"{number}.{n}" for n in range(3)]
        jobs[rig.submit(*[json.dumps(value).encode() for value in inputs])] = inputs
    running = []
    for turn in itertools.count():
        assert turn < 20_000, rig.depths()
        for job in rig.index.read(list(jobs)) if turn % 10 == 0 else ():
            if job.status in ("failed", "cancelled"):
                rig.index.retry(job.id)
        if turn % 10 == 0 and all(job.status == "succeeded" for job in rig.index.read(list(jobs))):
            break
        rig.time += 0.001
        if chance.random() < 0.5:
            advance()
        worker, batch = rig.hold(chance.randrange(len(config)), chance.randint(1, 6))
        if isinstance(batch, Batch):
            made = [predictors.outcome(record, chance) for record in batch.records]
            made = [chance.choice([BROKEN, Delay(0.0)]) if chance.random() < 0.07 else own for own in made]
            running.append((worker, batch, made))
        else:
            rig.retire(worker)
        if running and (luck := chance.random()) < 0.6:
            worker, batch, made = running.pop(chance.randrange(len(running)))
            if luck > 0.03:
                rig.finish(worker, batch, *made)
            rig.retire(worker, Cause.CRASHED)
        if chance.random() < 0.02:
            rig.index.cancel(chance.choice(list(jobs)))
        if chance.random() < 0.005:
            running.clear()
            rig.restart()

    for id, inputs in jobs.items():
        for value, output in zip(inputs, rig.outcomes(id), strict=True):
            assert predictors.gives(value, json.loads(output)), value
    assert (rig.depths(), rig.restart()) == ([(0, 0)] * len(config), 0)
    for id in jobs:
        rig.index.delete(id)
    while advance():
        pass


def test_a_failed_part_cancels_its_siblings_even_those_that_are_running(rig):
    rig.restart(stages=chain(2, count=3))
    id = rig.submit(b"a")
    rig.run(0, ManyOutput([b"1", b"2", b"3"]))
    running = rig.hold(1, most=1)
    rig.run(1, BROKEN, most=1)
    rig.finish(*running)
    assert (rig.outcomes(id), rig.job(id).results[0].stage, rig.depths()) == ([Code.PREDICTOR_ERROR], 1, [(0, 0)] * 3)


def test_a_part_that_waits_too_long_times_out_its_input(rig):
    id = rig.submit(b"a", queue_timeout=5)
    rig.run(0, ManyOutput([b"1", b"2"]))
    rig.time += 6
    rig.index.expire()
    assert (rig.job(id).status, rig.outcomes(id)) == ("timed_out", [Code.QUEUE_TIMEOUT])


def test_parts_take_turns_with_later_inputs(rig):
    rig.submit(b"large")
    rig.run(0, ManyOutput([b"part"] * 1000))
    rig.submit(b"small")
    rig.run(0)
    assert rig.run(1, most=1001).index(b"small0") <= 32


def test_a_gather_cannot_be_added_under_unfinished_jobs(rig):
    rig.submit(b"a")
    with pytest.raises(SetupError, match=r"now one \(gather\), two \(gather\)"):
        rig.restart(stages=stages("one", "two", gather=True))


def test_a_gathered_input_names_every_version_that_ran_one_of_its_parts(rig):
    rig.restart(stages=stages("one", "two") | stages("three", gather=True))
    id = rig.submit(b"a")
    rig.run(0, ManyOutput([b"1", b"2", b"3"]))
    for name, version in enumerate(["v1", "v 2\n", "v1"]):
        rig.index.register(worker := Worker(f"w{name}", 1, 1, "host", "cpu", "ready", version=version))
        rig.finish(worker, rig.index.claim(worker, Take(1)))
    rig.finish(*rig.hold(2), b"done")
    [result] = (job := rig.job(id)).results
    assert [(visit.versions, visit.batch_size) for visit in stage_timings.visits([result.timings], job.stages)] == [
        (("unknown",), 1),
        (("v1", "v?2?"), 1),
        (("unknown",), 1),
    ]
    assert [worker for stage, _, worker in stage_timings.runs_in(result.timings, 3) if stage == 1] == ["w0", "w2", "w1"]
