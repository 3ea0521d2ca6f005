"""Version 10 of Kafka's Metadata request, the first with topic ids. aiokafka stops at version 5."""

from io import BytesIO
from typing import Any

from aiokafka.protocol import metadata
from aiokafka.protocol.api import RequestStruct, Response
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Schema

UUID_BYTES = 16
NO_TOPIC_ID = bytes(UUID_BYTES)
TEXT = CompactString("utf-8")


class Uuid:
    """A field of the protocol's UUID type, as bytes."""

    @staticmethod
    def encode(value: bytes) -> bytes:
        return value

    @staticmethod
    def decode(data: BytesIO) -> bytes:
        return data.read(UUID_BYTES)


def _struct(**fields: Any) -> Schema:
    return Schema(*fields.items(), tagged_fields=())


class ResponseWithIds(Response):  # type: ignore[misc]
    """The response of version 10."""

    API_KEY = metadata.MetadataRequest.API_KEY
    API_VERSION = 10
    PARTITION = _struct(
        error_code=Int16,
        partition=Int32,
        leader=Int32,
        leader_epoch=Int32,
        replicas=CompactArray(Int32),
        isr=CompactArray(Int32),
        offline_replicas=CompactArray(Int32),
    )
    TOPIC = _struct(
        error_code=Int16,
        topic=TEXT,
        topic_id=Uuid,
        is_internal=Boolean,
        partitions=CompactArray(PARTITION),
        authorized_operations=Int32,
    )
    SCHEMA = _struct(
        throttle_time_ms=Int32,
        brokers=CompactArray(_struct(node_id=Int32, host=TEXT, port=Int32, rack=TEXT)),
        cluster_id=TEXT,
        controller_id=Int32,
        topics=CompactArray(TOPIC),
        authorized_operations=Int32,
    )

    def topic_ids(self) -> dict[str, bytes]:
        return {name: topic_id for _, name, topic_id, *_ in self.topics if topic_id != NO_TOPIC_ID}

    def without_ids(self) -> Response:
        """The same in version 5, which aiokafka can read."""
        topics = [
            (error, name, is_internal, [(*partition[:3], *partition[4:]) for partition in partitions])
            for error, name, _, is_internal, partitions, _ in self.topics
        ]
        return metadata.MetadataResponse_v5(0, self.brokers, self.cluster_id, self.controller_id, topics)


class RequestWithIds(RequestStruct):  # type: ignore[misc]
    """The request of version 10."""

    API_KEY = ResponseWithIds.API_KEY
    API_VERSION = ResponseWithIds.API_VERSION
    RESPONSE_TYPE = ResponseWithIds
    SCHEMA = _struct(
        topics=CompactArray(_struct(topic_id=Uuid, topic=TEXT)),
        allow_auto_topic_creation=Boolean,
        include_cluster_operations=Boolean,
        include_topic_operations=Boolean,
    )


class TopicsRequest:
    """Asks for the brokers and these topics, with their ids if the broker has any. It creates no topic."""

    def __init__(self, topics: list[str]) -> None:
        self._topics = topics

    def prepare(self, versions: dict[int, tuple[int, int]]) -> RequestStruct:
        oldest, newest = versions[RequestWithIds.API_KEY]
        if oldest <= RequestWithIds.API_VERSION <= newest:
            return RequestWithIds([(NO_TOPIC_ID, topic) for topic in self._topics], False, False, False)
        return metadata.MetadataRequest(self._topics, allow_auto_topic_creation=False).prepare(versions)
