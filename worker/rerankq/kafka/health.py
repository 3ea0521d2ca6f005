"""The state of a worker's link to Kafka: retries, outages, dead clients, and lag."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError

from rerankq.concurrency import backoff_delays, first_of
from rerankq.kafka.partition import PartitionState
from rerankq.logs import log_throttled
from rerankq_client.aiokafka_compat.network import ClusterClient
from rerankq_client.connection import describe_error
from rerankq_client.errors import BrokerOutageError
from rerankq_client.settings import KafkaConfig

HEALTH_INTERVAL_S = 1
LAG_TIMEOUT_S = 5
UNREACHABLE = "Kafka is unreachable; waiting for it"
FIRST_RETRY_S, MAX_RETRY_S = 0.1, 2
# A failure that ends before the delay is this long, such as a change of leader, is not logged.
QUIET_RETRY_S = 1

T = TypeVar("T")


async def retry_forever(action: str, attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeats a Kafka operation, with back-off, until it succeeds."""
    delays = None
    while True:
        try:
            return await attempt()
        except (KafkaError, OSError) as error:
            delays = delays or backoff_delays(FIRST_RETRY_S, MAX_RETRY_S)
            delay_s = next(delays)
            if delay_s >= QUIET_RETRY_S:
                log_throttled(f"cannot {action}; retrying", describe_error(error))
        await asyncio.sleep(delay_s)


async def connect_or_stop(connect: Callable[[], Awaitable[object]], stop: asyncio.Event) -> bool:
    """Repeats `connect` through an outage, and returns False if `stop` was set. A wrong setting raises."""

    async def keep_trying() -> None:
        while True:
            try:
                await connect()
                return
            except BrokerOutageError as error:
                log_throttled(UNREACHABLE, describe_error(error))
            await asyncio.sleep(HEALTH_INTERVAL_S)

    connecting = asyncio.create_task(keep_trying())
    try:
        await first_of(connecting, stop.wait())
    finally:
        await asyncio.wait([connecting])
    return not stop.is_set()


class LagMonitor:
    """Tracks lag and whether Kafka is reachable, since a poll does not fail when the broker is down."""

    def __init__(self, config: KafkaConfig) -> None:
        self.lag = 0
        self._config = config
        self._in_contact_until = 0.0

    @property
    def is_in_contact(self) -> bool:
        return time.monotonic() < self._in_contact_until

    def note_contact(self, consumer: AIOKafkaConsumer) -> None:
        # It lasts as long as a group session, so that an ordinary rebalance is not a loss of contact.
        lasts_s = self._config.session_timeout_ms / 1000 + 2 * HEALTH_INTERVAL_S
        self._in_contact_until = ClusterClient.of(consumer).heard_at + lasts_s

    async def update(
        self, consumer: AIOKafkaConsumer, partitions: dict[TopicPartition, PartitionState]
    ) -> None:
        """Asks for the end offsets, which a full worker does not learn from its fetches."""
        self.note_contact(consumer)
        with contextlib.suppress(KafkaError, OSError):
            async with asyncio.timeout(LAG_TIMEOUT_S):
                ends = await consumer.end_offsets(list(partitions))
            for partition, end_offset in ends.items():
                partitions[partition].observe_end_offset(end_offset)
        self.lag = sum(state.offsets.lag(state.end_offset) for state in partitions.values())
