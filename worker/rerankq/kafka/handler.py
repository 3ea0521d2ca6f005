"""Answers one record: decode, rank, publish."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from aiokafka import ConsumerRecord

from rerankq.codecs import decode
from rerankq.config import Config
from rerankq.kafka.poison import poison_failure
from rerankq.kafka.producer import ReplyAddress, ReplyTopicError, ResultProducer, source_of
from rerankq.kafka.record_batches import UnreadableValue
from rerankq.logs import log
from rerankq.reranker import CompletedRequest, Ranker
from rerankq_client.messages import Failure, Request, Result


@dataclass(frozen=True, slots=True)
class PendingReply:
    """A result that is ready to be published."""

    request: Request | None
    result: Result
    address: ReplyAddress


class RecordHandler:
    """Answers the records of one requests topic, in two steps, of which only the second has any effect."""

    def __init__(
        self,
        config: Config,
        ranker: Ranker,
        producer: ResultProducer,
        on_completed: Callable[[CompletedRequest], None],
        *,
        bulk: bool,
    ) -> None:
        self.bulk = bulk
        self._config = config
        self._ranker = ranker
        self._producer = producer
        self._on_completed = on_completed
        _, self._results_topic = config.kafka.topics(bulk=bulk)

    async def prepare(self, record: ConsumerRecord, crash_count: int) -> PendingReply:
        """Decodes and ranks. It has no effect outside this process, so it may be cancelled at any point."""
        address = ReplyAddress.of(record)
        decoded = self._decode(record, crash_count)
        request = decoded if isinstance(decoded, Request) else None
        if address.topic and address.topic != self._results_topic:
            try:
                await self._producer.check_reply_topic(address.topic)
            except ReplyTopicError as error:
                return _reply_topic_refused(request, decoded, address, error)
        if isinstance(decoded, Result):
            return PendingReply(None, decoded, address)
        margin_ms = self._config.worker.publish_margin_ms
        result = await self._ranker.submit(
            decoded, sent_at=_sent_at(record), bulk=self.bulk, margin_ms=margin_ms
        )
        return PendingReply(decoded, result, address)

    async def deliver(self, record: ConsumerRecord, reply: PendingReply) -> None:
        """Returns once Kafka has acknowledged all. If cancelled, the result may have been published."""
        try:
            result = await self._producer.send_result(reply.result, reply.address, self._results_topic)
        except ReplyTopicError as error:
            await self.deliver(
                record, _reply_topic_refused(reply.request, reply.result, reply.address, error)
            )
            return
        if result.error:
            log.warning(
                "unusable record", request_id=result.id, source=source_of(record), code=result.error.code
            )
            await self._producer.send_dead_letter(record, result.error)
        self._on_completed(
            CompletedRequest(reply.request, result, record.headers, self.bulk, _sent_at(record))
        )

    def _decode(self, record: ConsumerRecord, crash_count: int) -> Request | Result:
        max_crashes = self._config.worker.max_crashes_alone
        if crash_count > max_crashes:
            # Decoding this record crashed a worker, so it is not decoded again.
            return Result.of("error", id=source_of(record), error=poison_failure(crash_count))
        decoded = decode(record.value or b"", source_of(record), self._config.limits)
        if crash_count == max_crashes:
            return _error_result(decoded, poison_failure(crash_count))
        if isinstance(record.value, UnreadableValue):
            return _error_result(decoded, record.value.failure)
        return decoded


def _sent_at(record: ConsumerRecord) -> float:
    return record.timestamp / 1000 if record.timestamp and record.timestamp > 0 else time.time()


def _error_result(message: Request | Result, failure: Failure) -> Result:
    return Result.of("error", id=message.id, metadata=message.metadata, error=failure)


def _reply_topic_refused(
    request: Request | None, message: Request | Result, address: ReplyAddress, error: ReplyTopicError
) -> PendingReply:
    """An error result, addressed to the default results topic."""
    result = _error_result(message, Failure(code="reply_topic_refused", message=str(error)))
    return PendingReply(request, result, replace(address, topic=None, partition=None))
