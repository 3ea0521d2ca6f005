"""One assignment of partitions, from its start to its hand-over, and all the work done under it."""

import asyncio
from collections.abc import Callable, Collection

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.errors import KafkaError

from rerankq.kafka.ledger import Checkpoint, Ledger
from rerankq.kafka.responder import Responder
from rerankq.logs import log

COMMIT_INTERVAL_S = 1
COMMIT_TIMEOUT_S = 5
DELIVERY_TIMEOUT_S = 10


class Tenure:
    """Work and commits end with the tenure, so nothing of an old assignment can touch a new one."""

    def __init__(self, consumer: AIOKafkaConsumer, responder: Responder, tasks: asyncio.TaskGroup) -> None:
        self.ledgers: dict[TopicPartition, Ledger] = {}
        self.is_open = True
        self._consumer = consumer
        self._responder = responder
        self._tasks = tasks
        self._committed: dict[TopicPartition, Checkpoint] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self._delivering: set[asyncio.Task[None] | None] = set()
        self._committer = tasks.create_task(self._commit_regularly())
        self._handing_over: asyncio.Task[None] | None = None

    def resume(
        self, partitions: Collection[TopicPartition], committed: dict[TopicPartition, Checkpoint]
    ) -> None:
        """Call before the first `start`."""
        self._committed = committed
        self.ledgers = {partition: Ledger(committed.get(partition)) for partition in partitions}

    def start(self, record: ConsumerRecord, on_done: Callable[[], None]) -> None:
        """Answer the record, unless an earlier owner did. `on_done` is called however that ends."""
        ledger = self.ledgers[TopicPartition(record.topic, record.partition)]
        if not ledger.start(record.offset):
            on_done()
            return
        task = self._tasks.create_task(self._answer(record, ledger))
        self._answering.add(task)
        task.add_done_callback(self._answering.discard)
        task.add_done_callback(lambda _: on_done())

    async def drain(self, seconds: float) -> None:
        if self._answering:
            await asyncio.wait(self._answering, timeout=seconds)

    async def hand_over(self) -> None:
        """Stop ranking, wait for the results that are on their way, and commit. May be called twice."""
        self.is_open = False
        self._handing_over = self._handing_over or asyncio.create_task(self._hand_over())
        await asyncio.shield(self._handing_over)

    async def _hand_over(self) -> None:
        self._committer.cancel()
        for task in self._answering - self._delivering:
            task.cancel()
        await self.drain(DELIVERY_TIMEOUT_S)
        for task in self._answering:
            task.cancel()
        await self._commit()

    async def _answer(self, record: ConsumerRecord, ledger: Ledger) -> None:
        answer = await self._responder.prepare(record)
        self._delivering.add(asyncio.current_task())
        try:
            await self._responder.deliver(record, answer)
        finally:
            self._delivering.discard(asyncio.current_task())
        ledger.finish(record.offset)

    async def _commit_regularly(self) -> None:
        while True:
            await asyncio.sleep(COMMIT_INTERVAL_S)
            await self._commit()

    async def _commit(self) -> None:
        changed = {
            partition: checkpoint
            for partition, ledger in self.ledgers.items()
            if (checkpoint := ledger.checkpoint()) and checkpoint != self._committed.get(partition)
        }
        if not changed:
            return
        try:
            async with asyncio.timeout(COMMIT_TIMEOUT_S):
                await self._consumer.commit(changed)
        except (KafkaError, TimeoutError) as error:
            log.warning("cannot commit; some records may be answered twice", error=type(error).__name__)
        else:
            self._committed |= changed
