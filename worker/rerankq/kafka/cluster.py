"""Connections to a cluster, and the topics that rerankq needs there."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import (
    KafkaError,
    MessageSizeTooLargeError,
    RecordListTooLargeError,
    TopicAlreadyExistsError,
    for_code,
)

from rerankq.config import Config
from rerankq.errors import BrokerError
from rerankq.logs import log

CONNECT_TIMEOUT_S = 15
CLOSE_TIMEOUT_S = 3
MAX_RETRY_DELAY_S = 5

# Room above the request limit for headers, and so that a request just past it gets an answer.
RECORD_HEADROOM_BYTES = 2**20

TOO_LARGE = (MessageSizeTooLargeError, RecordListTooLargeError)

T = TypeVar("T")


def max_record_bytes(config: Config) -> int:
    return config.limits.max_message_bytes + RECORD_HEADROOM_BYTES


def admin(config: Config) -> contextlib.AbstractAsyncContextManager[AIOKafkaAdminClient]:
    return _connected(AIOKafkaAdminClient, config)


def producer(config: Config) -> contextlib.AbstractAsyncContextManager[AIOKafkaProducer]:
    # Not idempotent: one failed batch would leave that kind of producer out of sequence for good.
    return _connected(AIOKafkaProducer, config, acks="all", max_request_size=max_record_bytes(config))


def consumer(config: Config, **options: Any) -> contextlib.AbstractAsyncContextManager[AIOKafkaConsumer]:
    return _connected(
        AIOKafkaConsumer,
        config,
        enable_auto_commit=False,
        auto_offset_reset="earliest",
        isolation_level="read_committed",
        **options,
    )


@contextlib.asynccontextmanager
async def _connected(kind: Any, config: Config, **options: Any) -> AsyncIterator[Any]:
    servers = config.kafka.bootstrap_servers
    client = kind(bootstrap_servers=servers, client_id="rerankq", **options)
    try:
        try:
            await asyncio.wait_for(client.start(), CONNECT_TIMEOUT_S)
        except (KafkaError, OSError, ValueError) as error:
            raise BrokerError(
                f"cannot reach Kafka at {servers} ({type(error).__name__}); `rerankq broker` runs a local one"
            ) from error
        yield client
    finally:
        # With the broker away, closing hangs or raises CancelledError. A task of its own contains both.
        closing = asyncio.create_task(client.close() if kind is AIOKafkaAdminClient else client.stop())
        await asyncio.wait([closing], timeout=CLOSE_TIMEOUT_S)
        closing.cancel()


async def has_brokers(bootstrap_servers: str) -> bool:
    client = AIOKafkaAdminClient(bootstrap_servers=bootstrap_servers, request_timeout_ms=2000)
    try:
        await client.start()
        return bool((await client.describe_cluster())["brokers"])
    except (KafkaError, OSError):
        return False
    finally:
        await client.close()


async def persistently(what: str, attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeat `attempt` until Kafka lets it succeed."""
    delay_s = 0.1
    while True:
        try:
            return await attempt()
        except (KafkaError, OSError) as error:
            if delay_s >= 1:
                log.warning(f"cannot {what}; retrying", error=type(error).__name__)
        await asyncio.sleep(delay_s)
        delay_s = min(delay_s * 2, MAX_RETRY_DELAY_S)


async def ensure_topics(client: AIOKafkaAdminClient, config: Config, names: list[str]) -> None:
    """Create those of `names` that are missing. Raises if one is missing and may not be created."""
    try:
        if not (missing := sorted(set(names) - set(await client.list_topics()))):
            return
        response = await client.create_topics([_new_topic(name, config) for name in missing])
    except KafkaError as error:
        raise BrokerError(f"cannot list or create topics: {error!r}") from error
    for name, code, *_ in response.topic_errors:
        if not code:
            log.info("created topic", topic=name, partitions=config.kafka.partitions)
        elif code != TopicAlreadyExistsError.errno:
            raise BrokerError(
                f"the topic {name} is missing, and creating it failed: {for_code(code).__name__}"
            )


def _new_topic(name: str, config: Config) -> NewTopic:
    settings = {"max.message.bytes": str(max_record_bytes(config))}
    if name in (config.kafka.requests_topic, config.kafka.bulk_requests_topic):
        # Deadlines count from this timestamp, so it comes from one clock.
        settings["message.timestamp.type"] = "LogAppendTime"
    topic = NewTopic(name, config.kafka.partitions, replication_factor=1, topic_configs=settings)
    topic.replication_factor = -1  # The cluster's default, which NewTopic's constructor refuses.
    return topic
