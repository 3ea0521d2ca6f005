"""Connections to Kafka, for clients and workers: security, topic creation and sending a record."""

import asyncio
import contextlib
import logging
import ssl
import time
from collections.abc import AsyncIterator
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import (
    BrokerResponseError,
    KafkaConnectionError,
    KafkaError,
    MessageSizeTooLargeError,
    RecordListTooLargeError,
    TopicAlreadyExistsError,
    UnsupportedSaslMechanismError,
    for_code,
)
from aiokafka.helpers import create_ssl_context

from rerankq_client.aiokafka_compat import (
    default_partition,
    keep_passwords_out_of_logs,
    record_bytes,
    topic_with_default_replication,
    try_first_server,
)
from rerankq_client.errors import BrokerError, ConfigError
from rerankq_client.headers import Headers
from rerankq_client.settings import ClientConfig, KafkaConfig

CONNECT_TIMEOUT_S = 15
DIAGNOSIS_TIMEOUT_S = 3
CLOSE_TIMEOUT_S = 3

# Room above the request limit for headers, and so that a request just past the limit gets an answer.
RECORD_HEADROOM_BYTES = 2**20
# A partition takes one batch for each round trip, and aiokafka's 16 KiB would hold only a few results.
MAX_BATCH_BYTES = 256 * 2**10
STICKY_S = 0.01

logger = logging.getLogger("rerankq")


def max_record_bytes(config: ClientConfig) -> int:
    return config.limits.max_message_bytes + RECORD_HEADROOM_BYTES


def open_admin(config: ClientConfig) -> contextlib.AbstractAsyncContextManager[AIOKafkaAdminClient]:
    return _connected(AIOKafkaAdminClient, config.kafka)


def open_producer(
    config: ClientConfig, **options: Any
) -> contextlib.AbstractAsyncContextManager[AIOKafkaProducer]:
    sizes = {"max_request_size": max_record_bytes(config), "max_batch_size": MAX_BATCH_BYTES}
    # Not idempotent: one failed batch would leave an idempotent producer out of sequence for good.
    return _connected(AIOKafkaProducer, config.kafka, acks="all", **sizes, **options)


def open_consumer(
    config: ClientConfig, **options: Any
) -> contextlib.AbstractAsyncContextManager[AIOKafkaConsumer]:
    return _connected(
        AIOKafkaConsumer,
        config.kafka,
        enable_auto_commit=False,
        auto_offset_reset="earliest",
        isolation_level="read_committed",
        **options,
    )


@contextlib.asynccontextmanager
async def _connected(kind: Any, kafka: KafkaConfig, **options: Any) -> AsyncIterator[Any]:
    servers = kafka.bootstrap_servers
    client = kind(bootstrap_servers=servers, client_id="rerankq", **_security_options(kafka), **options)
    try:
        try:
            await asyncio.wait_for(client.start(), CONNECT_TIMEOUT_S)
        except (KafkaError, OSError, ValueError) as error:
            raise BrokerError(f"cannot reach Kafka at {servers}: {await _diagnose(kafka)}") from error
        yield client
    finally:
        # With the broker down, closing hangs or raises CancelledError. A separate task contains both.
        closing = asyncio.create_task(client.close() if kind is AIOKafkaAdminClient else client.stop())
        await asyncio.wait([closing], timeout=CLOSE_TIMEOUT_S)
        closing.cancel()


async def _diagnose(kafka: KafkaConfig) -> str:
    """Why a client could not connect."""
    try:
        async with asyncio.timeout(DIAGNOSIS_TIMEOUT_S):
            await try_first_server(kafka.bootstrap_servers, **_security_options(kafka))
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


# Security


def _security_options(kafka: KafkaConfig) -> dict[str, Any]:
    options: dict[str, Any] = {"security_protocol": kafka.security_protocol}
    if kafka.uses_tls:
        options["ssl_context"] = _tls_context(kafka)
    if kafka.uses_sasl:
        keep_passwords_out_of_logs()
        options |= {
            "sasl_mechanism": kafka.sasl_mechanism,
            "sasl_plain_username": kafka.sasl_username,
            "sasl_plain_password": _sasl_password(kafka),
        }
    return options


