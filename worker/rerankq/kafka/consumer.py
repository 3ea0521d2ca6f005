"""One requests topic's member of the workers' group: its poll loop, its rebalances and its stop."""

import asyncio
import contextlib
import time
from collections.abc import Collection, Coroutine
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, ConsumerRecord, TopicPartition
from aiokafka.errors import KafkaError, OffsetOutOfRangeError, StaleMetadata

from rerankq.config import Config
from rerankq.kafka.assignment import BUSY_AFTER_S, Assignment, OffsetCommitter
from rerankq.kafka.assignor import StickyAssignor
from rerankq.kafka.backpressure import InFlightLimiter, poll
from rerankq.kafka.handler import RecordHandler
from rerankq.kafka.health import HEALTH_INTERVAL_S, LagMonitor, connect_or_stop, retry_forever
from rerankq.kafka.offsets import NEVER_COMMITTED, Commit
from rerankq.kafka.partition import MAX_DEFERRED, Drain, PartitionState
from rerankq.kafka.poison import Quarantine
from rerankq.kafka.record_batches import open_request_consumer
from rerankq.logs import log, log_throttled
from rerankq_client.aiokafka_compat.clients import (
    commit_as_member,
    fetch_commits,
    leave_group,
    position_of,
    raise_group_error,
    request_rebalance,
)
from rerankq_client.aiokafka_compat.network import ClusterClient
from rerankq_client.connection import check_alive, describe_error, max_record_bytes

CONSUMER_OPTIONS = {
    # A full worker simply does not poll, which must not cost it its place in the group.
    "max_poll_interval_ms": 2**31 - 1,
    # Longer than a revocation can take, and shorter than a request's time-out.
    "rebalance_timeout_ms": 30_000,
    "request_timeout_ms": 40_000,
    "fetch_max_bytes": 16 * 2**20,
    # An offset that is out of range means that records are gone, which must not pass in silence.
    "auto_offset_reset": "none",
}
# A partition that has just been emptied is not fetched again until the current fetch returns. But each
# empty fetch takes a core from the model for a moment, and bulk work can wait.
LIVE_FETCH_WAIT_MS, BULK_FETCH_WAIT_MS = 100, 500
FETCH_RETRY_S = 0.2
COMMIT_INTERVAL_S = 1
SKIP_GAPS_EVERY_S = 1
RANGE_TIMEOUT_S = 5
LEAVE_TIMEOUT_S = 2


