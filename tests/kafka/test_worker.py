"""The worker on a real broker. A gated ranker decides which records finish when."""

import asyncio

import orjson
import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import CorruptRecordException, NotEnoughReplicasError, NotLeaderForPartitionError
from aiokafka.producer import message_accumulator, producer
from aiokafka.record import default_records

from rerankq import Result
from rerankq.kafka import cluster, publisher
from rerankq.kafka.worker import Worker
from tests.support.helpers import eventually
from tests.support.kafka import (
    GatedRanker,
    await_commit,
    await_records,
    await_results,
    body,
    committed,
    produce,
    records_in,
    running_worker,
)


@pytest.fixture
def ranker(config):
    config.worker.drain_ms = 0
    return GatedRanker()


def ids(results):
    return sorted(result.id for result in results)


async def create_topic(config, name, **settings):
    async with cluster.admin(config) as admin:
        await admin.create_topics([NewTopic(name, 2, 1, topic_configs=settings)])


async def test_missing_topics_are_created(config):
    config.kafka.partitions = 3
    await Worker(config).create_topics()
    async with cluster.admin(config) as admin:
        names = [name for name in await admin.list_topics() if name.startswith(config.kafka.group_id)]
        assert [len(topic["partitions"]) for topic in await admin.describe_topics(names)] == [3] * 5
        [reply] = await admin.describe_configs(
            [ConfigResource(ConfigResourceType.TOPIC, config.kafka.requests_topic)]
        )
    assert ("message.timestamp.type", "LogAppendTime") in [entry[:2] for entry in reply.resources[0][4]]


async def test_records_finish_out_of_order_and_the_commit_waits_for_the_slowest(config, ranker):
    await produce(config, body(0), body(1, "slow"), body(2), body(3), partition=0)
    async with running_worker(config, ranker):
        assert ids(await await_results(config, 3)) == [0, 2, 3]
        await await_commit(config, 1, '{"rerankq":1,"offset":1,"runs":[1,2]}')
        ranker.gates[1].set()
        await await_commit(config, 4, "")


async def test_an_offset_is_not_committed_until_its_result_is_acknowledged(config, ranker, monkeypatch):
    send, refusals = AIOKafkaProducer.send_and_wait, []

    async def refuse(*_, **__):
        refusals.append(True)
        raise NotEnoughReplicasError

    await produce(config, body(0), partition=0)
    monkeypatch.setattr(AIOKafkaProducer, "send_and_wait", refuse)
    async with running_worker(config, ranker):
        await eventually(lambda: len(refusals) >= 5)
        await await_commit(config, 0)
        monkeypatch.setattr(AIOKafkaProducer, "send_and_wait", send)
        await await_commit(config, 1)
    assert ids(await await_results(config, 1)) == [0]


async def test_the_next_worker_does_what_is_left_and_repeats_nothing(config, ranker):
    await produce(config, *(body(n, "slow" if n in (1, 4) else "quick") for n in range(7)), partition=0)
    async with running_worker(config, ranker):
        await await_results(config, 5)
    heir = GatedRanker()
    async with running_worker(config, heir):
        heir.gates[1].set()
        heir.gates[4].set()
        await await_commit(config, 7)
    assert heir.seen == [1, 4]
    assert ids(await await_results(config, 7)) == list(range(7))


async def test_stopping_lets_work_in_flight_finish(config, ranker):
    config.worker.drain_ms = 20_000
    await produce(config, body(0, "slow"), partition=0)
    async with running_worker(config, ranker):
        await eventually(lambda: ranker.seen)
        asyncio.get_running_loop().call_later(2, ranker.gates[0].set)
    assert (await committed(config)).offset == 1