def _tls_context(kafka: KafkaConfig) -> Any:
    files = {"cafile": kafka.ssl_ca_file, "certfile": kafka.ssl_cert_file, "keyfile": kafka.ssl_key_file}
    # With no password at all, OpenSSL would ask for one on the terminal.
    password = kafka.ssl_key_password.get_secret_value() if kafka.ssl_key_password else ""
    try:
        return create_ssl_context(**files, password=password)
    except OSError as error:
        named = ", ".join(str(path) for path in files.values() if path)
        is_unparsed = isinstance(error, ssl.SSLError)
        cause = (
            "they must be PEM, with the key's right kafka.ssl_key_password" if is_unparsed else error.strerror
        )
        raise ConfigError(f"cannot load the TLS files {named}: {cause}") from error


def _sasl_password(kafka: KafkaConfig) -> str:
    if path := kafka.sasl_password_file:
        try:
            return path.read_text(encoding="utf-8-sig").rstrip("\n")
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"cannot read kafka.sasl_password_file, {path}: {type(error).__name__}"
            ) from None
    return kafka.sasl_password.get_secret_value() if kafka.sasl_password else ""


# Topics


async def ensure_topics(admin: AIOKafkaAdminClient, config: ClientConfig, names: list[str]) -> None:
    """Creates those of `names` that are missing. Raises `BrokerError` if that is not allowed."""
    try:
        missing = sorted(set(names) - set(await admin.list_topics()))
        if not missing:
            return
        response = await admin.create_topics([_new_topic(name, config) for name in missing])
    except KafkaError as error:
        raise BrokerError(f"cannot list or create topics: {error!r}") from error
    for name, code, *_ in response.topic_errors:
        if not code:
            logger.info("created topic", extra={"topic": name, "partitions": config.kafka.partitions})
        elif code != TopicAlreadyExistsError.errno:
            raise BrokerError(
                f"the topic {name} is missing, and creating it failed: {for_code(code).__name__}"
            )


def _new_topic(name: str, config: ClientConfig) -> NewTopic:
    settings = {"max.message.bytes": str(max_record_bytes(config))}
    if name in (config.kafka.requests_topic, config.kafka.bulk_requests_topic):
        # Deadlines count from this timestamp, so it should come from one clock.
        settings["message.timestamp.type"] = "LogAppendTime"
    return topic_with_default_replication(name, config.kafka.partitions, settings)


# Sending


def sticky_partition(key: bytes | None, partitions: list[int], available: list[int]) -> int:
    """A partitioner under which keyless records that leave together share a batch, as in the Java client."""
    if key is not None or not available:
        return default_partition(key, partitions, available)
    return available[int(time.monotonic() / STICKY_S) % len(available)]


async def send_record(
    producer: AIOKafkaProducer,
    topic: str,
    value: bytes | None,
    key: bytes | None,
    headers: Headers,
    partition: int | None = None,
) -> bool:
    """Returns True once Kafka has acknowledged the record, or False if the record is too large."""
    if partition is not None and partition not in await producer.partitions_for(topic):
        partition = None
    headers = list(headers)
    try:
        try:
            await producer.send_and_wait(topic, value, key, partition, headers=headers)
        except BrokerResponseError as error:
            # Kafka refuses a whole batch for one record's fault, or for their total size.
            was_alone = record_bytes(key, value, headers) > MAX_BATCH_BYTES
            if error.retriable or was_alone:
                raise
            if partition is None:
                partitions = sorted(await producer.partitions_for(topic))
                partition = sticky_partition(key, partitions, partitions)
            alone = producer.create_batch()
            alone.append(timestamp=None, key=key, value=value, headers=headers)
            alone.close()
            acknowledgement = await producer.send_batch(alone, topic, partition=partition)
            await acknowledgement
    except (MessageSizeTooLargeError, RecordListTooLargeError):
        return False
    return True
