"""An application's client while Kafka is down: a real broker behind a proxy."""

import asyncio
import logging

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaConnectionError

from rerankq import BlockingRerankClient, RerankClient, RerankTimeoutError
from rerankq.dev_broker import HOST, free_port
from tests.support.helpers import eventually, order
from tests.support.kafka import GatedRanker, running_worker

AN_HOUR_MS = 3_600_000


def warnings_in(caplog):
    return [line.getMessage() for line in caplog.records if line.levelno >= logging.WARNING]


async def rerank_at_once(client):
    return await asyncio.wait_for(client.rerank("q", ["a", "b"], deadline_ms=AN_HOUR_MS), 10)


async def test_a_client_starts_without_kafka_falls_back_at_once_and_then_connects(
    config, proxied, proxy, caplog
):
    await proxy.stop()
    async with running_worker(config, GatedRanker()), RerankClient(config=proxied) as client:
        result = await rerank_at_once(client)
        assert (result.status, result.reason, order(result)) == ("fallback", "timeout", [0, 1])
        patient = asyncio.create_task(client.rerank("q", ["a"]))
        await asyncio.sleep(1.2)
        await proxy.start()
        assert [(await patient).status, (await rerank_at_once(client)).status] == ["ok", "ok"]
    [line] = warnings_in(caplog)
    assert f"cannot reach Kafka at {proxy.bootstrap_servers}" in line


async def test_an_outage_and_a_move_cost_one_line_and_no_waiting(config, proxied, proxy, caplog):
    async with running_worker(config, GatedRanker()), RerankClient(config=proxied) as client:
        assert (await rerank_at_once(client)).status == "ok"
        await proxy.stop()
        await eventually(lambda: warnings_in(caplog), 10)
        assert (await rerank_at_once(client)).status == "fallback"
        await asyncio.sleep(1)
        await proxy.move()
        assert (await client.rerank("q", ["a"])).status == "ok"
    [line] = warnings_in(caplog)
    assert "cannot reach Kafka" in line


async def test_a_silent_broker_does_not_hold_up_the_start(proxied, proxy, monkeypatch):
    monkeypatch.setattr("rerankq_client.client.CONNECT_WAIT_S", 0.1)
    proxy.is_flowing.clear()
    async with RerankClient(config=proxied) as client:
        assert (await rerank_at_once(client)).status == "fallback"


def test_a_call_with_no_deadline_names_the_outage():
    with (
        BlockingRerankClient(servers := f"{HOST}:{free_port()}", timeout=0.1) as client,
        pytest.raises(RerankTimeoutError, match=f"cannot reach Kafka at {servers}"),
    ):
        client.rerank("q", ["a"])


async def test_the_applications_own_kafka_clients_still_log(caplog):
    caplog.set_level(logging.WARNING, "aiokafka")
    servers = f"{HOST}:{free_port()}"
    async with RerankClient(servers):
        own = AIOKafkaProducer(bootstrap_servers=servers)
        with pytest.raises(KafkaConnectionError):
            await own.start()
        await own.stop()
    assert [line.name for line in caplog.records] == ["rerankq", "aiokafka"]


async def test_a_client_whose_consumer_has_died_says_why_and_connects_anew(config, monkeypatch, caplog):
    async with RerankClient(config=config) as client:
        with monkeypatch.context() as broken:
            broken.setattr("aiokafka.consumer.fetcher.Fetcher._get_actions_per_node", lambda *_: 1 / 0)
            await eventually(lambda: "ZeroDivisionError" in caplog.text)
        async with running_worker(config, GatedRanker()):

            async def is_answered():
                return (await client.rerank("q", ["a"], deadline_ms=5000)).status == "ok"

            await eventually(is_answered)
