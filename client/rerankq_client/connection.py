"""Connections to Kafka, for clients and workers: security, topic creation and sending a record."""

import asyncio
import contextlib
import logging
import ssl
import time
from collections.abc import AsyncIterator, Collection
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import (
    BrokerResponseError,
    InvalidConfigurationError,
    InvalidReplicationFactorError,
    KafkaConnectionError,
    KafkaError,
    KafkaTimeoutError,
    MessageSizeTooLargeError,
    PolicyViolationError,
    RecordListTooLargeError,
    TopicAlreadyExistsError,
    UnsupportedSaslMechanismError,
    for_code,
)
from aiokafka.helpers import create_ssl_context

from rerankq_client.aiokafka_compat.clients import (
    cause_of_death,
    default_partition,
    limit_retries,
    topic_with_default_replication,
)
from rerankq_client.aiokafka_compat.network import (
    ClusterClient,
    NoBrokerAnsweredError,
    broker_answers,
    muted_logs,
)
from rerankq_client.aiokafka_compat.records import record_bytes
from rerankq_client.errors import BrokerError, BrokerOutageError, ConfigError, on_one_line
from rerankq_client.headers import Headers
from rerankq_client.settings import ClientConfig, KafkaConfig

DIAGNOSIS_TIMEOUT_S = 3
CLOSE_TIMEOUT_S = 3
BATCH_RETRIES_S = 3
TOPIC_APPEARS_WITHIN_S = 10

# Room above the request limit for headers, and so that a request just past the limit gets an answer.
RECORD_HEADROOM_BYTES = 2**20
# Managed clusters limit the size of a topic's records, often to this.
SMALLER_RECORD_BYTES = 8 * 2**20
# A partition takes one batch for each round trip, and aiokafka's 16 KiB would hold only a few results.
MAX_BATCH_BYTES = 256 * 2**10
STICKY_S = 0.01

CHECK_SECURITY = "check kafka.security_protocol, and whether it wants a client certificate"

logger = logging.getLogger("rerankq")


def max_record_bytes(config: ClientConfig) -> int:
    return config.limits.max_message_bytes + RECORD_HEADROOM_BYTES


def describe_error(error: BaseException) -> str:
    """An error of Kafka or of a connection to it, for a log or a message. None of them quotes a record."""
    name, text = type(error).__name__, on_one_line(error)
    if isinstance(error, BrokerError):
        return text
    return text if name in text else f"{name}: {text}".removesuffix(": ")


def is_transient(error: KafkaError) -> bool:
    return error.retriable or isinstance(error, KafkaTimeoutError)


def check_alive(client: AIOKafkaConsumer | AIOKafkaProducer) -> None:
    if cause := cause_of_death(client):
        raise BrokerError(f"the Kafka client has failed: {describe_error(cause)}") from cause


def open_admin(config: ClientConfig) -> contextlib.AbstractAsyncContextManager[AIOKafkaAdminClient]:
    return _connected(AIOKafkaAdminClient, config.kafka)


@contextlib.asynccontextmanager
async def open_producer(config: ClientConfig, **options: Any) -> AsyncIterator[AIOKafkaProducer]:
    sizes = {"max_request_size": max_record_bytes(config), "max_batch_size": MAX_BATCH_BYTES}
    # Not idempotent: one failed batch would leave an idempotent producer out of sequence for good.
    async with _connected(AIOKafkaProducer, config.kafka, acks="all", **sizes, **options) as producer:
        limit_retries(producer, BATCH_RETRIES_S)
        yield producer


def open_consumer(
    config: ClientConfig, **options: Any
) -> contextlib.AbstractAsyncContextManager[AIOKafkaConsumer]:
    defaults = {
        "enable_auto_commit": False,
        "auto_offset_reset": "earliest",
        "isolation_level": "read_committed",
    }
    return _connected(AIOKafkaConsumer, config.kafka, **(defaults | options))


@contextlib.asynccontextmanager
async def _connected(kind: Any, kafka: KafkaConfig, **options: Any) -> AsyncIterator[Any]:
    """Raises `BrokerOutageError` if waiting may help, and `BrokerError` or `ConfigError` if it cannot."""
    connection_options = {"client_id": "rerankq", **_security_options(kafka)}
    client = kind(bootstrap_servers=kafka.bootstrap_servers, **connection_options, **options)
    ClusterClient.install(client, connection_options)
    try:
        await _start(client, kafka)
        yield client
    finally:
        # With the broker down, closing hangs or raises CancelledError. A separate task contains both.
        with muted_logs():
            closing = asyncio.create_task(client.close() if kind is AIOKafkaAdminClient else client.stop())
        await asyncio.wait([closing], timeout=CLOSE_TIMEOUT_S)
        closing.cancel()
        ClusterClient.of(client).abort()


async def _start(client: Any, kafka: KafkaConfig, *, is_listening: bool = False) -> None:
    """Connects, and tells an outage from a wrong setting."""
    cannot_reach = f"cannot reach Kafka at {kafka.bootstrap_servers}"
    try:
        with muted_logs():
            await client.start()
    except ValueError as error:
        raise BrokerError(f"{cannot_reach}: it is not a list of host:port") from error
    except NoBrokerAnsweredError as error:
        for (host, port), cause in error.causes.items():
            if refusal := _refusal(cause, kafka, is_listening):
                raise BrokerError(f"{cannot_reach}: {refusal}") from error
            if _hung_up(cause) and await _is_listening(host, port, kafka):
                # Once more, since it may have only just started.
                await _start(client, kafka, is_listening=True)
                return
        hint = "check the address, or run `rerankq broker` for a local one"
        if any(map(_hung_up, error.causes.values())):
            hint = f"if it is up, {CHECK_SECURITY}"
        raise BrokerOutageError(f"{cannot_reach}: no answer from {error}; {hint}") from error


