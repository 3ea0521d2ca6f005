"""The record headers that route a result to its caller, in Spring's and FastStream's conventions."""

from collections.abc import Sequence

Headers = Sequence[tuple[str, bytes | None]]

CORRELATION_ID = "correlation_id"
REPLY_TOPICS = ("kafka_replyTopic", "reply_to")
REPLY_PARTITION = "kafka_replyPartition"
PARTITION_BYTES = 4

ECHOED = frozenset({CORRELATION_ID, "kafka_correlationId", "traceparent", "tracestate"})
"""Copied from a request to its result."""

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
