"""Backpressure: limits the records and bytes in flight, and polls for no more than there is room for."""

import asyncio
from heapq import merge

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition

POLL_TIMEOUT_MS = 500


def size_of(record: ConsumerRecord) -> int:
    size = len(record.value or b"") + len(record.key or b"")
    for name, value in record.headers:
        size += len(name) + len(value or b"")
    return size


class InFlightLimiter:
    """Counts the records and bytes in flight. The last record may overshoot, so that any can start."""

    def __init__(self, max_records: int, max_bytes: int) -> None:
        self.records = 0
        self._bytes = 0
        self._max_records = max_records
        self._max_bytes = max_bytes
        self._released = asyncio.Event()

    async def room(self) -> tuple[int, int]:
        """Waits until another record may start, and returns the records and the bytes that are left."""
        while self.records >= self._max_records or self._bytes >= self._max_bytes:
            self._released.clear()
            await self._released.wait()
        return self._max_records - self.records, self._max_bytes - self._bytes

    def acquire(self, size: int) -> None:
        self.records += 1
        self._bytes += size

    def release(self, size: int) -> None:
        self.records -= 1
        self._bytes -= size
        self._released.set()


async def poll(
    consumer: AIOKafkaConsumer, max_records: int, max_bytes: int, max_record_bytes: int
) -> list[ConsumerRecord]:
    """Returns records oldest first, and each partition's in order. Waits only while it has none."""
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
