"""One partition assignment, from a rebalance to its revocation: its records' tasks and its commits."""

import asyncio
import contextlib

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.errors import KafkaError

from rerankq.kafka.backpressure import InFlightLimiter, size_of
from rerankq.kafka.handler import RecordHandler
from rerankq.kafka.offsets import Commit, CommitMetadata, OffsetTracker
from rerankq.kafka.poison import PoisonMessageDetector, Quarantine
from rerankq.kafka.producer import source_of
from rerankq.logs import log, log_throttled

COMMIT_INTERVAL_S = 1
COMMIT_TIMEOUT_S = 5
COMMIT_RETRY_S = 0.2
DELIVERY_TIMEOUT_S = 10


class PartitionState:
    """What the owner of one partition knows, and commits."""

    def __init__(self, committed: Commit) -> None:
        self.offsets = OffsetTracker(committed)
        self.poison = PoisonMessageDetector(CommitMetadata.read(committed))

    def to_commit(self, *, is_final: bool) -> Commit:
        metadata = self.offsets.committable()
        self.poison.annotate(metadata, self.offsets.next_offset, is_final=is_final)
        return metadata.to_commit()


class OffsetCommitter:
    """Commits an assignment's partitions, one commit at a time, so that none overtakes a later one."""

    def __init__(self, consumer: AIOKafkaConsumer, partitions: dict[TopicPartition, PartitionState]) -> None:
        self._consumer = consumer
        self._partitions = partitions
        self._committed: dict[TopicPartition, Commit] = {}
        self._lock = asyncio.Lock()
        self._is_final = False

    async def commit_regularly(self) -> None:
        while True:
            await asyncio.sleep(COMMIT_INTERVAL_S)
            await self.commit()

    async def close(self) -> None:
        """Makes the final commit, which tells the next owner that this one did not crash."""
        self._is_final = True
        await self.commit()

    async def commit(self) -> bool:
        """Returns whether Kafka now holds the partitions' state as it was at the call, or a later one."""
        async with self._lock:
            commits = {
                partition: state.to_commit(is_final=self._is_final)
                for partition, state in self._partitions.items()
            }
            changed = dict(commits.items() - self._committed.items())
            # A commit that fails may still have been stored, so nothing is known until one succeeds.
            self._committed = {}
            try:
                if changed:
                    async with asyncio.timeout(COMMIT_TIMEOUT_S):
                        await self._consumer.commit(changed)
            except (KafkaError, TimeoutError) as error:
                log_throttled("cannot commit; some records may be answered twice", error)
                return False
            self._committed = commits
            return True


class Assignment:
    """Owns the tasks and offsets of one partition assignment. They are cancelled when it is revoked."""

    def __init__(
        self,
        consumer: AIOKafkaConsumer,
        handler: RecordHandler,
        limiter: InFlightLimiter,
        quarantine: Quarantine,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.partitions: dict[TopicPartition, PartitionState] = {}
        self.is_active = True
        self._consumer = consumer
        self._handler = handler
        self._limiter = limiter
        self._quarantine = quarantine
        self._tasks = tasks
        self._committer = OffsetCommitter(consumer, self.partitions)
        self._committing = tasks.create_task(self._committer.commit_regularly())
        self._in_flight: dict[asyncio.Task[None], int] = {}
        """Each record's task, and its size."""
        self._delivering: set[asyncio.Task[None] | None] = set()
        self._revoking: asyncio.Task[None] | None = None

    async def resume(self, committed: dict[TopicPartition, Commit]) -> None:
        """Takes the partitions over. It commits before any record starts, so that any crash is seen."""
        for partition, commit in committed.items():
            self.partitions[partition] = PartitionState(commit)
        await self._commit_before_going_on()

    async def start(self, records: list[ConsumerRecord]) -> None:
        """Starts a task for each record that no earlier owner answered. Waits only after a crash."""
        unanswered = []
        for record in records:
            state = self.partitions[record.topic, record.partition]
            if state.offsets.start(record.offset):
                unanswered.append((record, state))
        if any(state.poison.is_recovering(record.offset) for record, state in unanswered):
            await self._commit_before_going_on()
        ordinary = []
        for record, state in unanswered:
            if state.poison.is_suspect(record.offset):
                await self._run_alone(record, state)
            else:
                ordinary.append((record, state))
        await self._quarantine.until_lifted()
        if self.is_active:
            for record, state in ordinary:
                self._spawn(record, state)

    async def skip_gaps(self) -> None:
        """Moves past offsets that hold no record. Call only when every fetched record has been started."""
        for partition, state in self.partitions.items():
            # With no time-out, this would wait for a position that is not known yet.
            with contextlib.suppress(TimeoutError, KafkaError):
                async with asyncio.timeout(0):
                    position = await self._consumer.position(partition)
                if self.is_active:
                    state.offsets.skip_to(position)

    async def drain(self, seconds: float) -> None:
        if self._in_flight:
            await asyncio.wait(list(self._in_flight), timeout=seconds)

    async def revoke(self) -> None:
        """Cancels ranking, waits for results that are being published, and commits. May be called twice."""
        self.is_active = False
        self._revoking = self._revoking or asyncio.create_task(self._revoke())
        await asyncio.shield(self._revoking)

    async def _revoke(self) -> None:
        self._committing.cancel()
        for task in self._in_flight.keys() - self._delivering:
            task.cancel()
        await self.drain(DELIVERY_TIMEOUT_S)
        for task in self._in_flight:
            task.cancel()
        await self._committer.close()

    async def _commit_before_going_on(self) -> None:
        while self.is_active:
            if await self._committer.commit():
                return
            await asyncio.sleep(COMMIT_RETRY_S)

    async def _run_alone(self, record: ConsumerRecord, state: PartitionState) -> None:
        async with self._quarantine.alone():
            state.poison.running_alone = record.offset
            await self._commit_before_going_on()
            if self.is_active:
                crashes = state.poison.crash_count(record.offset)
                log.info(
                    "running a suspected poison message alone", source=source_of(record), crashes=crashes
                )
                await asyncio.wait([self._spawn(record, state, crashes)])
                # The crash that was counted in advance is withdrawn before anything else can cause one.
                await self._commit_before_going_on()

    def _spawn(
        self, record: ConsumerRecord, state: PartitionState, crash_count: int = 0
    ) -> asyncio.Task[None]:
        task = self._tasks.create_task(self._answer(record, state, crash_count))
        self._in_flight[task] = size = size_of(record)
        self._limiter.acquire(size)
        task.add_done_callback(self._release)
        return task

    def _release(self, task: asyncio.Task[None]) -> None:
        self._delivering.discard(task)
        self._limiter.release(self._in_flight.pop(task))

    async def _answer(self, record: ConsumerRecord, state: PartitionState, crash_count: int) -> None:
        reply = await self._handler.prepare(record, crash_count)
        # Publishing may take long, and a crash during it is not the record's fault.
        state.poison.running_alone = None
        self._delivering.add(asyncio.current_task())
        await self._handler.deliver(record, reply)
        state.offsets.finish(record.offset)
