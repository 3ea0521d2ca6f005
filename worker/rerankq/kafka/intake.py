"""Consumes one requests topic as a member of the workers' group."""

import asyncio
import contextlib
import time
from collections.abc import Collection
from functools import partial

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from rerankq.config import Config
from rerankq.kafka import cluster
from rerankq.kafka.budget import Budget
from rerankq.kafka.fetching import Fetcher
from rerankq.kafka.ledger import Checkpoint
from rerankq.kafka.responder import Responder
from rerankq.kafka.tenure import Tenure
from rerankq.logs import log

CONSUMER_OPTIONS = {
    # A full worker simply does not poll, which must not cost it its place in the group.
    "max_poll_interval_ms": 2**31 - 1,
    # Longer than a hand-over can take, and shorter than a request's time-out.
    "rebalance_timeout_ms": 30_000,
    "request_timeout_ms": 40_000,
    # A partition that has just been emptied is not fetched again until the fetch under way returns.
    "fetch_max_wait_ms": 100,
    "fetch_max_bytes": 16 * 2**20,
}


class Intake(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, config: Config, admin: AIOKafkaAdminClient, responder: Responder) -> None:
        worker = config.worker
        max_records = worker.max_bulk_in_flight if responder.bulk else worker.max_in_flight
        self.budget = Budget(max_records, worker.max_in_flight_bytes)
        self.topic = config.kafka.topics(bulk=responder.bulk)[0]
        self.joined = asyncio.Event()
        self._config = config
        self._admin = admin
        self._responder = responder
        self._consumer: AIOKafkaConsumer
        self._tasks = asyncio.TaskGroup()
        self._tenure: Tenure | None = None
        self._resuming: asyncio.Task[None] | None = None
        self._is_leaving = False
        self._heard_at = 0.0
        self.lag = 0

    @property
    def is_in_contact(self) -> bool:
        return time.monotonic() - self._heard_at < self._config.kafka.session_timeout_ms / 1000 + 2

    async def run(self, start: asyncio.Event, stop: asyncio.Event, handed_over: asyncio.Barrier) -> None:
        """Join the group, answer records from `start` until `stop`, then hand over and leave the group."""
        kafka = self._config.kafka
        connection = cluster.consumer(
            self._config,
            group_id=kafka.group_id,
            session_timeout_ms=kafka.session_timeout_ms,
            # Members hear of a rebalance through their heartbeats, and all wait for the last to hear.
            heartbeat_interval_ms=min(500, kafka.session_timeout_ms // 3),
            **CONSUMER_OPTIONS,
        )
        async with connection as self._consumer, self._tasks:
            self._consumer.subscribe([self.topic], listener=self)
            polling = self._tasks.create_task(self._poll(start))
            probing = self._tasks.create_task(self._probe())
            try:
                await stop.wait()
            finally:
                self._is_leaving = True
            # Cancelling a poll can drop fetched records. They are in no ledger, so they are not committed.
            polling.cancel()
            probing.cancel()
            if self._tenure:
                await self._tenure.drain(self._config.worker.drain_ms / 1000)
            await self._hand_over()
            # Leaving starts a rebalance, which would cut the other intake's drain short.
            await handed_over.wait()

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        if not self._is_leaving:
            self._tenure = Tenure(self._consumer, self._responder, self._tasks)
            self._resuming = self._tasks.create_task(self._resume(self._tenure, assigned))

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        await self._hand_over()

    async def _hand_over(self) -> None:
        if self._tenure and self._resuming:
            self._resuming.cancel()
            await self._tenure.hand_over()

    async def _resume(self, tenure: Tenure, partitions: Collection[TopicPartition]) -> None:
        # Through the admin client, since the consumer does not show a commit's metadata.
        read = partial(self._admin.list_consumer_group_offsets, self._config.kafka.group_id, None, partitions)
        found = await cluster.persistently("read committed offsets", read) if partitions else {}
        committed = {
            tp: Checkpoint(at.offset, at.metadata or "") for tp, at in found.items() if at.offset >= 0
        }
        tenure.resume(partitions, committed)
        log.info("partitions assigned", topic=self.topic, count=len(partitions))
        self._heard_at = time.monotonic()
        self.joined.set()

    async def _probe(self) -> None:
        while True:
            await asyncio.sleep(1)
            ledgers = self._tenure.ledgers if self._tenure else {}
            with contextlib.suppress(KafkaError, OSError):
                async with asyncio.timeout(5):
                    await self._admin.find_coordinator(self._config.kafka.group_id)
                    self._heard_at = time.monotonic()
                    ends = await self._consumer.end_offsets(list(ledgers))
                    self.lag = sum(ledgers[partition].lag(end) for partition, end in ends.items())

    async def _poll(self, start: asyncio.Event) -> None:
        fetcher = Fetcher(self._consumer, self._next_offsets)
        while True:
            records = await fetcher.fetch(await self.budget.room())
            tenure, resuming = self._tenure, self._resuming
            if not (records and tenure and resuming):
                continue
            await start.wait()
            if not resuming.done():
                await asyncio.wait([resuming])
            for record in records:
                await self.budget.room()
                if not tenure.is_open:
                    break
                size = len(record.value or b"")
                self.budget.take(size)
                tenure.start(record, on_done=partial(self.budget.release, size))

    async def _next_offsets(self) -> dict[TopicPartition, int]:
        if self._resuming:
            await asyncio.wait([self._resuming])
        ledgers = self._tenure.ledgers if self._tenure and self._tenure.is_open else {}
        # An offset that has expired is out of range, and so moves on to the earliest one.
        return {partition: ledger.next_offset or 0 for partition, ledger in ledgers.items()}
