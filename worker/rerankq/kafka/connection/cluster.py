"""Connections to a cluster, and the topics that rerankq needs there."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.errors import (
    KafkaConnectionError,
    KafkaError,
    TopicAlreadyExistsError,
    UnsupportedSaslMechanismError,
    for_code,
)
from aiokafka.protocol.metadata import MetadataRequest

from rerankq.config import Config, KafkaConfig
from rerankq.errors import BrokerError
from rerankq.kafka.connection import batches
from rerankq.kafka.connection.security import security_options
from rerankq.kafka.connection.sending import MAX_BATCH_BYTES
from rerankq.logs import log

CONNECT_TIMEOUT_S = 15
DIAGNOSIS_TIMEOUT_S = 3
CLOSE_TIMEOUT_S = 3

# Room above the request limit for headers, and so that a request just past it gets an answer.
RECORD_HEADROOM_BYTES = 2**20


def max_record_bytes(config: Config) -> int:
    return config.limits.max_message_bytes + RECORD_HEADROOM_BYTES


def admin(config: Config) -> contextlib.AbstractAsyncContextManager[AIOKafkaAdminClient]:
    return _connected(AIOKafkaAdminClient, config)


def producer(config: Config, **options: Any) -> contextlib.AbstractAsyncContextManager[AIOKafkaProducer]:
    sizes = {"max_request_size": max_record_bytes(config), "max_batch_size": MAX_BATCH_BYTES}
    # Not idempotent: one failed batch would leave that kind of producer out of sequence for good.
    return _connected(AIOKafkaProducer, config, acks="all", **sizes, **options)


def consumer(config: Config, **options: Any) -> contextlib.AbstractAsyncContextManager[AIOKafkaConsumer]:
    return _connected(
        AIOKafkaConsumer,
        config,
        enable_auto_commit=False,
        auto_offset_reset="earliest",
        isolation_level="read_committed",
        **options,
    )


def check_alive(client: AIOKafkaConsumer | AIOKafkaProducer) -> None:
    """aiokafka neither restarts a background task that has ended, nor works without it."""
    if isinstance(client, AIOKafkaProducer):
        tasks = [client._sender.sender_task]
    else:
        tasks = [client._fetcher.error_future, client._coordinator._coordination_task]
    if any(task.done() for task in tasks):
        raise BrokerError("the Kafka client has failed, and only a new worker can go on")


@contextlib.asynccontextmanager
async def _connected(kind: Any, config: Config, **options: Any) -> AsyncIterator[Any]:
    servers = config.kafka.bootstrap_servers
    client = kind(bootstrap_servers=servers, client_id="rerankq", **security_options(config.kafka), **options)
    try:
        try:
            with batches.tolerated(max(config.worker.max_in_flight_bytes, max_record_bytes(config))):
                await asyncio.wait_for(client.start(), CONNECT_TIMEOUT_S)
        except (KafkaError, OSError, ValueError) as error:
            raise BrokerError(f"cannot reach Kafka at {servers}: {await _diagnose(config.kafka)}") from error
        yield client
    finally:
        # With the broker away, closing hangs or raises CancelledError. A task of its own contains both.
        closing = asyncio.create_task(client.close() if kind is AIOKafkaAdminClient else client.stop())
        await asyncio.wait([closing], timeout=CLOSE_TIMEOUT_S)
        closing.cancel()


async def _diagnose(kafka: KafkaConfig) -> str:
    """aiokafka only logs why it could not connect, so one connection is tried by hand."""
    try:
        host, port, _ = collect_hosts(kafka.bootstrap_servers, randomize=False)[0]
        async with asyncio.timeout(DIAGNOSIS_TIMEOUT_S):
            with contextlib.closing(await create_conn(host, port, **security_options(kafka))) as connection:
                await connection.send(MetadataRequest([]))
    except ssl.SSLCertVerificationError as error:
        return (
            f"its certificate is not trusted ({error.verify_message}); check kafka.ssl_ca_file and the host"
        )
    except (KafkaConnectionError, ssl.SSLError, ConnectionResetError):
        return "it hung up; check kafka.security_protocol, and whether it wants a client certificate"
    except UnsupportedSaslMechanismError:
        return f"it does not offer the kafka.sasl_mechanism {kafka.sasl_mechanism}"
    except KafkaError as error:
        return f"it refused the login ({type(error).__name__}); check kafka.sasl_username and the password"
    except (OSError, ValueError) as error:
        return f"{type(error).__name__}; check the address, or run `rerankq broker` for a local one"
    return "it answered too late"


async def has_brokers(bootstrap_servers: str) -> bool:
    client = AIOKafkaAdminClient(bootstrap_servers=bootstrap_servers, request_timeout_ms=2000)
    try:
        await client.start()
        return bool((await client.describe_cluster())["brokers"])
    except (KafkaError, OSError):
        return False
    finally:
        await client.close()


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
