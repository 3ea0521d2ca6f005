"""The scheduling rules, on a simulated clock: one token takes a millisecond."""

import itertools
import random
import statistics
from types import SimpleNamespace

import pytest

from rerankq.ranking.protocol import Urgency
from rerankq.scheduling.batching import fill_batch
from rerankq.scheduling.engine import Prompt
from rerankq.scheduling.jobs import Job, Runner, Traffic
from rerankq.scheduling.lanes import Lanes
from rerankq.scheduling.speed import Speed

PAIR_TOKENS = 10
PAIR_S = 0.01


class Simulation:
    def __init__(self):
        self.now = 0
        self.runner = self.new_runner()
        self.scored_at = {}
        self._lanes = Lanes()

    def new_runner(self, shares_prefixes=False):
        return Runner(SimpleNamespace(shares_prefixes=shares_prefixes), 100, Speed(0, PAIR_S / PAIR_TOKENS))

    def add(self, pairs, seconds=None, traffic=Traffic.LIVE, runner=None, prefix=b"", sent_at=None):
        sent_at = self.now if sent_at is None else sent_at
        urgency = Urgency(sent_at, None if seconds is None else sent_at + seconds)
        job = Job(
            runner or self.runner,
            [Prompt(prefix, bytes(4 * PAIR_TOKENS))] * pairs,
            urgency,
            traffic,
            share=False,
        )
        self._lanes.add(job)
        return job

    def step(self):
        if not (choice := self._lanes.choose()):
            return None
        batch = fill_batch(choice[0].jobs, self.now, choice[1])
        self.now += batch.seconds
        self._lanes.charge(choice[0], batch.seconds)
        self.scored_at |= dict.fromkeys(batch.pairs, self.now)
        return batch

    def run(self, until=float("inf")):
        while self.now < until:
            if not self.step():
                self.now = self.now if until == float("inf") else until
                return

    def depth(self, job):
        return sum(pair in self.scored_at for pair in job.pairs)

    def is_in_time(self, job):
        return all(self.scored_at.get(pair, 0) <= job.deadline for pair in job.pairs)


@pytest.fixture
def simulation(monkeypatch):
    monkeypatch.setattr(Speed, "is_stale", False)  # It goes by the real clock.
    return Simulation()


def test_a_batch_takes_the_oldest_pairs_of_several_jobs_up_to_its_budget(simulation):
    newer, older = simulation.add(20, sent_at=-1), simulation.add(4, sent_at=-2)
    assert simulation.step().pairs == older.pairs + newer.pairs[:6]


def test_the_earlier_deadline_goes_first(simulation):
    patient, later, sooner = simulation.add(2), simulation.add(2, seconds=9), simulation.add(2, seconds=5)
    assert simulation.step().pairs + simulation.step().pairs == sooner.pairs + later.pairs + patient.pairs


def test_a_shared_head_is_paid_for_once(simulation):
    simulation.add(20, runner=simulation.new_runner(shares_prefixes=True), prefix=bytes(4 * 30))
    assert len(simulation.step().pairs) == 7


def test_a_batch_is_for_one_model(simulation):
    first, other, third = (
        simulation.add(2),
        simulation.add(2, runner=simulation.new_runner()),
        simulation.add(2),
    )
    assert (simulation.step().pairs, simulation.step().pairs) == (first.pairs + third.pairs, other.pairs)


def test_a_pair_larger_than_the_budget_runs_alone(simulation):
    simulation.add(2, prefix=bytes(4 * 500))
    assert len(simulation.step().pairs) == 1


def test_nothing_is_cut_while_all_deadlines_can_be_met(simulation):
    jobs = [simulation.add(50, seconds=3) for _ in range(5)]
    simulation.run()
    assert [simulation.depth(job) for job in jobs] == [50] * 5


def test_a_job_that_cannot_finish_gets_its_first_pairs_in_time(simulation):
    job = simulation.add(100, seconds=0.35)
    simulation.run()
    assert 32 <= (depth := simulation.depth(job)) <= 35
    assert list(simulation.scored_at) == job.pairs[:depth]
    assert simulation.is_in_time(job)


def test_a_burst_is_cut_evenly_and_small_jobs_are_left_whole(simulation):
    jobs = [simulation.add(100, seconds=2) for _ in range(8)]
    small = simulation.add(5, seconds=2)
    simulation.run()
    assert all(22 <= simulation.depth(job) <= 26 for job in jobs)
    assert simulation.depth(small) >= 4


@pytest.mark.parametrize("load", [2, 4, 8])
def test_steady_overload_makes_every_ranking_shallower_and_none_late(simulation, load):
    chance, jobs = random.Random(load), []
    for arrival in itertools.accumulate(chance.expovariate(load) for _ in range(300)):
        simulation.run(until=arrival)
        jobs.append(simulation.add(100, seconds=3, sent_at=arrival))
    simulation.run()
    depths = [simulation.depth(job) for job in jobs]
    assert all(map(simulation.is_in_time, jobs))
    assert statistics.mean(depths) > 85 / load
    assert min(depths) > 35 / load


@pytest.mark.parametrize("traffic", Traffic)
def test_work_with_no_deadline_gets_a_tenth_of_an_overloaded_device(simulation, traffic):
    waiting = simulation.add(1000, traffic=traffic)
    for tick in range(1, 81):
        simulation.add(100, seconds=3)
        simulation.run(until=tick / 4)
    assert 0.09 <= simulation.depth(waiting) * PAIR_S / simulation.now <= 0.12


@pytest.mark.parametrize("traffic", [Traffic.HUGE, Traffic.BULK])
def test_a_live_request_overtakes_slower_traffic(simulation, traffic):
    simulation.add(1000, traffic=traffic)
    simulation.run(until=1)
    live = simulation.add(20)
    assert simulation.step().pairs + simulation.step().pairs == live.pairs


def test_a_stale_estimate_is_tested_rather_than_trusted(simulation, monkeypatch):
    simulation.runner.speed = Speed(overhead_s=100)
    simulation.add(5, seconds=1)
    assert simulation.step().pairs == []
    monkeypatch.setattr(Speed, "is_stale", True)
    simulation.add(5, seconds=1)
    assert len(simulation.step().pairs) == 1


def test_speed_follows_the_device_but_not_one_stall():
    speed = Speed.from_two_batches((10, 0.02), (1010, 0.12))
    assert speed.seconds(2010) == pytest.approx(0.22)
    speed.observe(1010, 60)
    assert speed.seconds(1010) < 0.25
    for _ in range(30):
        speed.observe(1010, 0.5)
    assert speed.seconds(1010) == pytest.approx(0.5, rel=0.01)
