"""The async client: request and reply through Kafka."""

import asyncio
import contextlib
import random
import time
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, Self

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.errors import CorruptRecordException, KafkaError

from rerankq_client.connection import (
    ensure_topics,
    logger,
    open_admin,
    open_consumer,
    open_producer,
    send_record,
)
from rerankq_client.errors import BrokerError, RerankTimeoutError
from rerankq_client.headers import CORRELATION_ID, Headers, reply_headers
from rerankq_client.messages import Request, Result, build_request, too_many_bytes
from rerankq_client.settings import ClientConfig

DEFAULT_TIMEOUT_S = 60.0
FETCH_RETRY_S = 0.5


class RerankClient:
    """An async client, which connects on entering `async with` and serves any number of concurrent calls.

    A request with a deadline gets a result by then: the first-stage order, as `fallback`, if no worker
    answered. One without raises `RerankTimeoutError` after `timeout` seconds, or never if that is None.
    """

    def __init__(
        self,
        bootstrap_servers: str | None = None,
        *,
        config: ClientConfig | Path | str | None = None,
        bulk: bool = False,
        timeout: float | None = DEFAULT_TIMEOUT_S,
    ) -> None:
        self.config = ClientConfig.load(config, bootstrap_servers=bootstrap_servers)
        self._requests_topic, self._results_topic = self.config.kafka.topics(bulk=bulk)
        self._timeout = timeout
        self._producer: AIOKafkaProducer
        self._replies: ReplyConsumer | None = None
        self._resources = AsyncExitStack()

    async def __aenter__(self) -> Self:
        config = self.config
        async with open_admin(config) as admin:
            await ensure_topics(admin, config, [self._requests_topic, self._results_topic])
        async with AsyncExitStack() as resources:
            self._producer = await resources.enter_async_context(open_producer(config))
            await self._producer.partitions_for(self._requests_topic)
            partitions = await self._producer.partitions_for(self._results_topic)
            partition = TopicPartition(self._results_topic, random.choice(list(partitions)))
            self._replies = await resources.enter_async_context(_open_reply_consumer(config, partition))
            self._resources = resources.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._replies = None
        await self._resources.aclose()

    async def rerank(
        self, query: str, documents: Sequence[str | dict[str, Any] | None], **options: Any
    ) -> Result:
        """Ranks `documents`. The options are a request's other fields, such as `top_n` and `deadline_ms`."""
        return await self.submit(build_request(query, documents, **options))

    async def submit(self, request: Request) -> Result:
        """Sends a request and returns its result. One that a worker refuses has the status `error`."""
        if self._replies is None:
            raise RuntimeError("use a RerankClient inside `async with`, which connects it")
        value = request.to_json()
        started = time.monotonic()
        allowed_s = request.seconds_allowed(time.time())
        if problem := too_many_bytes(len(value), self.config.limits.max_message_bytes):
            return Result.refusing(request, "too_large", problem)
        if allowed_s is not None and allowed_s <= 0:
            return Result.unranked(request, "deadline", 0)
        try:
            async with asyncio.timeout(self._timeout if allowed_s is None else allowed_s):
                return await self._exchange(self._replies, request, value)
        except (TimeoutError, KafkaError) as error:
            if allowed_s is not None:
                return Result.unranked(request, "timeout", time.monotonic() - started)
            if isinstance(error, KafkaError):
                raise BrokerError(f"cannot write to {self._requests_topic}: {error!r}") from error
            raise RerankTimeoutError(self.timeout_message(self._timeout)) from None

    def timeout_message(self, seconds: float | None) -> str:
        servers = self.config.kafka.bootstrap_servers
        return f"no result within {seconds:g} s: is a worker serving {self._requests_topic} at {servers}?"

    async def _exchange(self, replies: "ReplyConsumer", request: Request, value: bytes) -> Result:
        with replies.expect() as (headers, reply):
            if not await send_record(self._producer, self._requests_topic, value, None, headers):
                problem = f"the message has {len(value):,} bytes, more than {self._requests_topic} takes"
                return Result.refusing(request, "too_large", problem)
            return Result.model_validate_json(await reply)


class ReplyConsumer:
    """Reads one partition of the results topic, and gives each result to the call that waits for it.

    It joins no group, so any number of clients can listen, each to a small part of the traffic.
    """

    def __init__(self, consumer: AIOKafkaConsumer, partition: TopicPartition) -> None:
        self._consumer = consumer
        self._partition = partition
        self._awaited: dict[bytes | None, asyncio.Future[bytes]] = {}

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
        is_failing = False
        while True:
            try:
                record = await self._consumer.getone()
            except (CorruptRecordException, UnicodeDecodeError):
                # aiokafka would raise for the same record for ever.
                self._consumer.seek(self._partition, await self._consumer.position(self._partition) + 1)
            except KafkaError as error:
                if not is_failing:
                    logger.warning("cannot read results; retrying", extra={"error": type(error).__name__})
                is_failing = True
                await asyncio.sleep(FETCH_RETRY_S)
            else:
                is_failing = False
                reply = self._awaited.get(dict(record.headers).get(CORRELATION_ID))
                if reply and not reply.done():
                    reply.set_result(record.value)


@contextlib.asynccontextmanager
async def _open_reply_consumer(
    config: ClientConfig, partition: TopicPartition
) -> AsyncIterator[ReplyConsumer]:
    async with open_consumer(config) as consumer:
        consumer.assign([partition])
        # The position is fixed before any request is sent, so no reply can come too quickly to be seen.
        try:
            ends = await consumer.end_offsets([partition])
        except KafkaError as error:
            raise BrokerError(f"cannot read the topic {partition.topic}: {error!r}") from error
        consumer.seek(partition, ends[partition])
        replies = ReplyConsumer(consumer, partition)
        listening = asyncio.create_task(replies.listen())
        try:
            yield replies
        finally:
            listening.cancel()