async def test_a_rebalance_hands_unfinished_records_over_and_repeats_no_result(config, ranker):
    for partition in 0, 1:
        await produce(
            config, body(f"{partition}-slow", "slow"), body(f"{partition}-quick"), partition=partition
        )
    joiner = GatedRanker()
    joiner.gates = ranker.gates
    async with running_worker(config, ranker):
        await await_results(config, 2)
        async with running_worker(config, joiner):
            await eventually(lambda: joiner.seen)
            for partition in 0, 1:
                ranker.gates[f"{partition}-slow"].set()
            await await_results(config, 4)
    assert all(id.endswith("slow") for id in joiner.seen)
    assert ids(await await_results(config, 4)) == ["0-quick", "0-slow", "1-quick", "1-slow"]


@pytest.mark.parametrize("limit", [{"max_in_flight": 3}, {"max_in_flight_bytes": 3 * len(body(0, "slow"))}])
async def test_backpressure(config, ranker, limit):
    config.worker = config.worker.model_copy(update=limit)
    await produce(config, *(body(n, "slow") for n in range(10)), partition=0)
    async with running_worker(config, ranker):
        await await_commit(config, 0)
        assert ranker.seen == [0, 1, 2]
        for n in range(10):
            ranker.gates[n].set()
        await await_commit(config, 10)


async def test_a_bulk_backlog_has_a_budget_and_a_results_topic_of_its_own(config, ranker):
    config.worker.max_bulk_in_flight = 2
    await produce(
        config, *(body(n, "slow") for n in range(9)), topic=config.kafka.bulk_requests_topic, partition=0
    )
    async with running_worker(config, ranker):
        await produce(config, body(100))
        assert ids(await await_results(config, 1)) == [100]
        assert set(ranker.seen) == {0, 1, 100}
        ranker.gates[0].set()
        [record] = await await_records(config, config.kafka.bulk_results_topic, 1)
    assert orjson.loads(record.value)["id"] == 0


async def test_records_dropped_by_a_failed_poll_are_fetched_again(config, ranker, monkeypatch):
    getmany = AIOKafkaConsumer.getmany

    async def fail_once(consumer, **options):
        if await getmany(consumer, **options):
            monkeypatch.undo()
            raise CorruptRecordException
        return {}

    monkeypatch.setattr(AIOKafkaConsumer, "getmany", fail_once)
    async with running_worker(config, ranker):
        await produce(config, body(0), body(1))
        assert ids(await await_results(config, 2)) == [0, 1]


async def test_a_partition_that_cannot_be_decoded_holds_up_no_other_and_is_not_committed(
    config, ranker, caplog, monkeypatch
):
    class NotUtf8(str):
        def encode(self, *_):
            return b"\xff"

    # The compiled batch builder would not call that method.
    monkeypatch.setattr(
        message_accumulator, "DefaultRecordBatchBuilder", default_records._DefaultRecordBatchBuilderPy
    )
    monkeypatch.setattr(producer, "DefaultRecordBatchBuilder", default_records._DefaultRecordBatchBuilderPy)
    await produce(config, body(0), partition=0, headers=[(NotUtf8("x"), b"")])
    await produce(config, body(1), body(2), partition=1)
    async with running_worker(config, ranker):
        await eventually(lambda: "its partition waits" in caplog.text)
        await produce(config, body(3), partition=1)
        assert ids(await await_results(config, 3)) == [1, 2, 3]
    assert await committed(config) is None


async def test_a_reply_topic_that_vanishes_does_not_hold_its_record_for_ever(config, ranker, monkeypatch):
    await create_topic(config, topic := f"{config.kafka.results_topic}.gone")
    send, list_topics = AIOKafkaProducer.send_and_wait, AIOKafkaAdminClient.list_topics

    async def send_elsewhere(sender, to, *arguments, **options):
        if to == topic:
            raise NotLeaderForPartitionError
        return await send(sender, to, *arguments, **options)

    async def list_others(admin):
        return [name for name in await list_topics(admin) if name != topic]

    # Injected, since this broker would create the topic again.
    monkeypatch.setattr(AIOKafkaProducer, "send_and_wait", send_elsewhere)
    monkeypatch.setattr(AIOKafkaAdminClient, "list_topics", list_others)
    await produce(config, body(0), headers=[("reply_to", topic.encode())])
    async with running_worker(config, ranker):
        [result] = await await_results(config, 1)
    assert result.error.code == "reply_topic_refused"


