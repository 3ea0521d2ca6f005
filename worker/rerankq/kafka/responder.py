"""Answers one record: decode, rank, publish."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from aiokafka import ConsumerRecord

from rerankq.config import Config
from rerankq.decoding import decode
from rerankq.kafka.headers import ReplyAddress
from rerankq.kafka.publisher import Publisher, ReplyTopicError, source_of
from rerankq.logs import log
from rerankq.messages import Failure, Request, Result


class Ranker(Protocol):
    async def submit(self, request: Request, *, sent_at: float, bulk: bool, margin_ms: float) -> Result:
        """Never raises, and may be cancelled."""


@dataclass(frozen=True, slots=True)
class Answer:
    result: Result
    address: ReplyAddress


@dataclass(frozen=True)
class Responder:
    config: Config
    ranker: Ranker
    publisher: Publisher
    bulk: bool
    on_result: Callable[[Result], None]

    async def prepare(self, record: ConsumerRecord) -> Answer:
        """Has no effect outside this process, so it may be cancelled at any point."""
        address = ReplyAddress.of(record.headers)
        decoded = decode(record.value or b"", source_of(record), self.config.limits)
        if address.topic and address.topic != self._results_topic:
            try:
                await self.publisher.check_reply_topic(address.topic)
            except ReplyTopicError as error:
                return _refusal(decoded, address, error)
        if isinstance(decoded, Result):
            return Answer(decoded, address)
        sent_at = record.timestamp / 1000 if record.timestamp and record.timestamp > 0 else time.time()
        margin_ms = self.config.worker.publish_margin_ms
        return Answer(
            await self.ranker.submit(decoded, sent_at=sent_at, bulk=self.bulk, margin_ms=margin_ms), address
        )

    async def deliver(self, record: ConsumerRecord, answer: Answer) -> None:
        """Return once all is acknowledged. If cancelled, the result may or may not have been published."""
        result = answer.result
        try:
            await self.publisher.reply(result, record.key, answer.address, self._results_topic)
        except ReplyTopicError as error:
            await self.deliver(record, _refusal(result, answer.address, error))
            return
        if result.error:
            log.warning("unusable record", source=source_of(record), code=result.error.code)
            await self.publisher.dead_letter(record, result.error)
        self.on_result(result)

    @property
    def _results_topic(self) -> str:
        return self.config.kafka.topics(bulk=self.bulk)[1]


def _refusal(message: Request | Result, address: ReplyAddress, error: ReplyTopicError) -> Answer:
    failure = Failure(code="reply_topic_refused", message=str(error))
    result = Result.of("error", id=message.id, metadata=message.metadata, error=failure)
    return Answer(result, replace(address, topic=None, partition=None))
