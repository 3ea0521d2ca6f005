"""Polls a consumer for as many records as there is room for."""

from heapq import merge

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition

from rerankq.kafka.consuming.budget import size_of

POLL_TIMEOUT_MS = 500


async def fetch(
    consumer: AIOKafkaConsumer, max_records: int, max_bytes: int, max_record_bytes: int
) -> list[ConsumerRecord]:
    """Oldest first, and each partition's records in their order. Waits only while it has none."""
    fetched: dict[TopicPartition, list[ConsumerRecord]] = {}
    while max_records > 0 and max_bytes > 0:
        # aiokafka limits only compressed bytes, so it is asked for no more than are sure to fit.
        most = min(max_records, max_bytes // max_record_bytes or 1)
        polled = await consumer.getmany(timeout_ms=0 if fetched else POLL_TIMEOUT_MS, max_records=most)
        for partition, records in polled.items():
            fetched.setdefault(partition, []).extend(records)
            max_records -= len(records)
            max_bytes -= sum(map(size_of, records))
        if sum(map(len, polled.values())) < most:
            break
    return list(merge(*fetched.values(), key=lambda record: record.timestamp or 0))
