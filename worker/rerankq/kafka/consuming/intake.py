"""Consumes one requests topic as a member of the workers' group."""

import asyncio
import time
from collections.abc import Collection
from functools import partial

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from rerankq.config import Config
from rerankq.kafka.committing.notes import Checkpoint
from rerankq.kafka.connection import cluster
from rerankq.kafka.connection.retrying import persistently, warn_rarely
from rerankq.kafka.consuming import probe
from rerankq.kafka.consuming.budget import Budget, Quarantine
from rerankq.kafka.consuming.fetching import fetch
from rerankq.kafka.consuming.tenure import Tenure
from rerankq.kafka.responder import Responder
from rerankq.logs import log

CONSUMER_OPTIONS = {
    # A full worker simply does not poll, which must not cost it its place in the group.
    "max_poll_interval_ms": 2**31 - 1,
    # Longer than a hand-over can take, and shorter than a request's time-out.
    "rebalance_timeout_ms": 30_000,
    "request_timeout_ms": 40_000,
    "fetch_max_bytes": 16 * 2**20,
}
# A partition that has just been emptied is not fetched again until the fetch under way returns. But each
# empty fetch takes a core from the model for a moment, and bulk work is in no hurry.
LIVE_FETCH_WAIT_MS, BULK_FETCH_WAIT_MS = 100, 500
FETCH_RETRY_S = 0.2
SKIP_GAPS_EVERY_S = 1


class Intake(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(
        self,
        config: Config,
        admin: AIOKafkaAdminClient,
        responder: Responder,
        budget: Budget,
        quarantine: Quarantine,
    ) -> None:
        self.topic = config.kafka.topics(bulk=responder.bulk)[0]
        self.joined = asyncio.Event()
        self.probe = probe.Probe(admin, config.kafka)
        self._config = config
        self._admin = admin
        self._responder = responder
        self._budget = budget
        self._quarantine = quarantine
        self._consumer: AIOKafkaConsumer
        self._tasks = asyncio.TaskGroup()
        self._tenure: Tenure | None = None
        self._resuming: asyncio.Task[None] | None = None
        self._is_leaving = False

    async def run(self, start: asyncio.Event, stop: asyncio.Event, handed_over: asyncio.Barrier) -> None:
        """Join the group, answer records from `start` until `stop`, then hand over and leave the group."""
        kafka = self._config.kafka
        connection = cluster.consumer(
            self._config,
            group_id=kafka.group_id,
            session_timeout_ms=kafka.session_timeout_ms,
            # Members hear of a rebalance through their heartbeats, and all wait for the last to hear.
            heartbeat_interval_ms=min(500, kafka.session_timeout_ms // 3),
            fetch_max_wait_ms=BULK_FETCH_WAIT_MS if self._responder.bulk else LIVE_FETCH_WAIT_MS,
            **CONSUMER_OPTIONS,
        )
        async with connection as self._consumer, self._tasks:
            self._consumer.subscribe([self.topic], listener=self)
            loops = [self._tasks.create_task(loop) for loop in (self._poll(start), self._watch())]
            try:
                await stop.wait()
            except asyncio.CancelledError:
                # With no hand-over, the next owner takes it for the crash that it is.
                self._tenure = None
                raise
            finally:
                self._is_leaving = True
            # Cancelling a poll can drop fetched records. They are in no ledger, so they are not committed.
            for loop in loops:
                loop.cancel()
            if self._tenure:
                await self._tenure.drain(self._config.worker.drain_ms / 1000)
            await self._hand_over()
            # Leaving starts a rebalance, which would cut the other intake's drain short.
            await handed_over.wait()

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        if not self._is_leaving:
            self._tenure = Tenure(
                self._consumer, self._responder, self._budget, self._quarantine, self._tasks
            )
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
        found = await persistently("read committed offsets", read) if partitions else {}
        committed = {
            tp: Checkpoint(at.offset, at.metadata or "") for tp, at in found.items() if at.offset >= 0
        }
        await tenure.resume(partitions, committed)
        log.info("partitions assigned", topic=self.topic, count=len(partitions))
        self.probe.note_contact()
        self.joined.set()

    async def _poll(self, start: asyncio.Event) -> None:
        skip_gaps_at = 0.0
        max_record_bytes = cluster.max_record_bytes(self._config)
        while True:
            try:
                records = await fetch(self._consumer, *await self._budget.room(), max_record_bytes)
            except KafkaError as error:
                warn_rarely(f"cannot read {self.topic}; retrying", error)
                await self._rewind()
                continue
            if not (tenure := await self._resumed_tenure()):
                continue
            if records:
                await start.wait()
                await tenure.start(records)
            if time.monotonic() >= skip_gaps_at:
                await tenure.skip_gaps()
                skip_gaps_at = time.monotonic() + SKIP_GAPS_EVERY_S

    async def _rewind(self) -> None:
        """A failed poll has skipped the records that it had already taken."""
        if tenure := await self._resumed_tenure():
            for partition, ledger in tenure.ledgers.items():
                self._consumer.seek(partition, ledger.next_offset)
        await asyncio.sleep(FETCH_RETRY_S)

    async def _resumed_tenure(self) -> Tenure | None:
        """The tenure that is open at the call, if it still is once it has its ledgers."""
        tenure = self._tenure
        if self._resuming and not self._resuming.done():
            await asyncio.wait([self._resuming])
        return tenure if tenure and tenure.is_open else None

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(probe.INTERVAL_S)
            cluster.check_alive(self._consumer)
            if tenure := await self._resumed_tenure():
                await self.probe.ask(self._consumer, tenure.ledgers)
