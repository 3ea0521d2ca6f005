"""The worker on a real broker. A gated ranker decides which records finish when."""

import asyncio
import contextlib
import threading

import orjson
import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import CorruptRecordException, NotEnoughReplicasError

from rerankq import Result
from rerankq.codecs import decode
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
    committed,
    create_topic,
    ids,
    produce,
    records_in,
    running_worker,
)


@pytest.fixture
def ranker(config):
    config.worker.drain_ms = 0
    return GatedRanker()


async def test_missing_topics_are_created(config):
    config.kafka.partitions = 3
    await Worker(config).create_topics()
    async with open_admin(config) as admin:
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

        async def tells_of_the_rest():
            return (await await_commit(config, 1)).items() >= {"runs": [1, 2], "held": True}.items()

        await eventually(tells_of_the_rest)
        ranker.gates[1].set()
        await await_commit(config, 4)
    assert (await await_commit(config, 4)).keys() == {"rerankq", "offset", "topic_id"}


async def test_an_offset_is_not_committed_until_its_result_is_acknowledged(config, ranker, monkeypatch):
    send, refusals = AIOKafkaProducer.send_and_wait, []

    async def refuse(*_, **__):
        refusals.append(True)
        raise NotEnoughReplicasError

    await produce(config, body(0), partition=0)
    monkeypatch.setattr(AIOKafkaProducer, "send_and_wait", refuse)
    async with running_worker(config, ranker):
        await eventually(lambda: len(refusals) >= 5)
        assert (await committed(config)).offset == 0
        monkeypatch.setattr(AIOKafkaProducer, "send_and_wait", send)
        await await_commit(config, 1)
    assert ids(await await_results(config, 1)) == [0]


async def test_the_next_worker_does_what_is_left_and_repeats_nothing(config, ranker):
    await produce(config, *(body(n, "slow" if n in (1, 4) else "quick") for n in range(7)), partition=0)
    async with running_worker(config, ranker):
        await await_results(config, 5)
    successor = GatedRanker()
    async with running_worker(config, successor):
        successor.gates[1].set()
        successor.gates[4].set()
        await await_commit(config, 7)
    assert successor.seen == [1, 4]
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


async def test_a_worker_with_no_partition_is_ready_and_takes_over(config, ranker):
    config.kafka.partitions = 1
    async with contextlib.AsyncExitStack() as spare_lives:
        async with running_worker(config, GatedRanker()) as first:
            spare = await spare_lives.enter_async_context(running_worker(config, ranker))
            assert (first.is_ready, spare.is_ready) == (True, True)
        await produce(config, body(0))
        await await_commit(config, 1)
    assert ranker.seen == [0]


@pytest.mark.parametrize("limit", [{"max_in_flight": 3}, {"max_in_flight_bytes": 3 * len(body(0, "slow"))}])
async def test_backpressure(config, ranker, limit):
    config.worker = config.worker.model_copy(update=limit)
    await produce(config, *(body(n, "slow") for n in range(10)), partition=0)
    async with running_worker(config, ranker) as worker:
        await eventually(lambda: worker.lag()[config.kafka.requests_topic] == 10)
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


@pytest.mark.parametrize(
    "part",
    [
        "consumer.fetcher.Fetcher._get_actions_per_node",
        "producer.message_accumulator.MessageAccumulator.drain_by_nodes",
    ],
)
async def test_a_worker_whose_kafka_client_has_died_ends_and_says_why(config, ranker, monkeypatch, part):
    monkeypatch.setattr(f"aiokafka.{part}", lambda *_, **__: 1 / 0)
    with pytest.raises(ExceptionGroup) as raised:
        await Worker(config).run(ranker, asyncio.Event())
    assert raised.group_contains(BrokerError, match="client has failed.*ZeroDivisionError")


async def test_lag_counts_records_in_flight_and_those_that_a_full_worker_has_not_fetched(config, ranker):
    config.worker.max_in_flight = 2
    answered = []
    await produce(config, body(0), body(1, "slow"), body(2, "slow"), partition=0, headers=[("mine", b"x")])
    async with running_worker(config, ranker, on_completed=answered.append) as worker:
        await eventually(lambda: answered and worker.in_flight == 2)
        await produce(config, body(3), body(4), partition=1)
        expected = {config.kafka.requests_topic: 4, config.kafka.bulk_requests_topic: 0}
        await eventually(lambda: worker.lag() == expected)
    [first] = answered
    assert (first.request.id, first.result.id, first.headers, first.bulk) == (0, 0, (("mine", b"x"),), False)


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
        pointers = await await_records(config, config.kafka.dlq_topic, 2)
    assert (results[0].status, results[0].warnings, len(results[0].results)) == (
        "ok",
        ["documents_omitted"],
        1,
    )
    assert results[1].error.code == "too_large"
    assert [(each.value, dict(each.headers)["rerankq.omitted"]) for each in pointers] == [(b"", b"true")] * 2


