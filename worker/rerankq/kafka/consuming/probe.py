"""Asks the broker for news every second, since polls return as usual while it is away."""

import asyncio
import contextlib
import time

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from rerankq.config import KafkaConfig
from rerankq.kafka.committing.ledger import Ledger

INTERVAL_S = 1
TIMEOUT_S = 5


class Probe:
    def __init__(self, admin: AIOKafkaAdminClient, config: KafkaConfig) -> None:
        self.lag = 0
        self._admin = admin
        self._config = config
        self._in_contact_until = 0.0

    @property
    def is_in_contact(self) -> bool:
        return time.monotonic() < self._in_contact_until

    def note_contact(self) -> None:
        # As patient as the group is, so that an ordinary rebalance does not count as a loss of contact.
        self._in_contact_until = time.monotonic() + self._config.session_timeout_ms / 1000 + 2 * INTERVAL_S

    async def ask(self, consumer: AIOKafkaConsumer, ledgers: dict[TopicPartition, Ledger]) -> None:
        with contextlib.suppress(KafkaError, OSError):
            async with asyncio.timeout(TIMEOUT_S):
                await self._admin.find_coordinator(self._config.group_id)
                self.note_contact()
                ends = await consumer.end_offsets(list(ledgers))
            self.lag = sum(ledgers[partition].lag(end) for partition, end in ends.items())
            for partition, end in ends.items():
                ledgers[partition].suspicion.see_end(end)
