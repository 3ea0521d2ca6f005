"""What a worker asks of the cluster besides records: committed offsets, lag, and whether it is reachable."""

import asyncio
import contextlib
import time
from collections.abc import Collection

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from rerankq.kafka.assignment import PartitionState
from rerankq.kafka.offsets import NEVER_COMMITTED, Commit
from rerankq_client.aiokafka_compat import has_failed
from rerankq_client.errors import BrokerError
from rerankq_client.settings import KafkaConfig

HEALTH_INTERVAL_S = 1
LAG_TIMEOUT_S = 5


async def read_commits(
    admin: AIOKafkaAdminClient, group_id: str, partitions: Collection[TopicPartition]
) -> dict[TopicPartition, Commit]:
    """Reads the group's commits, through the admin client, since a consumer does not show their metadata."""
    commits = dict.fromkeys(partitions, NEVER_COMMITTED)
    if partitions:
        found = await admin.list_consumer_group_offsets(group_id, None, partitions)
        for partition, stored in found.items():
            if stored.offset >= 0:
                commits[partition] = Commit(stored.offset, stored.metadata or "")
    return commits


def check_alive(client: AIOKafkaConsumer | AIOKafkaProducer) -> None:
    if has_failed(client):
        raise BrokerError("the Kafka client has failed, so the worker must be restarted")


class LagMonitor:
    """Tracks lag and whether Kafka is reachable, since a poll does not fail when the broker is down."""

    def __init__(self, admin: AIOKafkaAdminClient, config: KafkaConfig) -> None:
        self.lag = 0
        self._admin = admin
        self._config = config
        self._in_contact_until = 0.0

    @property
    def is_in_contact(self) -> bool:
        return time.monotonic() < self._in_contact_until

    def note_contact(self) -> None:
        # It lasts as long as a group session, so that an ordinary rebalance is not a loss of contact.
        self._in_contact_until = (
            time.monotonic() + self._config.session_timeout_ms / 1000 + 2 * HEALTH_INTERVAL_S
        )

    async def update(
        self, consumer: AIOKafkaConsumer, partitions: dict[TopicPartition, PartitionState]
    ) -> None:
        """Asks for the end offsets, which the poison message detectors need too."""
        with contextlib.suppress(KafkaError, OSError):
            async with asyncio.timeout(LAG_TIMEOUT_S):
                await self._admin.find_coordinator(self._config.group_id)
                self.note_contact()
                ends = await consumer.end_offsets(list(partitions))
            self.lag = sum(partitions[partition].offsets.lag(end) for partition, end in ends.items())
            for partition, end in ends.items():
                partitions[partition].poison.observe_end_offset(end)