async def test_results_that_are_too_large_only_together_are_all_whole(config, ranker):
    await create_topic(config, config.kafka.results_topic, **{"max.message.bytes": "5000"})
    await produce(config, *(body(n, metadata="x" * 3000) for n in range(10)), key=b"same")
    async with running_worker(config, ranker):
        results = await await_results(config, 10)
    assert [(result.status, len(result.metadata)) for result in results] == [("ok", 3000)] * 10


async def test_a_topic_that_takes_nothing_holds_its_records_and_is_logged_once(config, ranker, caplog):
    await create_topic(config, config.kafka.results_topic, **{"max.message.bytes": "10"})
    await produce(config, *map(body, range(5)), partition=0)
    async with running_worker(config, ranker):
        await eventually(lambda: "cannot write to" in caplog.text)
        assert (await committed(config)).offset == 0
        async with open_admin(config) as admin:
            topic = ConfigResource(
                ConfigResourceType.TOPIC, config.kafka.results_topic, {"max.message.bytes": "9999"}
            )
            await admin.alter_configs([topic])
        assert ids(await await_results(config, 5)) == list(range(5))
    assert caplog.text.count("cannot write to") == 1


@pytest.mark.parametrize(
    ("reply_header", "partition"),
    [("kafka_replyTopic", b"\x00\x00\x00\x0b"), ("reply_to", b"11"), ("kafka_replyTopic", b"0011")],
)
async def test_a_result_goes_where_asked_with_its_key_and_headers(config, ranker, reply_header, partition):
    await create_topic(config, topic := f"{config.kafka.results_topic}.shop", partitions=13)
    echoed = [("kafka_correlationId", b"\x00\xff"), ("correlation_id", b"c"), ("traceparent", b"00-a-b-01")]
    routing = [(reply_header, topic.encode()), ("kafka_replyPartition", partition), ("other", b"x")]
    await produce(config, body(0), key=b"key", headers=echoed + routing)
    async with running_worker(config, ranker):
        [record] = await await_records(config, topic, 1)
    for_nest = [("kafka_nest-is-disposed", b"\x00")] if partition.isdigit() else []
    assert (record.key, record.partition, list(record.headers)) == (b"key", 11, echoed + for_nest)


async def test_a_reply_topic_that_cannot_be_used_is_refused_on_the_results_topic(config, ranker, monkeypatch):
    monkeypatch.setattr("rerankq.kafka.producer.REPLY_TOPIC_WAIT_S", 0.5)
    await create_topic(config, tiny := f"{config.kafka.results_topic}.tiny", **{"max.message.bytes": "10"})
    others = [f"{config.kafka.results_topic}.{name}" for name in ("a b", "absent")]
    topics = ["payments", config.kafka.requests_topic, others[0], tiny, others[1]]
    for number, topic in enumerate(topics):
        await produce(config, body(number), headers=[("reply_to", topic.encode()), ("correlation_id", b"c")])
    async with running_worker(config, ranker):
        records = await await_records(config, config.kafka.results_topic, len(topics))
    assert {Result.model_validate_json(record.value).error.code for record in records} == {
        "reply_topic_refused"
    }
    assert all(list(record.headers) == [("correlation_id", b"c")] for record in records)
    assert ranker.seen == [3]


async def test_a_small_record_is_answered_while_a_huge_one_is_being_decoded(config, ranker, monkeypatch):
    may_finish = threading.Event()

    def decode_huge_ones_slowly(raw, *arguments):
        assert len(raw) < 2**20 or may_finish.wait(20)
        return decode(raw, *arguments)

    monkeypatch.setattr("rerankq.kafka.handler.decode", decode_huge_ones_slowly)
    await produce(config, body("huge", documents=["x" * 2**20]), body("small"), partition=0)
    async with running_worker(config, ranker):
        assert ids(await await_results(config, 1)) == ["small"]
        may_finish.set()
        await await_results(config, 2)
