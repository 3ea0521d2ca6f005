"""The batching policy, through the real scheduler on a simulated clock: one token takes a millisecond."""

import asyncio
import contextlib
import itertools
import random
import selectors
import statistics
from types import SimpleNamespace

import pytest

from rerankq.ranking.types import Priority
from rerankq.scheduler import scheduler, types
from rerankq.scheduler.scheduler import BatchOutcome, Scheduler
from rerankq.scheduler.types import STALE_AFTER_S, Job, LatencyModel, PriorityClass, Prompt, ScheduledModel

PAIR_TOKENS = 10
PAIR_S = 0.01


class SimulatedClock(selectors.DefaultSelector):
    """An event loop's selector, which moves a clock on instead of waiting."""

    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "everything is waiting, and nothing is due"
        self.now += timeout
        return []


class Simulation:
    """A scheduler whose device takes as long as is predicted."""

    def __init__(self):
        self.clock = SimulatedClock()
        self.loop = asyncio.SelectorEventLoop(self.clock)
        self.loop.time = lambda: self.now
        self.scored_at = {}
        self._batches, self._tasks, self._items = asyncio.Queue(), [], {}
        self._scheduler = Scheduler(SimpleNamespace(queue_depth=1, run=self._forward_pass))

    @property
    def now(self):
        return self.clock.now

    def new_model(self, shares_prefixes=False):
        return ScheduledModel(
            SimpleNamespace(shares_prefixes=shares_prefixes), 100, LatencyModel(0, PAIR_S / PAIR_TOKENS)
        )

    def add(self, pairs, seconds=None, traffic=PriorityClass.LIVE, model=None, prefix=b"", sent_at=None):
        sent_at = self.now if sent_at is None else sent_at
        priority = Priority(sent_at, None if seconds is None else sent_at + seconds)
        prompts = [Prompt(prefix, bytes(4 * PAIR_TOKENS)) for _ in range(pairs)]
        job = Job(model or self.model, prompts, priority, traffic, deduplicate=False)
        self._items |= {id(item.prompt): item for item in job.items}
        self._tasks.append(self.loop.create_task(self._scheduler.run(job)))
        return job

    def step(self):
        """The items of the next batch to end."""
        return self.loop.run_until_complete(self._batches.get())

    def run(self, until=None):
        self.loop.run_until_complete(
            asyncio.wait(self._tasks) if until is None else asyncio.sleep(until - self.now)
        )

    def depth(self, job):
        return sum(item in self.scored_at for item in job.items)

    def is_in_time(self, job):
        return all(self.scored_at.get(item, 0) <= job.deadline for item in job.items)

    async def _forward_pass(self, model, prompts, expected_s):
        await asyncio.sleep(expected_s)
        items = [self._items[id(prompt)] for prompt in prompts]
        self.scored_at |= dict.fromkeys(items, self.now)
        self._batches.put_nowait(items)
        return BatchOutcome([[0.0]] * len(prompts))


@pytest.fixture
def simulation(monkeypatch):
    simulation = Simulation()
    for module in (scheduler, types):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=simulation.loop.time))
    simulation.model = simulation.new_model()
    with contextlib.closing(simulation.loop):
        yield simulation
        simulation.run()


def test_a_batch_takes_the_oldest_pairs_of_several_jobs_up_to_its_budget(simulation):
    newer, older = simulation.add(20, sent_at=-1), simulation.add(4, sent_at=-2)
    assert simulation.step() == older.items + newer.items[:6]


def test_the_earlier_deadline_goes_first(simulation):
    patient, later, sooner = simulation.add(2), simulation.add(2, seconds=9), simulation.add(2, seconds=5)
    assert simulation.step() + simulation.step() == sooner.items + later.items + patient.items


def test_a_shared_prefix_is_paid_for_once(simulation):
    simulation.add(20, model=simulation.new_model(shares_prefixes=True), prefix=bytes(4 * 30))
    assert len(simulation.step()) == 7


def test_a_batch_is_for_one_model(simulation):
    first, other, third = (
        simulation.add(2),
        simulation.add(2, model=simulation.new_model()),
        simulation.add(2),
    )
    assert (simulation.step(), simulation.step()) == (first.items + third.items, other.items)


def test_a_pair_larger_than_the_budget_runs_alone(simulation):
    simulation.add(2, prefix=bytes(4 * 500))
    assert len(simulation.step()) == 1


def test_nothing_is_cut_while_all_deadlines_can_be_met(simulation):
    jobs = [simulation.add(50, seconds=3) for _ in range(5)]
    simulation.run()
    assert [simulation.depth(job) for job in jobs] == [50] * 5


def test_a_job_that_cannot_finish_gets_its_first_pairs_in_time(simulation):
    job = simulation.add(100, seconds=0.35)
    simulation.run()
    assert 32 <= (depth := simulation.depth(job)) <= 35
    assert list(simulation.scored_at) == job.items[:depth]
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


@pytest.mark.parametrize("traffic", PriorityClass)
def test_work_with_no_deadline_gets_a_tenth_of_an_overloaded_device(simulation, traffic):
    waiting = simulation.add(1000, traffic=traffic)
    for tick in range(1, 81):
        simulation.add(100, seconds=3)
        simulation.run(until=tick / 4)
    assert 0.09 <= simulation.depth(waiting) * PAIR_S / simulation.now <= 0.12


@pytest.mark.parametrize("traffic", [PriorityClass.HUGE, PriorityClass.BULK])
def test_a_live_request_overtakes_slower_traffic(simulation, traffic):
    simulation.add(1000, traffic=traffic)
    simulation.run(until=1)
    live, started = simulation.add(20), simulation.now
    simulation.run(until=2)
    waited = [item for item, at in simulation.scored_at.items() if at > started + 1e-9]
    # Only the batch that was already running comes first.
    assert live.items in (waited[:20], waited[5:25])


def test_a_stale_estimate_is_tested_rather_than_trusted(simulation):
    simulation.model.latency = LatencyModel(overhead_s=100)
    hopeless = simulation.add(5, seconds=1)
    simulation.run(until=2 * STALE_AFTER_S)
    assert (hopeless.finished.is_set(), hopeless.own_items) == (True, [])
    simulation.add(5, seconds=1)
    assert len(simulation.step()) == 1


def test_the_latency_model_follows_the_device_but_not_one_stall():
    latency = LatencyModel.from_two_batches((10, 0.02), (1010, 0.12))
    assert latency.seconds(2010) == pytest.approx(0.22)
    latency.observe(1010, 60)
    assert latency.seconds(1010) < 0.25
    for _ in range(30):
        latency.observe(1010, 0.5)
    assert latency.seconds(1010) == pytest.approx(0.5, rel=0.01)
