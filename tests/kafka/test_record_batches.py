"""Record batches that aiokafka alone would stop at, or drown in."""

import pytest
from aiokafka import TopicPartition
from aiokafka.consumer import fetcher
from aiokafka.producer import message_accumulator
from aiokafka.record.default_records import (
    DefaultRecordBase,
    DefaultRecordBatchBuilder,
    _DefaultRecordBatchBuilderPy,
)
from aiokafka.record.memory_records import MemoryRecords
from confluent_kafka import Producer
from hypothesis import given, settings
from hypothesis import strategies as st

from rerankq import Result
from rerankq.kafka.backpressure import poll, size_of
from rerankq.kafka.record_batches import FetchedBatches, UnreadableValue
from rerankq.kafka.worker import Worker
from rerankq_client.aiokafka_compat.records import reading_batches_with
from rerankq_client.connection import open_consumer, open_producer
from tests.support.helpers import eventually
from tests.support.kafka import (
    GatedRanker,
    await_commit,
    await_results,
    body,
    produce,
    records_in,
    running_worker,
)

# The bytes before these are the broker's own, and the checksum does not cover them.
CHECKED_FROM = DefaultRecordBase.CRC_OFFSET


def batch_of(offsets, codec=0):
    builder = DefaultRecordBatchBuilder(2, codec, 0, -1, -1, -1, 2**20)
    for delta, offset in enumerate(offsets):
        builder.append(delta, 1000, b"key", body(offset), [("name", b"value")])
    return bytearray(offsets[0].to_bytes(8) + builder.build()[8:])


def read(data):
    partition = TopicPartition("topic", 0)
    found = FetchedBatches(bytes(data), 2**20)
    return list(fetcher.PartitionRecords(partition, found, [], 0, None, None, True, fetcher.READ_COMMITTED))


@settings(max_examples=500)
@given(st.integers(0, 4), st.integers(0), st.integers(1, 255))
def test_whichever_byte_is_damaged_each_record_is_reported_and_the_next_batch_is_read(codec, at, flipped):
    damaged = batch_of([0, 1, 2], codec)
    damaged[CHECKED_FROM + at % (len(damaged) - CHECKED_FROM)] ^= flipped
    records = read(damaged + batch_of([3, 4], codec) + batch_of([5], codec)[:-1])
    assert [record.offset for record in records] == [0, 1, 2, 3, 4]
    assert [isinstance(record.value, UnreadableValue) for record in records] == [True] * 3 + [False] * 2
    assert records[3].value == body(3)


@pytest.mark.parametrize("length", [b"\xfe\xff\xff\xff\xff\x1f", b"\xfe" + b"\xff" * 8 + b"\x01"])
def test_a_damaged_length_that_points_far_past_the_batch_is_only_an_error(length):
    damaged = batch_of([0, 1])
    at = damaged.index(b"key") - 1
    damaged[at : at + len(length)] = length
    assert [isinstance(record.value, UnreadableValue) for record in read(damaged + batch_of([2]))] == [
        True,
        True,
        False,
    ]


def test_other_consumers_in_a_workers_process_are_left_alone():
    with reading_batches_with(lambda data: FetchedBatches(data, 2**20)):
        assert isinstance(fetcher.MemoryRecords(b""), FetchedBatches)
    assert isinstance(fetcher.MemoryRecords(b""), MemoryRecords)


async def test_a_header_name_that_is_not_utf8_spoils_nothing(config, monkeypatch):
    class NotUtf8(str):
        def encode(self, *_):
            return b"\xff"

    await Worker(config).create_topics()
    # The compiled batch builder would not call that method.
    monkeypatch.setattr(message_accumulator, "DefaultRecordBatchBuilder", _DefaultRecordBatchBuilderPy)
    async with open_producer(config) as producer:
        batch = producer.create_batch()
        for number, name in enumerate(["fine", NotUtf8("x"), "fine"]):
            headers = [(name, b""), ("correlation_id", bytes([number]))]
            batch.append(timestamp=None, key=None, value=body(number), headers=headers)
        await (await producer.send_batch(batch, config.kafka.requests_topic, partition=0))
    monkeypatch.undo()
    async with running_worker(config, GatedRanker()):
        await await_commit(config, 3)
    records = await records_in(config, config.kafka.results_topic)
    results = {record.headers[0][1][0]: Result.model_validate_json(record.value) for record in records}
    assert {n: (result.id, result.status) for n, result in results.items()} == {
        n: (n, "ok") for n in range(3)
    }


async def test_a_record_damaged_on_the_brokers_disk_gets_an_error_and_a_dead_letter(config, tmp_path_factory):
    await produce(config, body(0, "intact"), partition=0, headers=[("correlation_id", b"c")])
    await produce(config, body(1), partition=0)
    [segment] = tmp_path_factory.getbasetemp().glob(f"kafka0/data/{config.kafka.requests_topic}-0/*.log")
    with segment.open("r+b") as file:
        file.seek(file.read().index(b"intact"))
        file.write(b"rotten")
    async with running_worker(config, GatedRanker()):
        await await_commit(config, 2)
    results = {result.id: result for result in await await_results(config, 2)}
    assert (results[0].error.code, results[1].status) == ("invalid_json", "ok")
    assert "fails its checksum" in results[0].error.message
    [letter] = await records_in(config, config.kafka.dlq_topic)
    assert (letter.value, letter.headers[0]) == (body(0, "rotten"), ("correlation_id", b"c"))


async def compressed(config, codec, values):
    await Worker(config).create_topics()
    settings = {"compression.type": codec, "message.max.bytes": 10**8, "batch.num.messages": 1}
    producer = Producer({"bootstrap.servers": config.kafka.bootstrap_servers, **settings})
    for value in values:
        producer.produce(config.kafka.requests_topic, value, partition=0)
    assert producer.flush(30) == 0


async def test_a_batch_that_unpacks_past_the_limit_is_refused_and_the_next_is_ranked(config):
    config.worker.max_in_flight_bytes = config.limits.max_message_bytes = 2**20
    for codec in "gzip", "lz4", "zstd":
        await compressed(config, codec, [body(0, metadata="x" * 3 * 2**20), body(codec, metadata="x" * 999)])
    async with running_worker(config, GatedRanker()):
        results = await await_results(config, 6)
    assert sorted(result.id for result in results if not result.error) == ["gzip", "lz4", "zstd"]
    assert all("unpacks to more than" in result.error.message for result in results if result.error)


async def test_a_fetch_is_bounded_in_unpacked_bytes(config):
    await compressed(config, "zstd", [b"x" * 2**20] * 30)
    async with open_consumer(config) as consumer:
        consumer.assign([TopicPartition(config.kafka.requests_topic, 0)])
        records = await eventually(lambda: poll(consumer, 512, 5 * 2**20, max_record_bytes=2 * 2**20))
    assert sum(map(size_of, records)) == 5 * 2**20
