"""The record headers that route a result to its caller, as Spring, FastStream and NestJS send them."""

from collections.abc import Sequence

Headers = Sequence[tuple[str, bytes | None]]

CORRELATION_ID = "correlation_id"
REPLY_TOPICS = ("kafka_replyTopic", "reply_to")
REPLY_PARTITION = "kafka_replyPartition"
PARTITION_BYTES = 4
MAX_PARTITION_DIGITS = 10

ECHOED = frozenset({CORRELATION_ID, "kafka_correlationId", "traceparent", "tracestate"})
"""Copied from a request to its result."""

NEST_IS_LAST = ("kafka_nest-is-disposed", b"\x00")
"""Added to a result for NestJS, which would otherwise wait for more."""

ERROR_CODE = "rerankq.error.code"
ERROR_MESSAGE = "rerankq.error.message"
SOURCE = "rerankq.source"
OMITTED = "rerankq.omitted"
DEAD_LETTER = {
    ERROR_CODE: "The result's error code.",
    ERROR_MESSAGE: "The result's error message.",
    SOURCE: "The record's topic:partition:offset.",
    OMITTED: "Present if the record was too large to copy.",
}
"""Added to a dead letter."""


def reply_headers(correlation_id: bytes, partition: int) -> Headers:
    """The headers with which a request asks for its result on one partition of the results topic."""
    return [(CORRELATION_ID, correlation_id), (REPLY_PARTITION, partition.to_bytes(PARTITION_BYTES))]


def is_from_nest(reply_partition: bytes) -> bool:
    """NestJS sends decimal text. Spring's four bytes are all digits only above partition 800 million."""
    return reply_partition.isdigit() and len(reply_partition) <= MAX_PARTITION_DIGITS


def read_partition(value: bytes) -> int | None:
    if is_from_nest(value):
        return int(value)
    return int.from_bytes(value) if len(value) == PARTITION_BYTES else None
