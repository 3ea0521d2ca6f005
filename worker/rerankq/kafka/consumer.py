"""The poll loop and the rebalance listener for one requests topic."""

import asyncio
import time
from collections.abc import Collection
from functools import partial

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from rerankq.config import Config
from rerankq.kafka.admin import HEALTH_INTERVAL_S, LagMonitor, check_alive, read_commits
from rerankq.kafka.assignment import Assignment
from rerankq.kafka.backpressure import InFlightLimiter, poll
from rerankq.kafka.handler import RecordHandler
from rerankq.kafka.poison import Quarantine
from rerankq.kafka.producer import retry_forever
from rerankq.kafka.record_batches import open_request_consumer
from rerankq.logs import log, log_throttled
from rerankq_client.connection import max_record_bytes

CONSUMER_OPTIONS = {
    # A full worker simply does not poll, which must not cost it its place in the group.
    "max_poll_interval_ms": 2**31 - 1,
    # Longer than a revocation can take, and shorter than a request's time-out.
    "rebalance_timeout_ms": 30_000,
    "request_timeout_ms": 40_000,
    "fetch_max_bytes": 16 * 2**20,
}
# A partition that has just been emptied is not fetched again until the current fetch returns. But each
# empty fetch takes a core from the model for a moment, and bulk work can wait.
LIVE_FETCH_WAIT_MS, BULK_FETCH_WAIT_MS = 100, 500
FETCH_RETRY_S = 0.2
SKIP_GAPS_EVERY_S = 1


class TopicConsumer(ConsumerRebalanceListener):  # type: ignore[misc]
    """Consumes one requests topic in the workers' group, with a new `Assignment` at each rebalance."""

    def __init__(
        self,
        config: Config,
        admin: AIOKafkaAdminClient,
        handler: RecordHandler,
        limiter: InFlightLimiter,
        quarantine: Quarantine,
    ) -> None:
        self.topic, _ = config.kafka.topics(bulk=handler.bulk)
        self.joined = asyncio.Event()
        self.lag_monitor = LagMonitor(admin, config.kafka)
        self._config = config
        self._admin = admin
        self._handler = handler
        self._limiter = limiter
        self._quarantine = quarantine
        self._consumer: AIOKafkaConsumer
        self._tasks = asyncio.TaskGroup()
        self._assignment: Assignment | None = None
        self._resuming: asyncio.Task[None] | None = None
        self._is_leaving = False

    async def run(self, start: asyncio.Event, stop: asyncio.Event, all_revoked: asyncio.Barrier) -> None:
        """Joins the group, answers records from `start` until `stop`, then commits and leaves the group."""
        kafka = self._config.kafka
        connection = open_request_consumer(
            self._config,
            group_id=kafka.group_id,
            session_timeout_ms=kafka.session_timeout_ms,
            # Members hear of a rebalance through their heartbeats, and all wait for the last to hear.
            heartbeat_interval_ms=min(500, kafka.session_timeout_ms // 3),
            fetch_max_wait_ms=BULK_FETCH_WAIT_MS if self._handler.bulk else LIVE_FETCH_WAIT_MS,
            **CONSUMER_OPTIONS,
        )
        async with connection as self._consumer, self._tasks:
            self._consumer.subscribe([self.topic], listener=self)
            loops = [self._tasks.create_task(loop) for loop in (self._poll_loop(start), self._health_loop())]
            try:
                await stop.wait()
            except asyncio.CancelledError:
                # This is a crash. With no final commit, the next owner will see it as one.
                self._assignment = None
                raise
            finally:
                self._is_leaving = True
            # Cancelling a poll can drop fetched records. They were never tracked, so they are not committed.
            for loop in loops:
                loop.cancel()
            if self._assignment:
                await self._assignment.drain(self._config.worker.drain_ms / 1000)
            await self._revoke()
            # Leaving starts a rebalance, which would cut the other consumer's drain short.
            await all_revoked.wait()

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        if not self._is_leaving:
            self._assignment = Assignment(
                self._consumer, self._handler, self._limiter, self._quarantine, self._tasks
            )
            self._resuming = self._tasks.create_task(self._resume(self._assignment, assigned))

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        await self._revoke()

    async def _revoke(self) -> None:
        if self._assignment and self._resuming:
            self._resuming.cancel()
            await self._assignment.revoke()

    async def _resume(self, assignment: Assignment, partitions: Collection[TopicPartition]) -> None:
        read = partial(read_commits, self._admin, self._config.kafka.group_id, partitions)
        await assignment.resume(await retry_forever("read committed offsets", read))
        log.info("partitions assigned", topic=self.topic, count=len(partitions))
        self.lag_monitor.note_contact()
        self.joined.set()

    async def _poll_loop(self, start: asyncio.Event) -> None:
        skip_gaps_at = 0.0
        record_limit = max_record_bytes(self._config)
        while True:
            max_records, max_bytes = await self._limiter.room()
            try:
                records = await poll(self._consumer, max_records, max_bytes, record_limit)
            except KafkaError as error:
                log_throttled(f"cannot read {self.topic}; retrying", error)
                await self._rewind()
                continue
            if not (assignment := await self._active_assignment()):
                continue
            if records:
                await start.wait()
                await assignment.start(records)
            if time.monotonic() >= skip_gaps_at:
                await assignment.skip_gaps()
                skip_gaps_at = time.monotonic() + SKIP_GAPS_EVERY_S

    async def _rewind(self) -> None:
        """Seeks back, since a failed poll skips the records that it had already taken."""
        if assignment := await self._active_assignment():
            for partition, state in assignment.partitions.items():
                self._consumer.seek(partition, state.offsets.next_offset)
        await asyncio.sleep(FETCH_RETRY_S)

    async def _active_assignment(self) -> Assignment | None:
        """The current assignment, once it has read its commits. None if it was revoked meanwhile."""
        assignment = self._assignment
        if self._resuming and not self._resuming.done():
            await asyncio.wait([self._resuming])
        return assignment if assignment and assignment.is_active else None

    async def _health_loop(self) -> None:
        while True:
            await asyncio.sleep(HEALTH_INTERVAL_S)
            check_alive(self._consumer)
            if assignment := await self._active_assignment():
                await self.lag_monitor.update(self._consumer, assignment.partitions)
