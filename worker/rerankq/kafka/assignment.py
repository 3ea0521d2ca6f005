"""The partitions that one consumer owns: their records' tasks, and what a rebalance does to them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine
from functools import partial
from typing import Any

from aiokafka import ConsumerRecord, TopicPartition

from rerankq.kafka.assignor import Claim, Grant
from rerankq.kafka.backpressure import InFlightLimiter, size_of
from rerankq.kafka.committer import OffsetCommitter
from rerankq.kafka.handler import RecordHandler
from rerankq.kafka.partition import InFlightRecord, PartitionState
from rerankq.kafka.poison import Quarantine
from rerankq.kafka.producer import source_of
from rerankq.logs import log

DELIVERY_TIMEOUT_S = 10
# Repeating younger work costs less than the second rebalance that a drain needs.
BUSY_AFTER_S = 1

Spawn = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]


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
        await self._committer.commit_before_going_on()
        self.is_active = True

    def retire(self, partitions: Collection[TopicPartition]) -> None:
        """Lets go of partitions that were deleted. No one else can answer their records in flight."""
        for partition in partitions:
            state = self.partitions.pop(partition)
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
        noted: asyncio.Task[None] | None = None
        for record in records:
            state, offset = self.partitions[record.topic, record.partition], record.offset
            if not state.offsets.start(offset) or offset in state.in_flight:
                continue
            state.deferred.discard(offset)
            sent_at = state.arrivals.sent_at(offset, record.timestamp)
            if state.poison.is_recovering(offset):
                noted = noted or self._spawn(self._committer.commit_before_going_on())
                task = self._spawn(self._answer_after_crash(record, state, sent_at, noted))
            else:
                task = self._spawn(self._answer(record, state, sent_at))
            state.in_flight[offset] = InFlightRecord(task, time.monotonic())
            self._limiter.acquire(size := size_of(record))
            task.add_done_callback(partial(self._release, state, offset, size))

    def _release(self, state: PartitionState, offset: int, size: int, _: object) -> None:
        del state.in_flight[offset]
        self._limiter.release(size)

    async def _answer(
        self, record: ConsumerRecord, state: PartitionState, sent_at: float, crash_count: int = 0
    ) -> None:
        reply = await self._handler.prepare(record, sent_at, crash_count, state.may_start)
        # Publishing may take long, and a crash during it is not the record's fault.
        state.poison.end_trial(record.offset)
        if reply is None:
            state.deferred.add(record.offset)
            return
        while not state.may_deliver.is_set():
            await state.may_deliver.wait()
        state.in_flight[record.offset].is_delivering = True
        await self._handler.deliver(record, reply)
        state.offsets.finish(record.offset)

    async def _answer_after_crash(
        self, record: ConsumerRecord, state: PartitionState, sent_at: float, noted: Awaitable[None]
    ) -> None:
        """Answers a record that may have caused the last crash, so that another crash would tell more."""
        await asyncio.shield(noted)
        is_suspect = partial(state.poison.is_suspect, record.offset)
        async with self._quarantine.admit(is_suspect, bulk=self._handler.bulk) as is_on_trial:
            await (self._try_suspect if is_on_trial else self._answer)(record, state, sent_at)

    async def _try_suspect(self, record: ConsumerRecord, state: PartitionState, sent_at: float) -> None:
        state.poison.on_trial = record.offset
        await self._committer.commit_before_going_on()
        crashes = state.poison.crash_count(record.offset)
        log.info("trying a suspected poison message", source=source_of(record), crashes=crashes)
        await self._answer(record, state, sent_at, crashes)
        # The crash that was counted in advance is withdrawn before another suspect can cause one.
        await self._committer.commit_before_going_on()