def _refusal(cause: Exception, kafka: KafkaConfig, is_listening: bool) -> str | None:
    """The wrong setting that this failure to connect shows, if any."""
    if isinstance(cause, ssl.SSLCertVerificationError):
        return (
            f"its certificate is not trusted ({cause.verify_message}); check kafka.ssl_ca_file and the host"
        )
    if isinstance(cause, UnsupportedSaslMechanismError):
        return f"it does not offer the kafka.sasl_mechanism {kafka.sasl_mechanism}"
    if isinstance(cause, BrokerResponseError):
        return f"it refused the login ({type(cause).__name__}); check kafka.sasl_username and the password"
    if _is_tls_alert(cause) or (is_listening and _hung_up(cause)):
        return f"it hung up; {CHECK_SECURITY}"
    return None


def _hung_up(cause: Exception) -> bool:
    return isinstance(cause, KafkaConnectionError | ssl.SSLError | ConnectionResetError)


def _is_tls_alert(cause: Exception) -> bool:
    error = cause.__cause__ or cause
    return isinstance(error, ssl.SSLError) and "ALERT" in str(error.reason)


async def _is_listening(host: str, port: int, kafka: KafkaConfig) -> bool:
    """Whether it would talk with other security. A load balancer with no broker behind it also hangs up."""
    if await broker_answers(host, port):
        return True
    return await (
        broker_answers(host, port, _tls_context(kafka)) if kafka.uses_tls else _speaks_tls(host, port)
    )


async def _speaks_tls(host: str, port: int) -> bool:
    try:
        async with asyncio.timeout(DIAGNOSIS_TIMEOUT_S):
            _, writer = await asyncio.open_connection(host, port, ssl=ssl.create_default_context())
    except OSError as error:
        return isinstance(error, ssl.SSLCertVerificationError)
    writer.close()
    return True


# Security


def _security_options(kafka: KafkaConfig) -> dict[str, Any]:
    options: dict[str, Any] = {"security_protocol": kafka.security_protocol}
    if kafka.uses_tls:
        options["ssl_context"] = _tls_context(kafka)
    if kafka.uses_sasl:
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
        missing = set(names) - set(await admin.list_topics())
        for name in sorted(missing):
            await _create_topic(admin, config, name)
        # Brokers learn of a new topic a moment after the controller.
        async with asyncio.timeout(TOPIC_APPEARS_WITHIN_S):
            while missing and missing - set(await admin.list_topics()):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
    except (KafkaError, OSError) as error:
        raise BrokerOutageError(f"cannot list or create topics: {describe_error(error)}") from error


async def _create_topic(admin: AIOKafkaAdminClient, config: ClientConfig, name: str) -> None:
    wanted_bytes, first_reason = max_record_bytes(config), None
    for record_bytes_limit in (wanted_bytes, min(wanted_bytes, SMALLER_RECORD_BYTES), None):
        response = await admin.create_topics([_new_topic(name, config, record_bytes_limit)])
        [(_, code, reason)] = response.topic_errors
        error = for_code(code)
        if error not in (PolicyViolationError, InvalidConfigurationError):
            break
        first_reason = first_reason or reason
    if not code:
        logger.info("created topic", extra={"topic": name, "partitions": config.kafka.partitions})
        if record_bytes_limit != wanted_bytes:
            details = {"topic": name, "max_bytes": record_bytes_limit or "default", "reason": first_reason}
            logger.warning("the topic takes smaller records than limits.max_message_bytes", extra=details)
    elif error is not TopicAlreadyExistsError:
        # There are too few brokers for the cluster's default replication only while some are down.
        kind = BrokerOutageError if error.retriable or error is InvalidReplicationFactorError else BrokerError
        raise kind(f"the topic {name} is missing, and creating it failed: {error.__name__}: {reason}")


def _new_topic(name: str, config: ClientConfig, record_bytes_limit: int | None) -> NewTopic:
    settings = {"max.message.bytes": str(record_bytes_limit)} if record_bytes_limit else {}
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


def nearest_partition(wanted: int, partitions: Collection[int]) -> int:
    """The partition that stands in for `wanted`. A client and a worker agree on it if a topic has shrunk."""
    return wanted % len(partitions)


async def send_record(
    producer: AIOKafkaProducer,
    topic: str,
    value: bytes | None,
    key: bytes | None,
    headers: Headers,
    partition: int | None = None,
) -> bool:
    """Returns True once Kafka has acknowledged the record, or False if the record is too large."""
    headers = list(headers)
    try:
        try:
            if partition is not None:
                partition = nearest_partition(partition, await producer.partitions_for(topic))
            with muted_logs():
                await producer.send_and_wait(topic, value, key, partition, headers=headers)
        except BrokerResponseError as error:
            # Kafka refuses a whole batch for one record's fault, or for their total size.
            was_alone = record_bytes(key, value, headers) > MAX_BATCH_BYTES
            if error.retriable or was_alone:
                raise
            partitions = sorted(await producer.partitions_for(topic))
            if partition is None:
                partition = sticky_partition(key, partitions, partitions)
            alone = producer.create_batch()
            alone.append(timestamp=None, key=key, value=value, headers=headers)
            alone.close()
            partition = nearest_partition(partition, partitions)
            acknowledgement = await producer.send_batch(alone, topic, partition=partition)
            await acknowledgement
    except (MessageSizeTooLargeError, RecordListTooLargeError):
        return False
    return True
