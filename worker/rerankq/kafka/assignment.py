"""The partitions that one consumer owns: their records' tasks, their commits, and rebalances."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine
from functools import partial
from typing import Any

from aiokafka import ConsumerRecord, TopicPartition
from aiokafka.errors import KafkaError

from rerankq.kafka.assignor import Claim, Grant
from rerankq.kafka.backpressure import InFlightLimiter, size_of
from rerankq.kafka.handler import PendingReply, RecordHandler
from rerankq.kafka.offsets import Commit
from rerankq.kafka.partition import InFlightRecord, PartitionState
from rerankq.kafka.poison import Quarantine
from rerankq.kafka.producer import source_of
from rerankq.logs import log, log_throttled
from rerankq_client.connection import describe_error

COMMIT_TIMEOUT_S = 5
COMMIT_RETRY_S = 0.1
DELIVERY_TIMEOUT_S = 10
# Repeating younger work costs less than the second rebalance that a drain needs.
BUSY_AFTER_S = 1

Spawn = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]


class OffsetCommitter:
    """Commits from `open` until `close`, one commit at a time, so that none overtakes a later one."""

    def __init__(self, send: Callable[[dict[TopicPartition, Commit]], Awaitable[None]]) -> None:
        self.partitions: dict[TopicPartition, PartitionState] = {}
        self._send = send
        self._lock = asyncio.Lock()
        self.is_open = False

    def open(self) -> None:
        self.is_open = True

    async def close(self) -> None:
        """Makes the final commit, which tells the next owner that this one did not crash."""
        was_open, self.is_open = self.is_open, False
        if was_open:
            async with self._lock:
                await self._commit(is_final=True)

    def abandon(self) -> None:
        """Closes with no final commit."""
        self.is_open = False

    async def commit(self) -> bool:
        """Returns whether Kafka now holds the partitions' state as it was at the call, or a later one."""
        async with self._lock:
            return self.is_open and await self._commit(is_final=False)

    async def commit_with_retries(self) -> None:
        while not await self.commit():  # noqa: ASYNC110
            await asyncio.sleep(COMMIT_RETRY_S)

    async def _commit(self, *, is_final: bool) -> bool:
        try:
            async with asyncio.timeout(COMMIT_TIMEOUT_S):
                while True:
                    try:
                        await self._send_changes(is_final=is_final)
                        return True
                    except KafkaError as error:
                        if not error.retriable:
                            raise
                    await asyncio.sleep(COMMIT_RETRY_S)
        except (KafkaError, TimeoutError) as error:
            log_throttled("cannot commit; some records may be answered twice", describe_error(error))
            return False

    async def _send_changes(self, *, is_final: bool) -> None:
        states, changes = dict(self.partitions), {}
        for partition, state in states.items():
            commit = state.to_commit(is_final=is_final)
            if state.stored_commits != {commit}:
                changes[partition] = commit
                state.stored_commits.add(commit)
        if changes:
            await self._send(changes)
        for partition, commit in changes.items():
            states[partition].stored_commits = {commit}


