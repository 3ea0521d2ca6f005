"""A client's reader of the results topic."""

import asyncio
import contextlib
import random
import uuid
from collections.abc import AsyncIterator, Iterator

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import CorruptRecordException, KafkaError

from rerankq_client.aiokafka_compat.network import ClusterClient
from rerankq_client.connection import (
    check_alive,
    describe_error,
    is_transient,
    nearest_partition,
    open_consumer,
)
from rerankq_client.errors import BrokerError, BrokerOutageError
from rerankq_client.headers import CORRELATION_ID, Headers, reply_headers
from rerankq_client.settings import ClientConfig

POLL_TIMEOUT_MS = 500
FETCH_RETRY_S = 0.5


class ReplyConsumer:
    """Reads one partition of the results topic, and gives each result to the call that waits for it.

    It joins no group, so any number of clients can listen, each to a small part of the traffic.
    """

    def __init__(self, consumer: AIOKafkaConsumer, partition: TopicPartition) -> None:
        self._consumer = consumer
        self._network = ClusterClient.of(consumer)
        self._partition = partition
        self._topic_id = self._network.topic_ids.get(partition.topic)
        self._awaited: dict[bytes | None, asyncio.Future[bytes]] = {}
        self._read_error: BrokerError | None = None

    @property
    def problem(self) -> BrokerError | None:
        """Why no result can be read now."""
        if not self._network.partitions(self._partition.topic):
            return BrokerOutageError(f"the topic {self._partition.topic} is missing, or may not be seen")
        if not self._network.has_leader(self._partition):
            return BrokerOutageError(f"partition {self._partition.partition} of the results has no leader")
        return self._read_error

    def check_alive(self) -> None:
        check_alive(self._consumer)

    @contextlib.contextmanager
    def expect(self) -> Iterator[tuple[Headers, asyncio.Future[bytes]]]:
        """Yields the headers to send with a request, and a future for the first result that answers it."""
        correlation_id = uuid.uuid4().hex.encode()
        reply = self._awaited[correlation_id] = asyncio.get_running_loop().create_future()
        try:
            yield reply_headers(correlation_id, self._partition.partition), reply
        finally:
            del self._awaited[correlation_id]

    async def listen(self) -> None:
        while True:
            self._follow_recreated_topic()
            try:
                # One at a time, since a poll that fails drops the records that it had already taken.
                polled = await self._consumer.getmany(timeout_ms=POLL_TIMEOUT_MS, max_records=1)
            except (CorruptRecordException, UnicodeDecodeError):
                # aiokafka would raise for the same record for ever.
                self._consumer.seek(self._partition, await self._consumer.position(self._partition) + 1)
            except KafkaError as error:
                self._read_error = _cannot_read(self._partition.topic, error)
                await asyncio.sleep(FETCH_RETRY_S)
            else:
                self._read_error = None
                for record in polled.get(self._partition, ()):
                    reply = self._awaited.get(dict(record.headers).get(CORRELATION_ID))
                    if reply and not reply.done():
                        reply.set_result(record.value)

    def _follow_recreated_topic(self) -> None:
        topic, number = self._partition
        partitions, topic_id = self._network.partitions(topic), self._network.topic_ids.get(topic)
        if partitions and (topic_id != self._topic_id or number not in partitions):
            self._partition = TopicPartition(topic, nearest_partition(number, partitions))
            self._topic_id = topic_id
            self._consumer.assign([self._partition])
            self._consumer.seek(self._partition, 0)


@contextlib.asynccontextmanager
async def open_reply_consumer(config: ClientConfig, topic: str) -> AsyncIterator[ReplyConsumer]:
    async with open_consumer(config) as consumer:
        try:
            numbers = await ClusterClient.of(consumer).wait_for_topic(topic)
            partition = TopicPartition(topic, random.choice(list(numbers)))
            consumer.assign([partition])
            # The position is fixed before any request is sent, so no reply can come too quickly to be seen.
            ends = await consumer.end_offsets([partition])
        except KafkaError as error:
            raise _cannot_read(topic, error) from error
        consumer.seek(partition, ends[partition])
        replies = ReplyConsumer(consumer, partition)
        listening = asyncio.create_task(replies.listen())
        try:
            yield replies
        finally:
            listening.cancel()


def _cannot_read(topic: str, error: KafkaError) -> BrokerError:
    kind = BrokerOutageError if is_transient(error) else BrokerError
    return kind(f"cannot read the topic {topic}: {describe_error(error)}")
