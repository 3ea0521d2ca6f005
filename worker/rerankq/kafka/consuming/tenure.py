"""One assignment of partitions, from its start to its hand-over, and all the work done under it."""

import asyncio
import contextlib
from collections.abc import Collection

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.errors import KafkaError

from rerankq.kafka.committing.committer import Committer
from rerankq.kafka.committing.ledger import Ledger
from rerankq.kafka.committing.notes import Checkpoint
from rerankq.kafka.consuming.budget import Budget, Quarantine, size_of
from rerankq.kafka.publisher import source_of
from rerankq.kafka.responder import Responder
from rerankq.logs import log

DELIVERY_TIMEOUT_S = 10
COMMIT_RETRY_S = 0.2


class Tenure:
    """Work and commits end with the tenure, so nothing of an old assignment can touch a new one."""

    def __init__(
        self,
        consumer: AIOKafkaConsumer,
        responder: Responder,
        budget: Budget,
        quarantine: Quarantine,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.ledgers: dict[TopicPartition, Ledger] = {}
        self.is_open = True
        self._consumer = consumer
        self._responder = responder
        self._budget = budget
        self._quarantine = quarantine
        self._tasks = tasks
        self._committer = Committer(consumer, self.ledgers)
        self._committing = tasks.create_task(self._committer.commit_regularly())
        self._sizes: dict[asyncio.Task[None], int] = {}
        self._delivering: set[asyncio.Task[None] | None] = set()
        self._handing_over: asyncio.Task[None] | None = None

    async def resume(
        self, partitions: Collection[TopicPartition], committed: dict[TopicPartition, Checkpoint]
    ) -> None:
        """Must end before the first `start`, so that even an instant crash leaves its mark."""
        for partition in partitions:
            self.ledgers[partition] = Ledger(committed[partition]) if partition in committed else Ledger()
        await self._commit_ahead()

    async def start(self, records: list[ConsumerRecord]) -> None:
        """Begin to answer those that no earlier owner did. Waits only in the wake of a crash."""
        ledgers = [self.ledgers[record.topic, record.partition] for record in records]
        due = [
            (record, ledger)
            for record, ledger in zip(records, ledgers, strict=True)
            if ledger.start(record.offset)
        ]
        if any(ledger.suspicion.is_wary_of(record.offset) for record, ledger in due):
            await self._commit_ahead()
        others = []
        for record, ledger in due:
            if ledger.suspicion.is_suspect(record.offset):
                await self._run_alone(record, ledger)
            else:
                others.append((record, ledger))
        await self._quarantine.until_lifted()
        if self.is_open:
            for record, ledger in others:
                self._run(record, ledger)

    async def skip_gaps(self) -> None:
        """Call only when every record that was fetched has been passed to `start`."""
        for partition, ledger in self.ledgers.items():
            # A position that is not known yet would be waited for.
            with contextlib.suppress(TimeoutError, KafkaError):
                async with asyncio.timeout(0):
                    position = await self._consumer.position(partition)
                if self.is_open:
                    ledger.skip_to(position)

    async def drain(self, seconds: float) -> None:
        if self._sizes:
            await asyncio.wait(list(self._sizes), timeout=seconds)

    async def hand_over(self) -> None:
        """Stop ranking, wait for the results that are on their way, and commit. May be called twice."""
        self.is_open = False
        self._handing_over = self._handing_over or asyncio.create_task(self._hand_over())
        await asyncio.shield(self._handing_over)

    async def _hand_over(self) -> None:
        self._committing.cancel()
        for task in self._sizes.keys() - self._delivering:
            task.cancel()
        await self.drain(DELIVERY_TIMEOUT_S)
        for task in self._sizes:
            task.cancel()
        await self._committer.close()

    async def _commit_ahead(self) -> None:
        while self.is_open:
            if await self._committer.commit():
                return
            await asyncio.sleep(COMMIT_RETRY_S)

    async def _run_alone(self, record: ConsumerRecord, ledger: Ledger) -> None:
        async with self._quarantine.alone():
            ledger.suspicion.running_alone = record.offset
            await self._commit_ahead()
            if self.is_open:
                strikes = ledger.suspicion.strikes(record.offset)
                log.info("running a record alone after crashes", source=source_of(record), strikes=strikes)
                await asyncio.wait([self._run(record, ledger, strikes)])
                # Its strike is taken back before anything else can crash the worker.
                await self._commit_ahead()

    def _run(self, record: ConsumerRecord, ledger: Ledger, strikes: int = 0) -> asyncio.Task[None]:
        task = self._tasks.create_task(self._answer(record, ledger, strikes))
        self._sizes[task] = size = size_of(record)
        self._budget.take(size)
        task.add_done_callback(self._release)
        return task

    def _release(self, task: asyncio.Task[None]) -> None:
        self._delivering.discard(task)
        self._budget.release(self._sizes.pop(task))

    async def _answer(self, record: ConsumerRecord, ledger: Ledger, strikes: int) -> None:
        answer = await self._responder.prepare(record, strikes)
        # A wait for Kafka may be long, and a death during it is not the record's doing.
        ledger.suspicion.running_alone = None
        self._delivering.add(asyncio.current_task())
        await self._responder.deliver(record, answer)
        ledger.finish(record.offset)