class Assignment:
    """Answers the records of the owned partitions. Ranking goes on through a rebalance; delivery waits."""

    def __init__(
        self,
        committer: OffsetCommitter,
        handler: RecordHandler,
        limiter: InFlightLimiter,
        quarantine: Quarantine,
        spawn: Spawn,
    ) -> None:
        self.partitions: dict[TopicPartition, PartitionState] = committer.partitions
        """Shared with the committer, and so changed only in place."""
        self.retired_tasks: set[asyncio.Task[None]] = set()
        self.is_active = False
        self._committer = committer
        self._handler = handler
        self._limiter = limiter
        self._quarantine = quarantine
        self._spawn = spawn
        self._suspending = asyncio.Lock()

    # Rebalances

    async def suspend(self) -> None:
        """Waits for the results that are being published, holds back all others, and commits."""
        self.is_active = False
        async with self._suspending:
            delivering = []
            for state in self.partitions.values():
                state.may_deliver.clear()
                delivering += [record.task for record in state.in_flight.values() if record.is_delivering]
            if delivering:
                await asyncio.wait(delivering, timeout=DELIVERY_TIMEOUT_S)
            await self._committer.close()

    def claim(self, grant: Grant, *, is_leaving: bool) -> Claim:
        """Says which partitions have work that is worth keeping."""
        states = {partition.partition: state for partition, state in self.partitions.items()}
        busy_before = time.monotonic() - BUSY_AFTER_S

        def is_busy(state: PartitionState) -> bool:
            return not state.drain.is_over if state.drain else state.oldest_start < busy_before

        def rank(number: int) -> tuple[bool, bool, float]:
            state = states[number]
            return not is_busy(state), state.drain is not None, state.oldest_start

        known = sorted(states.keys() & grant.owned, key=rank)
        return Claim(
            epoch=grant.epoch,
            owned=known + [number for number in grant.owned if number not in states],
            busy={number for number in known if is_busy(states[number])},
            is_leaving=is_leaving,
        )

    async def resume(self, partitions: dict[TopicPartition, PartitionState]) -> None:
        """Takes these over, and commits before any record starts, so that any crash is seen."""
        for partition, state in self.partitions.items():
            if partitions.get(partition) is not state:
                state.cancel()
        self.partitions.clear()
        self.partitions.update(partitions)
        self._committer.open()
        for state in partitions.values():
            state.may_deliver.set()
        await self._committer.commit_with_retries()
        self.is_active = True

    def retire(self, partitions: Collection[TopicPartition]) -> None:
        """Lets go of partitions that were deleted. No one else can answer their records in flight."""
        for partition in partitions:
            state = self.partitions.pop(partition)
            self.retired_tasks.update(state.tasks)
            state.drain = None
            state.may_deliver.set()

    def replace(self, partition: TopicPartition, state: PartitionState) -> None:
        """Starts a partition afresh, since its offsets now hold other records."""
        self.retire([partition])
        self.partitions[partition] = state
        state.may_deliver.set()

    # Records

    def start(self, records: list[ConsumerRecord]) -> None:
        """Starts a task for each record that has neither an answer nor a task."""
        committing: asyncio.Task[None] | None = None
        for record in records:
            state, offset = self.partitions[record.topic, record.partition], record.offset
            if not state.offsets.start(offset) or offset in state.in_flight:
                continue
            state.deferred.discard(offset)
            state.poison.observe_read(offset)
            sent_at = state.arrivals.sent_at(offset, record.timestamp)
            if state.poison.is_recovering(offset):
                committing = committing or self._spawn(self._committer.commit_with_retries())
                task = self._spawn(self._answer_after_crash(record, state, sent_at, committing))
            else:
                task = self._spawn(self._answer(record, state, sent_at))
            state.in_flight[offset] = InFlightRecord(task, time.monotonic())
            self._limiter.acquire(size := size_of(record))
            task.add_done_callback(partial(self._release, state, offset, size))

    def _release(self, state: PartitionState, offset: int, size: int, task: asyncio.Task[None]) -> None:
        del state.in_flight[offset]
        self.retired_tasks.discard(task)
        self._limiter.release(size)

    async def _answer(self, record: ConsumerRecord, state: PartitionState, sent_at: float) -> None:
        async with self._quarantine.gate(bulk=self._handler.bulk):
            reply = await self._handler.prepare(record, sent_at, 0, state.may_start)
        await self._deliver(record, state, reply)

    async def _deliver(
        self, record: ConsumerRecord, state: PartitionState, reply: PendingReply | None
    ) -> None:
        if reply is None:
            state.deferred.add(record.offset)
            return
        while not state.may_deliver.is_set():
            await state.may_deliver.wait()
        state.in_flight[record.offset].is_delivering = True
        await self._handler.deliver(record, reply)
        state.offsets.finish(record.offset)

    async def _answer_after_crash(
        self, record: ConsumerRecord, state: PartitionState, sent_at: float, committing: Awaitable[None]
    ) -> None:
        """Answers a record that may have caused the last crash, once a commit names it as a suspect."""
        await asyncio.shield(committing)
        if state.poison.is_suspect(record.offset):
            async with self._quarantine.trial(
                state.poison, record.offset, bulk=self._handler.bulk
            ) as has_turn:
                if has_turn:
                    await self._try_suspect(record, state, sent_at)
                    return
        await self._answer(record, state, sent_at)

    async def _try_suspect(self, record: ConsumerRecord, state: PartitionState, sent_at: float) -> None:
        state.poison.on_trial = record.offset
        await self._committer.commit_with_retries()
        crashes = state.poison.crash_count(record.offset)
        log.info("trying a suspected poison message", source=source_of(record), crashes=crashes)
        reply = await self._handler.prepare(record, sent_at, crashes, state.may_start)
        # Publishing may take long, and a crash during it is not the record's fault.
        state.poison.on_trial = None
        await self._deliver(record, state, reply)
        # The crash that was counted in advance is withdrawn before another suspect can cause one.
        await self._committer.commit_with_retries()
