"""Answers one record: decode, rank, publish."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from aiokafka import ConsumerRecord

from rerankq.codecs import decode
from rerankq.config import Config
from rerankq.kafka.poison import poison_failure
from rerankq.kafka.producer import ReplyAddress, ReplyTopicError, ResultProducer
from rerankq.kafka.record_batches import UnreadableValue
from rerankq.logs import log
from rerankq.reranker import CompletedRequest, Ranker, seconds_allowed
from rerankq_client.messages import Failure, Request, Result

# Larger ones are decoded on a thread, so that other requests get the event loop between the steps.
LARGE_RECORD_BYTES = 2**19


@dataclass(frozen=True, slots=True)
class PendingReply:
    """A result that is ready to be published."""

    request: Request | None
    result: Result
    address: ReplyAddress
    sent_at: float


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

    async def prepare(
        self,
        record: ConsumerRecord,
        sent_at: float,
        crash_count: int,
        may_start: Callable[[float | None], bool],
    ) -> PendingReply | None:
        """Decodes and ranks. It has no effect outside this process, so it may be cancelled at any point.

        Returns None if `may_start` refuses the request, given the seconds to its deadline.
        """
        address = ReplyAddress.of(record)
        if len(record.value or b"") > LARGE_RECORD_BYTES:
            decoded = await asyncio.to_thread(self._decode, record, address.source, crash_count)
        else:
            decoded = self._decode(record, address.source, crash_count)
        request = decoded if isinstance(decoded, Request) else None
        if address.topic and address.topic != self._results_topic:
            try:
                await self._producer.check_reply_topic(address.topic)
            except ReplyTopicError as error:
                return _reply_topic_refused(request, decoded, address, sent_at, error)
        if isinstance(decoded, Result):
            return PendingReply(None, decoded, address, sent_at)
        if not may_start(self._seconds_to_deadline(decoded, sent_at)):
            return None
        margin_ms = self._config.worker.publish_margin_ms
        result = await self._ranker.submit(decoded, sent_at=sent_at, bulk=self.bulk, margin_ms=margin_ms)
        return PendingReply(decoded, result, address, sent_at)

    async def deliver(self, record: ConsumerRecord, reply: PendingReply) -> None:
        """Returns once Kafka has acknowledged all. If cancelled, the result may have been published."""
        try:
            result = await self._producer.send_result(reply.result, reply.address, self._results_topic)
        except ReplyTopicError as error:
            await self.deliver(
                record, _reply_topic_refused(reply.request, reply.result, reply.address, reply.sent_at, error)
            )
            return
        if result.error:
            log.warning(
                "unusable record", request_id=result.id, source=reply.address.source, code=result.error.code
            )
            await self._producer.send_dead_letter(record, result.error)
        self._on_completed(CompletedRequest(reply.request, result, record.headers, self.bulk, reply.sent_at))

    def _seconds_to_deadline(self, request: Request, sent_at: float) -> float | None:
        allowed_s = seconds_allowed(self._config, request, sent_at, bulk=self.bulk)
        return None if allowed_s is None else sent_at + allowed_s - time.time()

    def _decode(self, record: ConsumerRecord, source: str, crash_count: int) -> Request | Result:
        max_crashes = self._config.worker.max_crashes_alone
        if crash_count > max_crashes:
            # Decoding this record crashed a worker, so it is not decoded again.
            return Result.of("error", id=source, error=poison_failure(crash_count))
        decoded = decode(record.value or b"", source, self._config.limits)
        if crash_count == max_crashes:
            return _error_result(decoded, poison_failure(crash_count))
        if isinstance(record.value, UnreadableValue):
            return _error_result(decoded, record.value.failure)
        return decoded


def _error_result(message: Request | Result, failure: Failure) -> Result:
    return Result.of("error", id=message.id, metadata=message.metadata, error=failure)


def _reply_topic_refused(
    request: Request | None,
    message: Request | Result,
    address: ReplyAddress,
    sent_at: float,
    error: ReplyTopicError,
) -> PendingReply:
    """An error result, addressed to the default results topic."""
    result = _error_result(message, Failure(code="reply_topic_refused", message=str(error)))
    return PendingReply(request, result, replace(address, topic=None, partition=None), sent_at)
