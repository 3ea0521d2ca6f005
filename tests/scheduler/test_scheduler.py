import asyncio
import math
import threading
from unittest.mock import Mock

import pytest

from rerankq.ranking.types import Priority
from rerankq.scheduler.scheduler import SchedulerPool
from rerankq.scheduler.types import DeviceError, Engine, Job, PriorityClass, Prompt, ScheduledModel
from tests.support.helpers import eventually

POISON = 13


class GatedEngine(Engine):
    """Scores a prompt with its only token, once the gate is open."""

    def __init__(self):
        self.batches = []
        self.fits = math.inf
        self.gate = threading.Event()

    def run(self, prompts):
        self.batches.append(tokens := [prompt.suffix[0] for prompt in prompts])
        self.gate.wait()
        if POISON in tokens or len(tokens) > self.fits:
            raise RuntimeError("out of memory")
        return [[token] for token in tokens]


@pytest.fixture
def engine():
    return GatedEngine()


@pytest.fixture
def model(engine):
    return ScheduledModel(engine, batch_tokens=4, name="gated", probe=Prompt(b"", bytes(4)))


@pytest.fixture
def reports():
    return []


@pytest.fixture
def schedulers(reports):
    return SchedulerPool(reports.append)


@pytest.fixture
def queue_depth():
    return 1


@pytest.fixture
async def submit(engine, model, schedulers, queue_depth):
    scheduler = schedulers.for_device("fake", queue_depth)

    async def score(tokens, traffic):
        job = Job(
            model, [Prompt(b"", bytes([n, 0, 0, 0])) for n in tokens], Priority(0), traffic, deduplicate=True
        )
        await scheduler.run(job)
        return [item.logits and item.logits[0] for item in job.items]

    yield lambda *tokens, traffic=PriorityClass.LIVE: asyncio.create_task(score(tokens, traffic))
    engine.gate.set()
    await schedulers.close()


async def test_an_idle_device_starts_at_once_and_batches_grow_while_it_is_busy(engine, submit, reports):
    calls = [submit(1)]
    await eventually(lambda: engine.batches)
    calls += [submit(2, 3), submit(4, 5, 6)]
    await asyncio.sleep(0)
    engine.gate.set()
    assert await asyncio.gather(*calls) == [[1], [2, 3], [4, 5, 6]]
    assert engine.batches == [[1], [2, 3, 4, 5], [6]]
    assert reports[1][:4] == ("gated", 4, 4, 2)


async def test_identical_pairs_in_flight_are_computed_once(engine, model, submit):
    calls = [submit(1, 2, 2, 3, 4, 5)]
    await eventually(lambda: engine.batches)
    calls.append(submit(5, 1, 6))
    await asyncio.sleep(0)
    engine.gate.set()
    assert await asyncio.gather(*calls) == [[1, 2, 2, 3, 4, 5], [5, 1, 6]]
    assert (engine.batches, model.shared_items) == ([[1, 2, 3, 4], [5, 6]], {})


async def test_a_withdrawn_job_costs_no_more_and_strands_no_job_that_shared_its_pairs(engine, submit):
    withdrawn = submit(1, 2, 3, 4, 5, 6, 7)
    await eventually(lambda: engine.batches)
    sharing = submit(4, 6)
    await asyncio.sleep(0)
    withdrawn.cancel()
    await asyncio.wait([withdrawn])
    engine.gate.set()
    assert await sharing == [4, 6]
    assert engine.batches == [[1, 2, 3, 4], [6]]


async def test_a_live_job_does_not_wait_its_turn_in_the_bulk_job_that_it_shares_with(engine, submit):
    bulk = submit(*range(20, 40), traffic=PriorityClass.BULK)
    await eventually(lambda: engine.batches)
    live = submit(39)
    await asyncio.sleep(0)
    engine.gate.set()
    await asyncio.gather(bulk, live)
    assert engine.batches[1] == [39]


