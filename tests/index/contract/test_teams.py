"""Teams: whose job is whose, quotas, and fair shares."""

import random
from collections import Counter

import pytest

from pipeline.core.config import Limits
from pipeline.core.jobs import KeyReused, QueueFull
from pipeline.core.records import Batch, ManyOutput, Report
from pipeline.core.teams import NO_TEAM, Team, TeamRate, number_for, plain_keys
from pipeline.index.contract import QueueLimit
from tests.index.rig import BROKEN, Take, new_job, stages, values


def team(name, **fields):
    return Team(name, number_for(name), **fields)


RED, BLUE = team("red", share=2.0), team("blue")


def taken(rig, worker, batches, most):
    """The inputs of each of the next batches."""
    found = []
    for _ in range(batches):
        found.append(values(batch := rig.index.claim(worker, Take(most))))
        rig.finish(worker, batch)
    return found


def counts(batches):
    return Counter(value[:1] for batch in batches for value in batch)


@pytest.mark.parametrize("most", [1, 4, 12])
def test_busy_teams_get_each_stage_by_their_shares_in_full_batches(rig, most):
    rig.submit(*[b"r"] * 100, team=RED)
    rig.submit(*[b"b"] * 100, team=BLUE, priority=1000)
    rig.submit(*[b"p"] * 100, team=plain_keys(), priority=-1000)
    for stage in (0, 1):
        batches = taken(rig, worker := rig.worker(stage), 24 // most, most)
        assert counts(batches) == {b"r": 12, b"b": 6, b"p": 6}
        assert {len(batch) for batch in batches} == {most}
        rig.retire(worker)
        while not stage and rig.run(0):
            pass


def test_a_lone_job_is_in_the_next_batch_however_long_another_team_has_been_served(rig):
    rig.submit(*[b"r"] * 200, team=RED, priority=5)
    worker = rig.worker()
    for own in (BLUE, plain_keys(), BLUE, team("green")):
        taken(rig, worker, 5, 1)
        rig.submit(b"lone", team=own, priority=-5)
        assert taken(rig, worker, 1, 1) == [[b"lone"]]


def test_a_team_saves_up_nothing_while_it_has_no_work(rig):
    rig.submit(b"b", team=BLUE)
    rig.submit(*[b"r"] * 200, team=RED)
    worker = rig.worker()
    taken(rig, worker, 10, 10)
    rig.submit(*[b"b"] * 100, team=BLUE)
    assert counts(taken(rig, worker, 2, 9)) == {b"r": 12, b"b": 6}


def test_a_team_gains_nothing_by_sending_one_job_after_another(rig):
    rig.submit(*[b"r"] * 100, team=RED)
    worker, found = rig.worker(), []
    for _ in range(30):
        if not found or found[-1] == [b"b"]:
            rig.submit(b"b", team=BLUE)
        found += taken(rig, worker, 1, 1)
    assert counts(found) == {b"r": 20, b"b": 10}


def test_priority_orders_the_work_of_one_team(rig):
    for name, own in ((b"r", RED), (b"b", BLUE)):
        for priority in (-1000, 1000, 0):
            rig.submit(b"%s%d" % (name, priority), team=own, priority=priority)
    order = [value for [value] in taken(rig, rig.worker(), 6, 1)]
    for name in (b"r", b"b"):
        assert [value[1:] for value in order if value.startswith(name)] == [b"1000", b"0", b"-1000"]


def test_a_changed_share_counts_from_the_teams_next_job(rig):
    rig.submit(*[b"r"] * 100, team=RED)
    rig.submit(*[b"b"] * 100, team=BLUE)
    rig.submit(b"r", team=team("red"))
    assert counts(taken(rig, rig.worker(), 2, 10)) == {b"r": 10, b"b": 10}


def test_parts_belong_to_the_team_of_their_job(rig):
    rig.submit(b"x", team=RED)
    rig.run(0, ManyOutput([b"r"] * 60))
    rig.submit(b"x", team=BLUE)
    rig.run(0, ManyOutput([b"b"] * 60))
    assert counts(taken(rig, rig.worker(1), 2, 9)) == {b"r": 12, b"b": 6}


@pytest.mark.direct_only
def test_a_team_finds_only_its_own_jobs_and_keys(rig):
    ids = {own.name: rig.submit(b"x", team=own, key="k", fingerprint=b"1") for own in (RED, BLUE, plain_keys())}
    assert len(set(ids.values())) == 3
    assert rig.submit(b"x", team=RED, key="k", fingerprint=b"1") == ids["red"]
    assert rig.submit(b"x", key="k", fingerprint=b"1") == ids["default"]
    assert rig.submit(b"y", team=BLUE, key="k", fingerprint=b"2") == KeyReused()
    forged = ids["blue"][:32] + ids["red"][32:]
    assert rig.index.of_team([*ids.values(), forged, "", "\0"], RED.number) == [ids["red"]]

    def listed(status):
        return [job.id for job in rig.index.page(status, None, 10, BLUE.number).jobs]

    assert listed(None) == listed("queued") == [ids["blue"]]
    worker, batch = rig.hold()
    assert listed("running") == [ids["blue"]]
    rig.finish(worker, batch, BROKEN, BROKEN, BROKEN)
    assert (listed("failed"), listed("succeeded")) == ([ids["blue"]], [])


@pytest.mark.direct_only
def test_a_queue_position_counts_the_turns_of_other_teams(rig):
    rig.submit(*[b"r"] * 50, team=RED)
    first, second = rig.submit(*[b"b"] * 5, team=BLUE), rig.submit(b"b", team=BLUE)
    assert [rig.job(id).queue_position for id in (first, second)] == [0, 15]


@pytest.mark.direct_only
def test_queued_holds_for_a_retry_as_for_a_new_job_and_for_no_other_team(rig):
    small = team("small", queued=3)
    failed = rig.submit(b"x", b"x", team=small)
    rig.run(0, BROKEN, BROKEN)
    waiting = rig.submit(b"x", b"x", team=small)
    assert "teams.small.queued allows 3" in rig.submit(b"x", b"x", team=small).quota
    with pytest.raises(QueueLimit, match=r"teams\.small\.queued"):
        rig.index.retry(failed, [small])
    assert isinstance(rig.submit(*[b"x"] * 9, team=BLUE), str)
    rig.index.cancel(waiting)
    assert rig.index.retry(failed, [small])
    snapshot = rig.index.snapshot()
    assert snapshot.unfinished == {small.number: 2, BLUE.number: 9}
    assert (snapshot.counters.teams[small.number].past_queued, snapshot.counters.teams[small.number].inputs) == (2, 6)


@pytest.mark.direct_only
def test_a_rate_allows_a_period_at_once_and_says_how_long_to_wait(rig):
    slow = team("slow", rate_limit=TeamRate(10, 60))
    admissions = rig.index.submit([new_job(b"x", team=slow)] * 11)
    assert [type(admission) for admission in admissions] == [str] * 10 + [QueueFull]
    assert admissions[-1].retry_after == pytest.approx(6)
    rig.run(0, *[BROKEN] * 10)
    with pytest.raises(QueueLimit, match="10 inputs in 60 s"):
        rig.index.retry(admissions[0], [slow])
    rig.restart()
    assert isinstance(rig.submit(b"x", team=slow), QueueFull)
    rig.time += 6
    assert rig.index.retry(admissions[0], [slow])
    assert rig.submit(*[b"x"] * 30, team=slow).retry_after == pytest.approx(60)
    rig.time += 60
    assert isinstance(rig.submit(*[b"x"] * 30, team=slow), str)
    assert rig.submit(b"x", team=slow).retry_after == pytest.approx(126)


@pytest.mark.direct_only
def test_a_job_that_the_full_queue_refuses_costs_its_team_nothing(rig):
    rig.restart(limits=Limits(queued=2))
    slow, other = team("slow", rate_limit=TeamRate(1, 60)), rig.submit(b"x", b"x", team=BLUE)
    assert rig.submit(b"x", team=slow).quota == ""
    rig.index.cancel(other)
    assert isinstance(rig.submit(b"x", team=slow), str)


@pytest.mark.direct_only
@pytest.mark.usefixtures("tiny_steps")
def test_each_teams_counts_follow_its_jobs_through_every_ending(rig):
    rig.restart(stages=stages("one", "two"))
    chance, owners = random.Random(3), {}
    for _ in range(80):
        action, id = chance.randrange(7), chance.choice([*owners, ""])
        if action < 2:
            own = chance.choice([RED, BLUE, plain_keys()])
            owners[rig.submit(*[b"x"] * chance.randrange(12), team=own, queue_timeout=chance.choice([5, 1e6]))] = own
        elif action == 2:
            rig.run(0, chance.choice([b"y", BROKEN, ManyOutput([b"y"] * 3)]), most=1)
        elif action == 3:
            worker, batch = rig.hold(1, 5)
            if isinstance(batch, Batch):
                rig.finish(worker, batch, *[b"z"] * len(batch.records))
        elif action == 4:
            chance.choice([rig.index.cancel, rig.index.delete])(id)
        elif action == 5 and (job := rig.job(id)) and job.finished_at:
            rig.index.retry(id, chance.choice([[RED, BLUE], []]))
        else:
            rig.time += 2
            rig.index.expire()
        rig.settle()
        expected = Counter()
        for job in rig.index.read(owners):
            expected[owners[job.id].number] += job.total - job.done
        assert rig.index.snapshot().unfinished == +expected
    assert {NO_TEAM, RED.number, BLUE.number} == {own.number for own in owners.values()}


@pytest.mark.direct_only
def test_a_calls_time_is_shared_among_the_teams_in_its_batch(rig):
    rig.submit(b"r", b"r", b"r", team=RED)
    rig.submit(b"b", team=BLUE)
    rig.run(0)
    teams = rig.index.snapshot().counters.teams
    assert (teams[RED.number].busy_seconds, teams[BLUE.number].busy_seconds) == (0.375, 0.125)


@pytest.mark.direct_only
def test_a_team_is_charged_for_a_stream_whose_inputs_all_ended_before_the_call(rig):
    rig.submit(b"r", team=RED)
    rig.run(0)
    worker, batch = rig.hold(1)
    rig.index.emit(worker, batch, [], Report([b"out"], 0.0))
    rig.index.finish(worker, batch, Report([None], 2.0))
    assert rig.index.snapshot().counters.teams[RED.number].busy_seconds == 2.5


@pytest.mark.direct_only
def test_a_plain_key_gets_its_turn_from_a_worker_that_claims_as_it_ends_a_teams_jobs(rig):
    rig.restart(stages=stages("one"))
    rig.submit(*[b"b"] * 10, team=BLUE)
    batch = rig.index.claim(worker := rig.worker(), Take(1))
    rig.submit(b"p", team=plain_keys())
    assert values(rig.index.finish(worker, batch, Report([b"done"], 0.5), Take(1))) == [b"p"]
