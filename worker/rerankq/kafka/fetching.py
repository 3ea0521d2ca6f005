"""Polls a consumer so that a failed poll loses no record, and one bad partition holds up no other."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from heapq import merge

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.errors import KafkaError

from rerankq.logs import log

POLL_TIMEOUT_MS = 1000
SUSPECT_TIMEOUT_MS = 250
RETRY_S = 0.2
SET_ASIDE_S = 30


class Fetcher:
    def __init__(
        self, consumer: AIOKafkaConsumer, next_offsets: Callable[[], Awaitable[dict[TopicPartition, int]]]
    ) -> None:
        self._consumer = consumer
        self._next_offsets = next_offsets
        self._failed_last_time = False
        self._suspects: list[TopicPartition] = []
        self._set_aside_until: dict[TopicPartition, float] = {}

    async def fetch(self, most: int) -> list[ConsumerRecord]:
        """Oldest first, and each partition's records in their order. Empty after a failure."""
        self._resume_what_is_due()
        # A poll does not say which partition failed it, so after two failures each is polled alone.
        only = [self._suspects.pop()] if self._suspects else []
        try:
            timeout_ms = SUSPECT_TIMEOUT_MS if only else POLL_TIMEOUT_MS
            fetched = await self._consumer.getmany(*only, timeout_ms=timeout_ms, max_records=most)
        except (KafkaError, ValueError) as error:
            await self._recover(error, only)
            return []
        self._failed_last_time = False
        return list(merge(*fetched.values(), key=lambda record: record.timestamp or 0))

    async def _recover(self, error: Exception, only: list[TopicPartition]) -> None:
        # The failed poll has skipped the records that it had already taken.
        offsets = await self._next_offsets()
        for partition, offset in offsets.items():
            self._consumer.seek(partition, offset)
        if only and only[0] in offsets:
            source = f"{only[0].topic}:{only[0].partition}:{offsets[only[0]]}"
            log.error("cannot decode a fetch; its partition waits", start=source, error=type(error).__name__)
            self._consumer.pause(*only)
            self._set_aside_until[only[0]] = time.monotonic() + SET_ASIDE_S
            self._suspects, self._failed_last_time = [], False
            return
        if self._failed_last_time:
            log.error("cannot fetch records; retrying", error=type(error).__name__)
            self._suspects = list(offsets)
        self._failed_last_time = True
        await asyncio.sleep(RETRY_S)

    def _resume_what_is_due(self) -> None:
        for partition, until in list(self._set_aside_until.items()):
            if until <= time.monotonic():
                del self._set_aside_until[partition]
                if partition in self._consumer.assignment():
                    self._consumer.resume(partition)
                    self._suspects.append(partition)
