"""Sends one record, whose fate must not depend on the others in its batch."""

import time

from aiokafka import AIOKafkaProducer
from aiokafka.errors import BrokerResponseError, MessageSizeTooLargeError, RecordListTooLargeError
from aiokafka.partitioner import DefaultPartitioner
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from rerankq.kafka.headers import Headers

# A partition takes one batch for each round trip, and aiokafka's 16 KiB would hold only a few results.
MAX_BATCH_BYTES = 256 * 2**10
STICKY_S = 0.01


def sticky_partition(key: bytes | None, partitions: list[int], available: list[int]) -> int:
    """Records with no key that leave together share a partition, and so a batch, as in Kafka's own client."""
    if key is not None or not available:
        return int(DefaultPartitioner()(key, partitions, available))
    return available[int(time.monotonic() / STICKY_S) % len(available)]


async def send(
    producer: AIOKafkaProducer,
    topic: str,
    value: bytes | None,
    key: bytes | None,
    headers: Headers,
    partition: int | None = None,
) -> bool:
    """Return once Kafka has acknowledged the record, or with False if it is too large."""
    if partition is not None and partition not in await producer.partitions_for(topic):
        partition = None
    headers = list(headers)
    try:
        try:
            await producer.send_and_wait(topic, value, key, partition, headers=headers)
        except BrokerResponseError as error:
            # Kafka refuses a whole batch for one record's fault, or for their total size.
            was_alone = (
                DefaultRecordBatchBuilder.estimate_size_in_bytes(key, value, headers) > MAX_BATCH_BYTES
            )
            if error.retriable or was_alone:
                raise
            if partition is None:
                partitions = sorted(await producer.partitions_for(topic))
                partition = sticky_partition(key, partitions, partitions)
            alone = producer.create_batch()
            alone.append(timestamp=None, key=key, value=value, headers=headers)
            alone.close()
            await (await producer.send_batch(alone, topic, partition=partition))
    except (MessageSizeTooLargeError, RecordListTooLargeError):
        return False
    return True
