"""Answers one record: decode, rank, publish."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from aiokafka import ConsumerRecord

from rerankq.config import Config
from rerankq.decoding import decode
from rerankq.kafka.connection.batches import Unreadable
from rerankq.kafka.headers import Headers, ReplyAddress
from rerankq.kafka.publisher import Publisher, ReplyTopicError, source_of
from rerankq.logs import log
from rerankq.messages import Failure, Request, Result


class Ranker(Protocol):
    async def submit(self, request: Request, *, sent_at: float, bulk: bool, margin_ms: float) -> Result:
        """Never raises, and may be cancelled."""


@dataclass(frozen=True, slots=True)
class Answered:
    """One record's outcome."""

    request: Request | None
    """None where the record held no valid request."""
    result: Result
    headers: Headers
    """The request's."""
    bulk: bool
    sent_at: float
    """The request's timestamp, in Unix time."""


@dataclass(frozen=True, slots=True)
class Answer:
    request: Request | None
    result: Result
    address: ReplyAddress


@dataclass(frozen=True)
class Responder:
    config: Config
    ranker: Ranker
    publisher: Publisher
    bulk: bool
    on_answered: Callable[[Answered], None]

    async def prepare(self, record: ConsumerRecord, strikes: int) -> Answer:
        """Has no effect outside this process, so it may be cancelled at any point."""
        address = ReplyAddress.of(record.headers)
        decoded = self._decode(record, strikes)
        request = decoded if isinstance(decoded, Request) else None
        if address.topic and address.topic != self._results_topic:
            try:
                await self.publisher.check_reply_topic(address.topic)
            except ReplyTopicError as error:
                return _redirected(request, decoded, address, error)
        if isinstance(decoded, Result):
            return Answer(None, decoded, address)
        margin_ms = self.config.worker.publish_margin_ms
        result = await self.ranker.submit(
            decoded, sent_at=_sent_at(record), bulk=self.bulk, margin_ms=margin_ms
        )
        return Answer(decoded, result, address)

    async def deliver(self, record: ConsumerRecord, answer: Answer) -> None:
        """Return once all is acknowledged. If cancelled, the result may or may not have been published."""
        try:
            result = await self.publisher.reply(
                answer.result, record.key, answer.address, self._results_topic
            )
        except ReplyTopicError as error:
            await self.deliver(record, _redirected(answer.request, answer.result, answer.address, error))
            return
        if result.error:
            log.warning(
                "unusable record", request_id=result.id, source=source_of(record), code=result.error.code
            )
            await self.publisher.dead_letter(record, result.error)
        self.on_answered(Answered(answer.request, result, record.headers, self.bulk, _sent_at(record)))

    def _decode(self, record: ConsumerRecord, strikes: int) -> Request | Result:
        allowed = self.config.worker.max_crashes_alone
        if strikes > allowed:
            # It has killed a worker that only wanted its id.
            return Result.of("error", id=source_of(record), error=_killer(strikes))
        decoded = decode(record.value or b"", source_of(record), self.config.limits)
        if strikes == allowed:
            return _refusal(decoded, _killer(strikes))
        return _refusal(decoded, record.value.failure) if isinstance(record.value, Unreadable) else decoded

    @property
    def _results_topic(self) -> str:
        return self.config.kafka.topics(bulk=self.bulk)[1]


def _sent_at(record: ConsumerRecord) -> float:
    return record.timestamp / 1000 if record.timestamp and record.timestamp > 0 else time.time()


def _killer(strikes: int) -> Failure:
    return Failure(code="internal", message=f"{strikes} workers died with only this request in flight")


def _refusal(message: Request | Result, failure: Failure) -> Result:
    return Result.of("error", id=message.id, metadata=message.metadata, error=failure)


def _redirected(
    request: Request | None, message: Request | Result, address: ReplyAddress, error: ReplyTopicError
) -> Answer:
    result = _refusal(message, Failure(code="reply_topic_refused", message=str(error)))
    return Answer(request, result, replace(address, topic=None, partition=None))
