"""What operators do to topics under a running worker, on a real broker."""

import asyncio
import time

import pytest
from aiokafka import TopicPartition
from aiokafka.admin import NewPartitions, RecordsToDelete

from rerankq import RerankClient
from rerankq.kafka.worker import Worker
from rerankq_client.connection import open_admin
from rerankq_client.errors import BrokerError
from tests.support.helpers import eventually
from tests.support.kafka import (
    GatedRanker,
    await_commit,
    await_records,
    await_results,
    body,
    commit,
    committed,
    create_topic,
    delete_topic,
    ids,
    list_topics,
    produce,
    running_worker,
)


async def test_a_recreated_requests_topic_is_read_from_its_start(config, proxied, proxy, caplog):
    topic, ranker = config.kafka.requests_topic, GatedRanker()
    await produce(config, *map(body, range(200)), body(200, "slow"), partition=0)
    async with running_worker(proxied, ranker):
        await await_commit(config, 200)
        # The worker does not see the topic while it is missing, or shorter than the old one.
        proxy.is_flowing.clear()
        await delete_topic(config, topic)
        await create_topic(config, topic)
        await produce(config, *map(body, range(201, 481)), partition=0)
        proxy.is_flowing.set()
        await eventually(lambda: 201 in ranker.seen, 20)
        ranker.gates[200].set()
        await await_commit(config, 280)
        assert set(ids(await await_results(config, 481))) == set(range(481))
    assert "the topic was deleted" in caplog.text


async def test_a_topic_that_comes_back_smaller_is_read_and_a_stop_waits_for_the_old_ones_requests(
    config, proxied, proxy
):
    topic, ranker = config.kafka.requests_topic, GatedRanker()
    proxied.worker.drain_ms = 20_000
    await produce(config, body(0), body(1, "slow"), partition=0)
    async with running_worker(proxied, ranker):
        await await_commit(config, 1)
        proxy.is_flowing.clear()
        await delete_topic(config, topic)
        await create_topic(config, topic, partitions=1)
        await produce(config, body(2))
        proxy.is_flowing.set()
        await await_results(config, 2, seconds=20)
        asyncio.get_running_loop().call_later(0.5, ranker.gates[1].set)
    assert ids(await await_results(config, 3, seconds=5)) == [0, 1, 2]


async def test_a_commit_that_was_meant_for_an_earlier_topic_skips_nothing(config):
    topic = config.kafka.requests_topic
    await produce(config, body(0), partition=0)
    async with running_worker(config, GatedRanker()):
        await await_commit(config, 1)
    old_commit = await committed(config)
    await delete_topic(config, topic)
    await produce(config, body(1), body(2), partition=0)
    await commit(config, topic, old_commit)
    async with running_worker(config, ranker := GatedRanker()):
        await await_commit(config, 2)
    assert ranker.seen == [1, 2]


async def test_a_commit_beyond_the_end_starts_the_partition_again_and_is_logged(config, caplog):
    await produce(config, body(0), body(1), partition=0)
    await commit(config, config.kafka.requests_topic, 50)
    async with running_worker(config, ranker := GatedRanker()):
        await await_commit(config, 2)
    assert ranker.seen == [0, 1]
    assert "lost its last records" in caplog.text


async def test_added_partitions_are_read(config):
    async with running_worker(config, GatedRanker()), open_admin(config) as admin:
        await admin.create_partitions({config.kafka.requests_topic: NewPartitions(3)})
        await asyncio.sleep(0.2)
        await produce(config, body(0), partition=2)
        assert ids(await await_results(config, 1, seconds=20)) == [0]


@pytest.mark.parametrize("is_new_group", [False, True])
async def test_requests_that_retention_removed_unread_are_logged(config, caplog, is_new_group):
    if not is_new_group:
        async with running_worker(config, GatedRanker()):
            pass
    await produce(config, *map(body, range(5)), partition=0)
    async with open_admin(config) as admin:
        await admin.delete_records({TopicPartition(config.kafka.requests_topic, 0): RecordsToDelete(3)})
    async with running_worker(config, ranker := GatedRanker()):
        await await_commit(config, 5)
    assert ranker.seen == [3, 4]
    counts = [line.count for line in caplog.records if "retention removed" in line.message]
    assert counts == ([] if is_new_group else [3])


