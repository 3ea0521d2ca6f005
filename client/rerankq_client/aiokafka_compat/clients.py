"""What aiokafka's consumer, producer and admin client can do, but have no public method for."""

import asyncio
import contextlib
from collections.abc import Collection, Mapping

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import NewTopic
from aiokafka.client import CoordinationType
from aiokafka.coordinator import protocol
from aiokafka.errors import KafkaError, UnknownError, for_code, kafka_errors
from aiokafka.partitioner import DefaultPartitioner
from aiokafka.protocol.group import LeaveGroupRequest
from aiokafka.structs import OffsetAndMetadata

from rerankq_client.aiokafka_compat.network import ClusterClient, muted_logs

LEAVE_RETRY_S = 0.1
# A connection of its own, since a request to join may be blocking the group's.
LEAVE_CONNECTION = "leave"


def cause_of_death(client: AIOKafkaConsumer | AIOKafkaProducer) -> BaseException | None:
    """Why one of the client's background tasks has ended. aiokafka neither restarts nor reports it."""
    if isinstance(client, AIOKafkaProducer):
        tasks = [client._sender.sender_task]
    else:
        tasks = [client._fetcher.error_future, getattr(client._coordinator, "_coordination_task", None)]
    for task in filter(None, [*tasks, ClusterClient.of(client)._sync_task]):
        if task.done():
            error: BaseException | None = None if task.cancelled() else task.exception()
            return (error.__cause__ or error) if error else KafkaError("a background task was cancelled")
    return None


# Groups

MemberMetadata = protocol.ConsumerProtocolMemberMetadata
MemberAssignment = protocol.ConsumerProtocolMemberAssignment


def raise_group_error(consumer: AIOKafkaConsumer) -> None:
    """Raises the last failure to join the group, if any. aiokafka tries again only once that is raised."""
    consumer._coordinator.check_errors()


def position_of(consumer: AIOKafkaConsumer, partition: TopicPartition) -> int:
    """As `position`, with no `await`, for a partition that has been given one by `seek`."""
    return int(consumer._subscription._assigned_state(partition).position)


def request_rebalance(consumer: AIOKafkaConsumer) -> None:
    consumer._coordinator.request_rejoin()


async def fetch_commits(
    consumer: AIOKafkaConsumer, partitions: Collection[TopicPartition]
) -> dict[TopicPartition, tuple[int, str]]:
    """The group's offset and metadata for each of the partitions that has any."""
    found = await consumer._coordinator.fetch_committed_offsets(partitions)
    return {partition: (offset, metadata or "") for partition, (offset, metadata) in found.items()}


async def commit_as_member(
    consumer: AIOKafkaConsumer, commits: Mapping[TopicPartition, tuple[int, str]]
) -> None:
    """Tries once to commit, unless the consumer has been expelled from its group.

    aiokafka would then commit as an outsider, which an empty group accepts, however old the offsets are.
    """
    coordinator = consumer._coordinator
    await coordinator.ensure_coordinator_known()
    if coordinator.generation < 0:
        raise KafkaError("the worker was expelled from its group")
    offsets = {partition: OffsetAndMetadata(*commit) for partition, commit in commits.items()}
    await coordinator._do_commit_offsets(None, offsets)


async def leave_group(consumer: AIOKafkaConsumer) -> None:
    """Ends the consumer's membership. If the group is not told, it waits for the session to time out.

    aiokafka tries only once, ignores the answer, and first waits for any rebalance to end.
    """
    coordinator, network = consumer._coordinator, ClusterClient.of(consumer)
    with muted_logs():
        closing = asyncio.create_task(coordinator.close())
    request = LeaveGroupRequest(coordinator.group_id, coordinator.member_id)
    has_left = not coordinator.member_id
    while not has_left:
        with contextlib.suppress(KafkaError):
            node_id = await network.coordinator_lookup(CoordinationType.GROUP, coordinator.group_id)
            response = await network.send(node_id, request, group=LEAVE_CONNECTION)
            has_left = not for_code(response.error_code).retriable
        await asyncio.sleep(0 if has_left else LEAVE_RETRY_S)
    await asyncio.wait([closing])


# Producing


class InvalidRecordError(UnknownError):  # type: ignore[misc]
    """Kafka's INVALID_RECORD, which aiokafka knows only as `UnknownError`."""

    errno = 87
    message = "INVALID_RECORD"
    description = "The record failed the broker's validation."


kafka_errors.setdefault(InvalidRecordError.errno, InvalidRecordError)


def limit_retries(producer: AIOKafkaProducer, seconds: float) -> None:
    """Makes a batch fail after this long, so that its records can be sent again to another partition."""
    producer._message_accumulator._batch_ttl = seconds


def default_partition(key: bytes | None, partitions: list[int], available: list[int]) -> int:
    return int(DefaultPartitioner()(key, partitions, available))


def topic_with_default_replication(name: str, partitions: int, settings: dict[str, str]) -> NewTopic:
    topic = NewTopic(name, partitions, replication_factor=1, topic_configs=settings)
    topic.replication_factor = -1  # The cluster's default, which the constructor refuses.
    return topic