@pytest.mark.parametrize("value", [b"\xff not json", None, b'{"id": 5, "query": "q"}'])
async def test_an_unusable_record_gets_an_error_and_a_dead_letter(config, ranker, value):
    await produce(config, value, body(1), key=b"k", partition=0, headers=[("mine", b"\x00")])
    async with running_worker(config, ranker):
        await await_commit(config, 2)
    [error] = [result for result in await await_results(config, 2) if result.error]
    [letter] = await records_in(config, config.kafka.dlq_topic)
    source = f"{config.kafka.requests_topic}:0:0"
    assert error.id == (5 if error.error.code == "invalid_request" else source)
    assert (letter.key, letter.value) == (b"k", value)
    assert dict(letter.headers) == {
        "mine": b"\x00",
        "rerankq.error.code": error.error.code.encode(),
        "rerankq.error.message": error.error.message.encode(),
        "rerankq.source": source.encode(),
    }


async def test_what_a_topic_will_not_take_is_made_smaller(config, ranker):
    for topic in config.kafka.results_topic, config.kafka.dlq_topic:
        await create_topic(config, topic, **{"max.message.bytes": "20000"})
    large = "x" * 30_000
    await produce(
        config, body(0, documents=[large], return_documents=True), body(1, metadata=large), body(2, x=large)
    )
    async with running_worker(config, ranker):
        results = {result.id: result for result in await await_results(config, 3)}
        [pointer] = await await_records(config, config.kafka.dlq_topic, 1)
    assert (results[0].status, results[0].warnings, len(results[0].results)) == (
        "ok",
        ["documents_omitted"],
        1,
    )
    assert results[1].error.code == "too_large"
    assert (pointer.value, dict(pointer.headers)["rerankq.omitted"]) == (b"", b"true")


@pytest.mark.parametrize("reply_header", ["kafka_replyTopic", "reply_to"])
async def test_a_result_goes_where_asked_with_its_key_and_headers(config, ranker, reply_header):
    await create_topic(config, topic := f"{config.kafka.results_topic}.shop")
    echoed = [("kafka_correlationId", b"\x00\xff"), ("correlation_id", b"c"), ("traceparent", b"00-a-b-01")]
    routing = [(reply_header, topic.encode()), ("kafka_replyPartition", b"\x00\x00\x00\x01"), ("other", b"x")]
    await produce(config, body(0), key=b"key", headers=echoed + routing)
    async with running_worker(config, ranker):
        [record] = await await_records(config, topic, 1)
    assert (record.key, record.partition, list(record.headers)) == (b"key", 1, echoed)


async def test_a_reply_topic_that_cannot_be_used_is_refused_on_the_results_topic(config, ranker, monkeypatch):
    monkeypatch.setattr(publisher, "REPLY_TOPIC_WAIT_S", 0.5)
    # A compacted topic takes no record without a key.
    await create_topic(
        config, compacted := f"{config.kafka.results_topic}.kv", **{"cleanup.policy": "compact"}
    )
    topics = ["payments", config.kafka.requests_topic, f"{config.kafka.results_topic}.a b", compacted]
    for number, topic in enumerate(topics):
        await produce(config, body(number), headers=[("reply_to", topic.encode()), ("correlation_id", b"c")])
    async with running_worker(config, ranker):
        records = await await_records(config, config.kafka.results_topic, len(topics))
    assert {Result.model_validate_json(record.value).error.code for record in records} == {
        "reply_topic_refused"
    }
    assert all(list(record.headers) == [("correlation_id", b"c")] for record in records)
    assert ranker.seen == [3]
