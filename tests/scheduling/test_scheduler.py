import asyncio
import math
import threading

import pytest

from rerankq.ranking.protocol import Urgency
from rerankq.scheduling.jobs import Job, Prompt, Runner, Traffic
from rerankq.scheduling.scheduler import Scheduler
from tests.support.helpers import eventually

POISON = 13


class GatedEngine:
    """Scores a prompt with its only token, once the gate is open."""

    shares_heads = False

    def __init__(self):
        self.batches = []
        self.gate = threading.Event()

    def run(self, prompts):
        self.batches.append(tokens := [prompt.tail[0] for prompt in prompts])
        self.gate.wait()
        if POISON in tokens:
            raise RuntimeError("out of memory")
        return [[token] for token in tokens]


@pytest.fixture
def engine():
    return GatedEngine()


@pytest.fixture
def runner(engine):
    return Runner(engine, batch_tokens=4)


@pytest.fixture
async def submit(engine, runner):
    scheduler = Scheduler()

    async def score(tokens, traffic):
        job = Job(runner, [Prompt(b"", bytes([n, 0, 0, 0])) for n in tokens], Urgency(0), traffic, share=True)
        await scheduler.run(job)
        return [pair.logits[0] for pair in job.pairs]

    yield lambda *tokens, traffic=Traffic.LIVE: asyncio.create_task(score(tokens, traffic))
    engine.gate.set()
    await scheduler.close()


async def test_an_idle_device_starts_at_once_and_batches_grow_while_it_is_busy(engine, submit):
    calls = [submit(1)]
    await eventually(lambda: engine.batches)
    calls += [submit(2, 3), submit(4, 5, 6)]
    await asyncio.sleep(0)
    engine.gate.set()
    assert await asyncio.gather(*calls) == [[1], [2, 3], [4, 5, 6]]
    assert engine.batches == [[1], [2, 3, 4, 5], [6]]


async def test_identical_pairs_in_flight_are_computed_once(engine, runner, submit):
    calls = [submit(1, 2, 2, 3, 4, 5)]
    await eventually(lambda: engine.batches)
    calls.append(submit(5, 1, 6))
    await asyncio.sleep(0)
    engine.gate.set()
    assert await asyncio.gather(*calls) == [[1, 2, 2, 3, 4, 5], [5, 1, 6]]
    assert (engine.batches, runner.pairs) == ([[1, 2, 3, 4], [5, 6]], {})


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
    bulk = submit(*range(20, 40), traffic=Traffic.BULK)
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
