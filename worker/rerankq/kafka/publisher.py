"""Writes results and dead letters. Each call returns only when Kafka has acknowledged the record."""

import asyncio
import re
from collections.abc import Iterator
from functools import partial

from aiokafka import AIOKafkaProducer, ConsumerRecord
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import BrokerResponseError, MessageSizeTooLargeError, TopicAuthorizationFailedError
from cachetools import TTLCache

from rerankq.config.kafka import TOPIC_NAME, KafkaConfig
from rerankq.kafka.connection.retrying import persistently
from rerankq.kafka.connection.sending import send
from rerankq.kafka.headers import ERROR_CODE, ERROR_MESSAGE, OMITTED, SOURCE, ReplyAddress
from rerankq.messages import Failure, Result

# How long a broker gets to create a reply topic, if that is its policy, and how long a finding is kept.
REPLY_TOPIC_WAIT_S = 3
FINDING_KEPT_S = 10

MAX_ID_CHARACTERS = 1000


class ReplyTopicError(Exception):
    """A request named a reply topic that cannot be used. The message says why."""


def source_of(record: ConsumerRecord) -> str:
    return f"{record.topic}:{record.partition}:{record.offset}"


class Publisher:
    """Retries for as long as Kafka is away or refuses the worker's own topics."""

    def __init__(self, producer: AIOKafkaProducer, admin: AIOKafkaAdminClient, config: KafkaConfig) -> None:
        self._producer = producer
        self._admin = admin
        self._config = config
        self._topic_exists: TTLCache[str, bool] = TTLCache(1000, FINDING_KEPT_S)

    async def check_reply_topic(self, topic: str) -> None:
        """Raise `ReplyTopicError` unless the topic is allowed and exists."""
        if (exists := self._topic_exists.get(topic)) is None:
            if not re.fullmatch(TOPIC_NAME, topic) or not self._config.allows_reply_to(topic):
                raise ReplyTopicError(f"the reply topic {topic[:250]!r} is not allowed by kafka.reply_topics")
            exists = self._topic_exists[topic] = await persistently(
                "find a topic", partial(self._exists, topic)
            )
        if not exists:
            raise ReplyTopicError(f"the reply topic {topic!r} does not exist, or the worker may not see it")

    async def reply(
        self, result: Result, key: bytes | None, address: ReplyAddress, default_topic: str
    ) -> Result:
        """Publish and return the result, or as much of it as the topic takes. May raise `ReplyTopicError`."""
        topic = address.topic or default_topic

        async def attempt() -> Result:
            try:
                return await self._send_what_fits(topic, result, key, address)
            except BrokerResponseError as error:
                # A topic that was deleted fails like one whose leader is moving.
                if topic == default_topic or (error.retriable and topic in await self._admin.list_topics()):
                    raise
                raise ReplyTopicError(f"the reply topic {topic!r} refused: {type(error).__name__}") from error

        return await persistently(f"write to {topic}", attempt)

    async def dead_letter(self, record: ConsumerRecord, failure: Failure) -> None:
        """Copy the record byte for byte or, where that is too large, leave a pointer to it."""
        cause = [
            (ERROR_CODE, failure.code.encode()),
            (ERROR_MESSAGE, failure.message.encode()),
            (SOURCE, source_of(record).encode()),
        ]
        topic = self._config.dlq_topic
        # aiokafka cannot send a record with neither key nor value.
        value = b"" if record.value is None and record.key is None else record.value

        async def attempt() -> None:
            if not (
                await send(self._producer, topic, value, record.key, [*record.headers, *cause])
                or await send(self._producer, topic, b"", None, [*cause, (OMITTED, b"true")])
            ):
                raise MessageSizeTooLargeError

        await persistently(f"write to {topic}", attempt)

    async def _exists(self, topic: str) -> bool:
        try:
            await asyncio.wait_for(self._producer.partitions_for(topic), REPLY_TOPIC_WAIT_S)
        except TopicAuthorizationFailedError:
            return False
        except TimeoutError:
            # Silence could also mean that the broker is away, in which case this raises.
            return topic in await self._admin.list_topics()
        return True

    async def _send_what_fits(
        self, topic: str, result: Result, key: bytes | None, address: ReplyAddress
    ) -> Result:
        for form in _ever_smaller(result):
            if await send(self._producer, topic, form.to_json(), key, address.echoed, address.partition):
                return form
        # The key or the headers alone are too large, or else the topic takes nothing.
        if await send(self._producer, topic, form.to_json(), None, (), address.partition):
            return form
        raise MessageSizeTooLargeError


def _ever_smaller(result: Result) -> Iterator[Result]:
    yield result
    if result.results and "document" in result.results[0].model_fields_set:
        ranking = [ranked.model_dump(exclude={"document"}) for ranked in result.results]
        warnings = [*result.warnings, "documents_omitted"]
        yield Result.model_validate(result.model_dump() | {"results": ranking, "warnings": warnings})
    too_large = result.error or Failure(code="too_large", message="the result is larger than its topic takes")
    yield Result.of("error", id=result.id, metadata=result.metadata, error=too_large)
    yield Result.of(
        "error", id=result.id if len(str(result.id)) <= MAX_ID_CHARACTERS else None, error=too_large
    )