async def test_compacted_output_topics_get_a_key_for_each_record_that_has_none(config):
    kafka = config.kafka
    for topic in kafka.results_topic, kafka.dlq_topic:
        await create_topic(config, topic, **{"cleanup.policy": "compact"})
    await produce(config, body(0), b"not json", partition=0)
    await produce(config, body(2), key=b"mine", partition=0)
    async with running_worker(config, GatedRanker()):
        results = await await_records(config, kafka.results_topic, 3, seconds=20)
        [letter] = await await_records(config, kafka.dlq_topic, 1)
    sources = [f"{kafka.requests_topic}:0:{offset}".encode() for offset in (0, 1)]
    assert {record.key for record in results} == {*sources, b"mine"}
    assert (letter.key, letter.value) == (sources[1], b"not json")


async def test_a_client_follows_a_results_topic_that_comes_back_with_fewer_partitions(config, monkeypatch):
    config.kafka.partitions = 4
    monkeypatch.setattr("random.choice", max)
    ranker = GatedRanker()
    async with running_worker(config, ranker), RerankClient(config=config, timeout=20) as client:
        await client.rerank("q", ["a"], id="before")
        during = asyncio.create_task(client.rerank("slow", ["a"], id="during"))
        await eventually(lambda: "during" in ranker.seen)
        await delete_topic(config, config.kafka.results_topic)
        await create_topic(config, config.kafka.results_topic, partitions=2)
        ranker.gates["during"].set()
        results = [await during, await client.rerank("q", ["a"], id="after")]
    assert [result.status for result in results] == ["ok", "ok"]


async def test_a_deleted_reply_topic_is_refused_forgotten_and_not_created_again(
    config, proxied, proxy, monkeypatch
):
    monkeypatch.setattr("rerankq.kafka.producer.REPLY_TOPIC_WAIT_S", 0.1)
    await create_topic(config, topic := f"{config.kafka.results_topic}.gone")
    await produce(config, body(0), body(1, "slow"), headers=[("reply_to", topic.encode())])
    async with running_worker(proxied, ranker := GatedRanker()):
        await await_records(config, topic, 1)
        await delete_topic(config, topic)
        ranker.gates[1].set()
        [result] = await await_results(config, 1, seconds=20)
        assert (result.id, result.error.code) == (1, "reply_topic_refused")
        assert topic not in await list_topics(config)
        monkeypatch.setattr("rerankq_client.aiokafka_compat.network.TOPIC_IDLE_S", 1.5)

        def producers_last_request():
            return [each for each in proxy.metadata_requests if config.kafka.dlq_topic.encode() in each][-1]

        assert topic.encode() in producers_last_request()
        await eventually(lambda: topic.encode() not in producers_last_request())


async def test_a_topic_that_stays_deleted_is_logged_and_created_again(config, monkeypatch, caplog):
    monkeypatch.setattr("rerankq.kafka.worker.RECREATE_AFTER_S", 0, raising=False)
    async with running_worker(config, GatedRanker()):
        await delete_topic(config, config.kafka.dlq_topic)

        async def is_back():
            return config.kafka.dlq_topic in await list_topics(config)

        await eventually(is_back, 20)
    assert "a topic is missing" in caplog.text


async def test_a_producers_slow_clock_costs_no_deadline_but_a_real_wait_counts(config):
    config.worker.max_in_flight, config.worker.drain_ms = 1, 0
    await create_topic(config, config.kafka.requests_topic, **{"message.timestamp.type": "CreateTime"})
    async with running_worker(config, ranker := GatedRanker()):
        await asyncio.sleep(0.5)
        sent_at = time.time()
        await produce(config, body(0, "slow"), body(1), partition=0, timestamp_ms=int(1000 * (sent_at - 60)))
        await asyncio.sleep(1)
        released_at = time.time()
        ranker.gates[0].set()
        await await_results(config, 2)
    assert sent_at - 10 < ranker.sent_at[0] <= ranker.sent_at[1] + 0.1 < released_at


async def test_topics_are_made_smaller_if_the_cluster_refuses_their_size(config, caplog):
    config.limits.max_message_bytes = 2**32
    await Worker(config).create_topics()
    assert config.kafka.dlq_topic in await list_topics(config)
    [line, *_] = [line for line in caplog.records if "smaller records" in line.message]
    assert (line.max_bytes, "max.message.bytes" in line.reason) == (8 * 2**20, True)


async def test_a_topic_that_cannot_be_created_has_the_brokers_reason(config):
    await create_topic(config, config.kafka.dlq_topic.replace(".", "_"))
    with pytest.raises(BrokerError, match="collides with existing topic"):
        await Worker(config).create_topics()
