"""Work in flight while workers join and leave, on a real broker."""

import asyncio
import contextlib
import signal

import pytest

from rerankq_client.connection import open_consumer
from tests.support.commands import started
from tests.support.helpers import eventually
from tests.support.kafka import GatedRanker, await_commit, await_results, body, ids, produce, running_worker

SLOW_IDS = ["slow-0", "slow-1"]


@pytest.fixture
async def busy_ranker(config, monkeypatch):
    """Holds a slow request in each of two partitions, once a worker has it."""
    monkeypatch.setattr("rerankq.kafka.assignment.BUSY_AFTER_S", 0, raising=False)
    config.worker.drain_ms = 20_000
    for partition, id in enumerate(SLOW_IDS):
        await produce(config, body(id, "slow"), partition=partition)
    return GatedRanker()


def release(ranker):
    for id in SLOW_IDS:
        ranker.gates[id].set()


async def test_slow_requests_are_ranked_once_while_workers_come_and_go(config, busy_ranker):
    visitor = GatedRanker()
    async with running_worker(config, busy_ranker):
        await eventually(lambda: len(busy_ranker.seen) == 2)
        for number in range(2):
            async with running_worker(config, visitor):
                await produce(config, body(f"deferred-{number}"), partition=number)
        release(busy_ranker)
        results = await await_results(config, 4)
    assert ids(results) == sorted(busy_ranker.seen) == ["deferred-0", "deferred-1", *SLOW_IDS]
    assert visitor.seen == []


async def test_a_draining_partition_serves_deadlines_and_then_moves_with_the_rest(config, busy_ranker):
    async with running_worker(config, busy_ranker):
        await eventually(lambda: len(busy_ranker.seen) == 2)
        async with running_worker(config, joiner := GatedRanker()):
            for partition in 0, 1:
                requests = body(f"patient-{partition}"), body(f"urgent-{partition}", deadline_ms=5000)
                await produce(config, *requests, partition=partition)
            await await_results(config, 3, seconds=10)
            assert joiner.seen == []
            release(busy_ranker)
            results = await await_results(config, 6)
    assert joiner.seen in (["patient-0"], ["patient-1"])
    assert ids(results) == sorted(busy_ranker.seen + joiner.seen)


async def test_a_stopping_worker_finishes_through_a_rebalance_and_gives_up_idle_partitions(config):
    config.worker.drain_ms = 20_000
    await produce(config, body("slow", "slow"), partition=0)
    async with contextlib.AsyncExitStack() as first_lives:
        await first_lives.enter_async_context(running_worker(config, first := GatedRanker()))
        await eventually(lambda: first.seen)
        stopping = asyncio.create_task(first_lives.aclose())
        async with running_worker(config, successor := GatedRanker()):
            await produce(config, body("idle"), partition=1)
            await await_results(config, 1, seconds=10)
            assert not stopping.done()
            first.gates["slow"].set()
            await stopping
            await await_commit(config, 1)
    assert (first.seen, successor.seen) == (["slow"], ["idle"])


@pytest.mark.parametrize("old_member_leads", [True, False])
async def test_a_member_with_the_first_releases_assignor_shares_the_group(config, old_member_leads):
    await produce(config)
    async with contextlib.AsyncExitStack() as members:
        if not old_member_leads:
            await members.enter_async_context(running_worker(config, ranker := GatedRanker()))
        options = {"group_id": config.kafka.group_id, "heartbeat_interval_ms": 100}
        old = await members.enter_async_context(open_consumer(config, **options))
        old.subscribe([config.kafka.requests_topic])
        await eventually(old.assignment)
        if old_member_leads:
            await members.enter_async_context(running_worker(config, ranker := GatedRanker()))
        for partition in 0, 1:
            await produce(config, body(partition), partition=partition)
        [result] = await await_results(config, 1)
        assert {result.id, (await old.getone()).partition} == {0, 1}
    assert ranker.seen.count(result.id) == 1


async def test_a_drain_among_many_mixed_requests_repeats_nothing(config):
    config.worker.drain_ms, count = 20_000, 2400
    await produce(config, body(-1, "slow"), partition=0)
    async with contextlib.AsyncExitStack() as first_lives:
        await first_lives.enter_async_context(running_worker(config, first := GatedRanker()))
        await eventually(lambda: first.seen)
        stopping = asyncio.create_task(first_lives.aclose())
        await produce(
            config, *(body(n, deadline_ms=5000 if n % 2 else None) for n in range(count)), partition=0
        )
        await eventually(lambda: len(first.seen) > 100)
        await asyncio.sleep(0.5)
        first.gates[-1].set()
        await stopping
    async with running_worker(config, second := GatedRanker()):
        await await_commit(config, count + 1)
    assert sorted(first.seen + second.seen) == list(range(-1, count))


async def test_a_second_interrupt_does_not_wait_for_the_drain(config, server):
    server.script = lambda _: None
    await produce(config, body(0))
    settings = {"models": {"judge": server.settings()}, "worker": {"drain_ms": 600_000}}
    async with started("serve", config=config, settings=settings) as serve:
        await eventually(lambda: server.in_flight)
        serve.send_signal(signal.SIGINT)
        await asyncio.sleep(0.5)
        assert serve.returncode is None
        serve.send_signal(signal.SIGINT)
        assert await asyncio.wait_for(serve.wait(), 10) == 130
