"""Receives a client's results, on one partition of a results topic."""

import asyncio
import contextlib
import random
import uuid
from collections.abc import AsyncIterator, Iterator

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError

from rerankq.config import Config
from rerankq.errors import BrokerError
from rerankq.kafka.connection import cluster
from rerankq.kafka.connection.batches import Unreadable
from rerankq.kafka.connection.retrying import warn_rarely
from rerankq.kafka.headers import CORRELATION_ID, Headers, asking_for_reply

FETCH_RETRY_S = 0.5


class Inbox:
    """Joins no group, so any number of clients can listen, each to a small part of the traffic."""

    def __init__(self, consumer: AIOKafkaConsumer, partition: int) -> None:
        self._consumer = consumer
        self._partition = partition
        self._awaited: dict[bytes | None, asyncio.Future[bytes]] = {}

    @contextlib.contextmanager
    def expect(self) -> Iterator[tuple[Headers, asyncio.Future[bytes]]]:
        """The headers to send with a request, and the first result that will answer them."""
        correlation_id = uuid.uuid4().hex.encode()
        reply = self._awaited[correlation_id] = asyncio.get_running_loop().create_future()
        try:
            yield asking_for_reply(correlation_id, self._partition), reply
        finally:
            del self._awaited[correlation_id]

    async def listen(self) -> None:
        while True:
            try:
                record = await self._consumer.getone()
            except KafkaError as error:
                warn_rarely("cannot read results; retrying", error)
                await asyncio.sleep(FETCH_RETRY_S)
                continue
            reply = self._awaited.get(dict(record.headers).get(CORRELATION_ID))
            if reply and not reply.done() and not isinstance(record.value, Unreadable):
                reply.set_result(record.value)


@contextlib.asynccontextmanager
async def open_inbox(config: Config, topic: str, partitions: set[int]) -> AsyncIterator[Inbox]:
    partition = TopicPartition(topic, random.choice(list(partitions)))
    async with cluster.consumer(config) as consumer:
        consumer.assign([partition])
        # The position is fixed before any request is sent, so no reply can come too quickly to be seen.
        try:
            consumer.seek(partition, (await consumer.end_offsets([partition]))[partition])
        except KafkaError as error:
            raise BrokerError(f"cannot read the topic {topic}: {error!r}") from error
        inbox = Inbox(consumer, partition.partition)
        listening = asyncio.create_task(inbox.listen())
        try:
            yield inbox
        finally:
            listening.cancel()