async def test_a_pair_that_cannot_run_harms_no_other(engine, submit):
    engine.gate.set()
    (first, poisoned), second = await asyncio.gather(submit(1, POISON), submit(2, 3))
    assert (first, math.isnan(poisoned), second) == (1, True, [2, 3])


async def test_a_batch_that_runs_out_of_memory_is_split_until_it_fits(engine, submit):
    engine.fits = 1
    engine.gate.set()
    assert await submit(1, 2, 3, 4) == [1, 2, 3, 4]


async def test_batches_shrink_until_they_fit_and_then_grow_back_in_steps(
    engine, submit, reports, caplog, monkeypatch
):
    engine.fits = 1
    engine.gate.set()
    await submit(*range(20, 30))
    assert [(each.prompts, each.splits, each.token_limit) for each in reports] == [
        (4, 3, 2),
        (2, 1, 1),
        *[(1, 0, 1)] * 4,
    ]
    assert [(line.error, line.batch_tokens) for line in caplog.records] == [
        ("RuntimeError", 2),
        ("RuntimeError", 1),
    ]
    engine.fits, engine.batches = math.inf, []
    monkeypatch.setattr("rerankq.scheduler.types.GROW_AFTER_S", 0)
    await submit(*range(20, 38))
    assert list(map(len, engine.batches)) == [1, 2, 3, 4, 4, 4]


async def test_a_prompt_that_cannot_run_is_counted_but_shrinks_no_batch(engine, submit, reports):
    engine.gate.set()
    await submit(1, 2, 3, POISON, 4, 5, 6, 7)
    assert [(each.prompts, each.splits, each.token_limit) for each in reports] == [(4, 2, 4), (4, 0, 4)]


def test_the_failure_of_a_tiny_batch_leaves_a_useful_limit(engine):
    limit = ScheduledModel(engine, batch_tokens=16_000).limit
    limit.shrink(failed_tokens=20)
    assert limit.tokens == 1000


@pytest.mark.parametrize("queue_depth", [2])
async def test_only_a_large_batch_is_queued_behind_the_one_that_runs(engine, submit):
    calls = [submit(1)]
    await eventually(lambda: engine.batches)
    calls.append(submit(2))
    await asyncio.sleep(0.05)
    calls.append(submit(3, 4, 5, 6, 7))
    await eventually(lambda: len(engine.batches) == 2)
    assert engine.batches == [[1], [2, 3, 4, 5]]
    engine.gate.set()
    assert await asyncio.gather(*calls) == [[1], [2], [3, 4, 5, 6, 7]]


@pytest.mark.parametrize(("is_stuck", "cause"), [(False, "out of memory"), (True, "still running")])
async def test_a_lost_or_stuck_device_ends_every_job_and_says_why(
    engine, model, schedulers, submit, is_stuck, cause
):
    engine.fits, model.timeout_s = 0, 0.2 if is_stuck else 30
    if not is_stuck:
        engine.gate.set()
    assert await asyncio.gather(submit(1, 2, 3, 4, 5), submit(6)) == [[None] * 5, [None]]
    with pytest.raises(DeviceError, match=f"the device fake has failed.*gated.*{cause}"):
        await schedulers.health.watch()


@pytest.mark.parametrize("broken", ["policy.Batch.take_from", "policy.PriorityQueues.charge"])
async def test_a_bug_in_the_scheduler_fails_its_jobs_and_later_ones_run(
    engine, submit, broken, monkeypatch, caplog
):
    engine.gate.set()
    with monkeypatch.context() as patch:
        patch.setattr(f"rerankq.scheduler.{broken}", Mock(side_effect=KeyError("a user's text")))
        jobs = asyncio.gather(submit(1, 2, 3, 4, 5), submit(5, 6, traffic=PriorityClass.BULK))
        live, bulk = await asyncio.wait_for(jobs, 5)
    assert all(map(math.isnan, live + bulk))
    assert await submit(1, 5) == [1, 5]
    assert {(line.message, line.error[-8:]) for line in caplog.records} == {("scheduling failed", "KeyError")}
