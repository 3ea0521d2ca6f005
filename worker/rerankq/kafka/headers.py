"""The headers that route a result and tie it to its request, in Spring's and FastStream's conventions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

CORRELATION_ID = "correlation_id"
REPLY_PARTITION = "kafka_replyPartition"
REPLY_TOPICS = ("kafka_replyTopic", "reply_to")
ECHOED = frozenset({CORRELATION_ID, "kafka_correlationId", "traceparent", "tracestate"})

ERROR_CODE = "rerankq.error.code"
ERROR_MESSAGE = "rerankq.error.message"
SOURCE = "rerankq.source"
OMITTED = "rerankq.omitted"
DEAD_LETTER = {
    ERROR_CODE: "The result's error code.",
    ERROR_MESSAGE: "The result's error message.",
    SOURCE: "The record's topic:partition:offset.",
    OMITTED: "Present where the record was too large to copy.",
}

PARTITION_BYTES = 4

Headers = Sequence[tuple[str, bytes | None]]


@dataclass(frozen=True, slots=True)
class ReplyAddress:
    topic: str | None
    partition: int | None
    echoed: Headers

    @classmethod
    def of(cls, headers: Headers) -> Self:
        latest = dict(headers)
        topic = next(filter(None, map(latest.get, REPLY_TOPICS)), None)
        partition = latest.get(REPLY_PARTITION) or b""
        return cls(
            topic=topic.decode(errors="replace") if topic else None,
            partition=int.from_bytes(partition) if len(partition) == PARTITION_BYTES else None,
            echoed=[header for header in headers if header[0] in ECHOED],
        )


def asking_for_reply(correlation_id: bytes, partition: int) -> Headers:
    return [(CORRELATION_ID, correlation_id), (REPLY_PARTITION, partition.to_bytes(PARTITION_BYTES))]
