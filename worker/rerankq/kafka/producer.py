"""Publishes results and dead letters. Each call returns only when Kafka has acknowledged the record."""

import asyncio
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from aiokafka import AIOKafkaProducer, ConsumerRecord
from aiokafka.errors import BrokerResponseError, MessageSizeTooLargeError
from cachetools import TTLCache

from rerankq.codecs import Codec, codec_for
from rerankq.kafka.health import FIRST_RETRY_S, retry_forever
from rerankq.logs import log_throttled
from rerankq_client.aiokafka_compat.clients import InvalidRecordError
from rerankq_client.aiokafka_compat.network import ClusterClient
from rerankq_client.connection import is_transient, send_record
from rerankq_client.headers import (
    ECHOED,
    ERROR_CODE,
    ERROR_MESSAGE,
    NEST_IS_LAST,
    OMITTED,
    REPLY_PARTITION,
    REPLY_TOPICS,
    SOURCE,
    Headers,
    is_from_nest,
    read_partition,
)
from rerankq_client.messages import Failure, Result
from rerankq_client.settings import TOPIC_NAME, KafkaConfig

# How long a reply topic gets to appear, since its reader may have only just created it.
REPLY_TOPIC_WAIT_S = 3
REPLY_TOPIC_CACHE_S = 10
NEEDS_KEYS_CACHE_S = 60
MAX_ID_CHARACTERS = 1000


def source_of(record: ConsumerRecord) -> str:
    return f"{record.topic}:{record.partition}:{record.offset}"


class ReplyTopicError(Exception):
    """A request named a reply topic that cannot be used. The message says why."""


@dataclass(frozen=True, slots=True)
class ReplyAddress:
    """Where and how a request wants its result."""

    topic: str | None
    partition: int | None
    key: bytes | None
    headers: Headers
    codec: Codec
    source: str

    @classmethod
    def of(cls, record: ConsumerRecord) -> Self:
        latest = dict(record.headers)
        topic = next((latest[name] for name in REPLY_TOPICS if latest.get(name)), None)
        partition = latest.get(REPLY_PARTITION) or b""
        echoed = [(name, value) for name, value in record.headers if name in ECHOED]
        return cls(
            topic=topic.decode(errors="replace") if topic else None,
            partition=read_partition(partition),
            key=record.key,
            headers=[*echoed, NEST_IS_LAST] if is_from_nest(partition) else echoed,
            codec=codec_for(record.value or b""),
            source=source_of(record),
        )


class ResultProducer:
    """Writes to the output topics, and retries while Kafka is down or refuses the worker's own topics."""

    def __init__(self, producer: AIOKafkaProducer, config: KafkaConfig) -> None:
        self._producer = producer
        self._network = ClusterClient.of(producer)
        self._config = config
        self._missing_topics: TTLCache[str, bool] = TTLCache(1000, REPLY_TOPIC_CACHE_S)
        self._needs_keys: TTLCache[str, bool] = TTLCache(1000, NEEDS_KEYS_CACHE_S)

    async def check_reply_topic(self, topic: str) -> None:
        """Raises `ReplyTopicError` unless the topic is allowed and exists."""
        if not re.fullmatch(TOPIC_NAME, topic) or not self._config.allows_reply_to(topic):
            raise ReplyTopicError(f"the reply topic {topic[:250]!r} is not allowed by kafka.reply_topics")
        if not await self._exists(topic):
            raise ReplyTopicError(f"the reply topic {topic!r} does not exist, or the worker may not see it")

    async def send_result(self, result: Result, address: ReplyAddress, default_topic: str) -> Result:
        """Publishes and returns the result, or as much as the topic takes. May raise `ReplyTopicError`."""
        topic = address.topic or default_topic

        async def attempt() -> Result:
            if topic != default_topic:
                await self.check_reply_topic(topic)  # It may have been deleted since.
            try:
                return await self._send_what_fits(topic, result, address)
            except BrokerResponseError as error:
                if topic == default_topic or is_transient(error):
                    raise
                raise ReplyTopicError(f"the reply topic {topic!r} refused: {type(error).__name__}") from error

        return await retry_forever(f"write to {topic}", attempt)

    async def send_dead_letter(self, record: ConsumerRecord, failure: Failure) -> None:
        """Copies the record byte for byte or, if that is too large, sends only headers that point to it."""
        source = source_of(record)
        cause = [
            (ERROR_CODE, failure.code.encode()),
            (ERROR_MESSAGE, failure.message.encode()),
            (SOURCE, source.encode()),
        ]
        topic = self._config.dlq_topic
        # aiokafka cannot send a record with neither key nor value.
        value = b"" if record.value is None and record.key is None else record.value

        async def attempt() -> None:
            if await self._send(topic, value, record.key, [*record.headers, *cause], source):
                return
            if not await self._send(topic, b"", None, [*cause, (OMITTED, b"true")], source):
                raise MessageSizeTooLargeError

        await retry_forever(f"write to {topic}", attempt)

    async def _exists(self, topic: str) -> bool:
        """Waits while Kafka is unreachable."""
        give_up_at = time.monotonic() + REPLY_TOPIC_WAIT_S
        while not self._network.partitions(topic):
            if topic in self._missing_topics:
                return False
            self._network.use_topic(topic)
            await self._network.refresh()
            if self._network.partitions(topic):
                break
            if self._network.heard_at > give_up_at:
                self._missing_topics[topic] = True
            await asyncio.sleep(FIRST_RETRY_S)
        return True

    async def _send_what_fits(self, topic: str, result: Result, address: ReplyAddress) -> Result:
        for form in _smaller_forms(result):
            value = address.codec.encode(form)
            if await self._send(
                topic, value, address.key, address.headers, address.source, address.partition
            ):
                return form
        # The key or the headers alone are too large, or else the topic takes nothing.
        if await self._send(topic, value, None, (), address.source, address.partition):
            return form
        raise MessageSizeTooLargeError

    async def _send(
        self,
        topic: str,
        value: bytes | None,
        key: bytes | None,
        headers: Headers,
        source: str,
        partition: int | None = None,
    ) -> bool:
        """As `send_record`. On a compacted topic, which needs a key, a record with none gets `source`."""
        if key is not None or topic not in self._needs_keys:
            try:
                return await send_record(self._producer, topic, value, key, headers, partition)
            except InvalidRecordError:
                if key is None:
                    self._needs_keys[topic] = True
                else:
                    log_throttled(f"{topic} refused a record, which is sent with another key", source)
        return await send_record(self._producer, topic, value, source.encode(), headers, partition)


def _smaller_forms(result: Result) -> Iterator[Result]:
    """The result, then the same without its documents, then shorter and shorter errors."""
    yield result
    if result.results and "document" in result.results[0].model_fields_set:
        ranking = [ranked.model_dump(exclude={"document"}) for ranked in result.results]
        warnings = [*result.warnings, "documents_omitted"]
        yield Result.model_validate(result.model_dump() | {"results": ranking, "warnings": warnings})
    too_large = result.error or Failure(code="too_large", message="the result is larger than its topic takes")
    yield Result.of("error", id=result.id, metadata=result.metadata, error=too_large)
    short_id = result.id if len(str(result.id)) <= MAX_ID_CHARACTERS else None
    yield Result.of("error", id=short_id, error=too_large)
