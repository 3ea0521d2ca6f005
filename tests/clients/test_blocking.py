import asyncio
import os
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest

from rerankq import BlockingRerankClient, RerankqError, RerankTimeoutError
from rerankq.dev_broker import free_port
from tests.support.helpers import eventually, order
from tests.support.kafka import GatedRanker, running_worker


async def test_threads_share_one_client_and_each_gets_its_own_result(config):
    def ask_from_threads():
        with BlockingRerankClient(config=config) as client, ThreadPoolExecutor(8) as threads:
            return list(threads.map(lambda id: client.rerank("q", ["a", "b"], id=id, top_n=1), range(40)))

    async with running_worker(config, GatedRanker()):
        results = await asyncio.to_thread(ask_from_threads)
    assert [(result.id, order(result)) for result in results] == [(id, [0]) for id in range(40)]


async def test_with_no_worker_it_falls_back_or_raises_even_inside_an_event_loop(config):
    with BlockingRerankClient(config=config, timeout=0.2) as client:
        assert client.rerank("q", ["a"], deadline_ms=100).reason == "timeout"
        with pytest.raises(RerankTimeoutError):
            client.rerank("q", ["a"])
        with pytest.raises(ValueError, match="dedline_ms"):
            client.rerank("q", ["a"], dedline_ms=1)


async def test_closing_releases_a_waiting_call_and_refuses_later_ones(config):
    client = BlockingRerankClient(config=config, timeout=None)
    async with running_worker(config, ranker := GatedRanker()):
        waiting = ThreadPoolExecutor(1).submit(client.rerank, "slow", ["a"], id=1)
        await eventually(lambda: ranker.seen)
        client.close()
        ranker.gates[1].set()
    assert isinstance(waiting.exception(30), CancelledError)
    client.close()
    with pytest.raises(RuntimeError, match="closed"):
        client.rerank("q", ["a"])


def test_a_forked_process_is_told_to_make_its_own(config, monkeypatch):
    with BlockingRerankClient(config=config) as client, monkeypatch.context() as forked:
        forked.setattr(os, "getpid", lambda: -1)
        with pytest.raises(RuntimeError, match="fork"):
            client.rerank("q", ["a"])


def test_failing_to_connect_leaves_no_thread():
    with pytest.raises(RerankqError, match="cannot reach Kafka"):
        BlockingRerankClient(f"127.0.0.1:{free_port()}", require_kafka=True)
    assert "rerankq-client" not in [thread.name for thread in threading.enumerate()]