class TopicConsumer(ConsumerRebalanceListener):  # type: ignore[misc]
    """Consumes one requests topic in the workers' group."""

    def __init__(
        self, config: Config, handler: RecordHandler, limiter: InFlightLimiter, quarantine: Quarantine
    ) -> None:
        self.topic, _ = config.kafka.topics(bulk=handler.bulk)
        self.joined = asyncio.Event()
        self.lag_monitor = LagMonitor(config.kafka)
        self._committer = OffsetCommitter(self._commit)
        self.assignment = Assignment(self._committer, handler, limiter, quarantine, self._spawn)
        self._config = config
        self._limiter = limiter
        self._fetch_wait_ms = BULK_FETCH_WAIT_MS if handler.bulk else LIVE_FETCH_WAIT_MS
        # Only a live partition is searched, during a drain, for requests that cannot wait.
        self._max_deferred = 1 if handler.bulk else MAX_DEFERRED
        self._drain_s = config.worker.drain_ms / 1000
        self._assignor = StickyAssignor(lambda last: self.assignment.claim(last, is_leaving=self._is_leaving))
        self._consumer: AIOKafkaConsumer
        self._network: ClusterClient
        self._task_group = asyncio.TaskGroup()
        self._tasks: set[asyncio.Task[None]] = set()
        self._resuming: asyncio.Task[None] | None = None
        self._is_leaving = False
        self._has_ended = False

    async def run(self, start: asyncio.Event, stop: asyncio.Event) -> None:
        """Joins the group, answers records from `start` until `stop`, then drains, commits and leaves."""
        async with AsyncExitStack() as resources:
            if not await connect_or_stop(partial(self._connect, resources), stop):
                return
            async with self._task_group:
                try:
                    self._consumer.subscribe([self.topic], listener=self)
                    polling = self._spawn(self._poll_loop(start))
                    self._spawn(self._commit_loop())
                    self._spawn(self._health_loop())
                    await stop.wait()
                    await self._drain_all(polling)
                    self._has_ended = True
                    await self._suspend()
                finally:
                    # A crash makes no final commit, so the next owner will see it as one.
                    self._committer.abandon()
                    self._has_ended = True
                    for task in self._tasks:
                        task.cancel()

    async def _connect(self, resources: AsyncExitStack) -> None:
        kafka = self._config.kafka
        connection = open_request_consumer(
            self._config,
            group_id=kafka.group_id,
            session_timeout_ms=kafka.session_timeout_ms,
            # Members hear of a rebalance through their heartbeats, and all wait for the last to hear.
            heartbeat_interval_ms=min(500, kafka.session_timeout_ms // 3),
            fetch_max_wait_ms=self._fetch_wait_ms,
            partition_assignment_strategy=[self._assignor],
            **CONSUMER_OPTIONS,
        )
        self._consumer = await resources.enter_async_context(connection)
        self._network = ClusterClient.of(self._consumer)
        self._network.on_end_offset = self._observe_end_offset
        resources.push_async_callback(self._leave_group)

    async def _leave_group(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(leave_group(self._consumer), LEAVE_TIMEOUT_S)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._task_group.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _drain_all(self, polling: asyncio.Task[None]) -> None:
        self._is_leaving = True
        states = self.assignment.partitions.values()
        drains = [state.start_drain(self._drain_s) for state in states]
        drains.append(Drain(list(self.assignment.retired_tasks), time.monotonic() + self._drain_s))
        draining = asyncio.gather(*(drain.wait() for drain in drains))
        while not draining.done():
            await asyncio.wait([draining], timeout=BUSY_AFTER_S)
            # The idle partitions need not wait for the busy ones.
            if not draining.done() and not self._assignor.claim.is_leaving:
                request_rebalance(self._consumer)
        # Cancelling a poll can drop fetched records. They were never tracked, so they are not committed.
        polling.cancel()
        if started_meanwhile := [task for state in states for task in state.tasks]:
            await asyncio.wait(started_meanwhile, timeout=min(BUSY_AFTER_S, self._drain_s))

    # Rebalances

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        await self._suspend()

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        for partition in assigned:
            # With any position at all, aiokafka does not look for one of its own.
            self._consumer.seek(partition, 0)
            self._consumer.pause(partition)
        if not self._has_ended:
            self._resuming = self._spawn(self._resume(assigned))

    async def _suspend(self) -> None:
        if self._resuming:
            self._resuming.cancel()
        await self.assignment.suspend()

    async def _resume(self, partitions: Collection[TopicPartition]) -> None:
        commits = await retry_forever("read committed offsets", partial(self._read_commits, partitions))
        self._retire_deleted_partitions()
        states = {each: self._state_for(each, commits.get(each, NEVER_COMMITTED)) for each in partitions}
        drains = []
        for partition, state in states.items():
            if self._is_leaving or partition.partition in self._assignor.grant.to_drain:
                drains.append(state.start_drain(self._drain_s))
            else:
                state.drain = None
        await self.assignment.resume(states)
        self._rewind()
        self._consumer.resume(*partitions)
        log.info("partitions assigned", topic=self.topic, count=len(partitions), draining=len(drains))
        self.lag_monitor.note_contact(self._consumer)
        self.joined.set()
        if drains and not self._is_leaving:
            await asyncio.gather(*(drain.wait() for drain in drains))
            request_rebalance(self._consumer)

    async def _read_commits(self, partitions: Collection[TopicPartition]) -> dict[TopicPartition, Commit]:
        # The topic's id is needed to know whether the commits are this topic's.
        await self._network.refresh()
        if partitions and not self._network.partitions(self.topic):
            raise StaleMetadata(f"the topic {self.topic} is missing")
        found = await fetch_commits(self._consumer, partitions)
        return {partition: Commit(*commit) for partition, commit in found.items()}

    def _state_for(self, partition: TopicPartition, committed: Commit) -> PartitionState:
        """The state from before the rebalance, unless someone else has committed since."""
        state = self.assignment.partitions.get(partition)
        if state and committed in state.stored_commits:
            return state
        return self._new_state(committed)

    def _new_state(self, committed: Commit) -> PartitionState:
        return PartitionState(committed, self._network.topic_ids.get(self.topic), self._fetch_wait_ms / 1000)

    # Topics that were deleted, or cut short

    @property
    def _was_recreated(self) -> bool:
        topic_id = self._network.topic_ids.get(self.topic)
        return any(state.topic_id != topic_id for state in self.assignment.partitions.values())

    @property
    def _was_deleted(self) -> bool:
        return self._was_recreated or not self._network.partitions(self.topic)

    def _retire_deleted_partitions(self) -> None:
        if self._was_deleted and (states := self.assignment.partitions):
            unread = sum(max(state.end_offset - state.read_from, 0) for state in states.values())
            log.warning("the topic was deleted, or hidden", topic=self.topic, unread_requests=unread)
            self.assignment.retire(list(states))

    async def _move_into_range(self) -> None:
        """Handles partitions whose log no longer holds the offset that is to be read next."""
        await self._network.refresh()
        if self._was_deleted:
            return
        states = dict(self.assignment.partitions)
        with_leaders = [partition for partition in states if self._network.has_leader(partition)]
        async with asyncio.timeout(RANGE_TIMEOUT_S):
            starts = await self._consumer.beginning_offsets(with_leaders)
            ends = await self._consumer.end_offsets(with_leaders)
        if not self.assignment.is_active or self._was_deleted or states != self.assignment.partitions:
            return
        for partition in with_leaders:
            state = states[partition]
            where = {"topic": self.topic, "partition": partition.partition}
            if (removed := starts[partition] - state.read_from) > 0:
                if state.was_ever_read:
                    log.error("retention removed requests before they were read", **where, count=removed)
                state.drop_below(starts[partition])
            elif state.read_from > ends[partition]:
                log.error("the partition has lost its last records, and is read from its start", **where)
                self.assignment.replace(partition, self._new_state(Commit(starts[partition], "")))

    # The loops

    async def _poll_loop(self, start: asyncio.Event) -> None:
        await start.wait()
        skip_gaps_at = 0.0
        while True:
            records = await self._poll()
            if records is None or (self.assignment.is_active and self._was_recreated):
                self._rewind()
                await asyncio.sleep(FETCH_RETRY_S)
            elif self.assignment.is_active:
                self.assignment.start(records)
                for partition, state in self.assignment.partitions.items():
                    if state.drain and len(state.deferred) >= self._max_deferred:
                        self._consumer.pause(partition)
                if time.monotonic() >= skip_gaps_at:
                    skip_gaps_at = time.monotonic() + SKIP_GAPS_EVERY_S
                    for partition, state in self.assignment.partitions.items():
                        state.skip_to(position_of(self._consumer, partition))

    async def _poll(self) -> list[ConsumerRecord] | None:
        """Returns None after a failure, which drops the records that the poll had already taken."""
        max_records, max_bytes = await self._limiter.room()
        try:
            return await poll(self._consumer, max_records, max_bytes, max_record_bytes(self._config))
        except OffsetOutOfRangeError:
            with contextlib.suppress(KafkaError, TimeoutError):
                await self._move_into_range()
        except KafkaError as error:
            log_throttled(f"cannot read {self.topic}; retrying", describe_error(error))
        return None

    def _rewind(self) -> None:
        """Seeks to the first records that have not been started, since a poll may have dropped some."""
        if self.assignment.is_active:
            for partition, state in self.assignment.partitions.items():
                self._consumer.seek(partition, state.read_from)

    async def _commit_loop(self) -> None:
        while True:
            await asyncio.sleep(COMMIT_INTERVAL_S)
            await self._network.refresh()
            if self._committer.is_open and self._was_recreated:
                request_rebalance(self._consumer)
            await self._committer.commit()

    async def _commit(self, commits: dict[TopicPartition, Commit]) -> None:
        if self._was_deleted:
            raise KafkaError(f"the topic {self.topic} was deleted")
        await commit_as_member(self._consumer, commits)

    async def _health_loop(self) -> None:
        while True:
            await asyncio.sleep(HEALTH_INTERVAL_S)
            check_alive(self._consumer)
            try:
                raise_group_error(self._consumer)
            except KafkaError as error:
                log_throttled(
                    f"cannot join the group {self._config.kafka.group_id}; retrying", describe_error(error)
                )
            if self.assignment.is_active:
                await self.lag_monitor.update(self._consumer, dict(self.assignment.partitions))

    def _observe_end_offset(self, partition: TopicPartition, end_offset: int) -> None:
        if state := self.assignment.partitions.get(partition):
            state.was_ever_read = True
            state.observe_end_offset(end_offset)
