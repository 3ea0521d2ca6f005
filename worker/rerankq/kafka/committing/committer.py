"""Commits a tenure's ledgers, one commit at a time, so that none can overtake a later one."""

import asyncio

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError

from rerankq.kafka.committing.ledger import Ledger
from rerankq.kafka.committing.notes import Checkpoint
from rerankq.kafka.connection.retrying import warn_rarely

INTERVAL_S = 1
TIMEOUT_S = 5


class Committer:
    def __init__(self, consumer: AIOKafkaConsumer, ledgers: dict[TopicPartition, Ledger]) -> None:
        self._consumer = consumer
        self._ledgers = ledgers
        self._committed: dict[TopicPartition, Checkpoint] = {}
        self._turn = asyncio.Lock()
        self._is_final = False

    async def commit_regularly(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL_S)
            await self.commit()

    async def close(self) -> None:
        """The last commit, which says that the tenure ended cleanly."""
        self._is_final = True
        await self.commit()

    async def commit(self) -> bool:
        """Return whether Kafka now holds what the ledgers said at the call, or later."""
        async with self._turn:
            now = {tp: ledger.checkpoint(is_final=self._is_final) for tp, ledger in self._ledgers.items()}
            # A commit that fails may still have been stored, so nothing is known until one succeeds.
            before, self._committed = self._committed, {}
            try:
                if changed := dict(now.items() - before.items()):
                    async with asyncio.timeout(TIMEOUT_S):
                        await self._consumer.commit(changed)
            except (KafkaError, TimeoutError) as error:
                warn_rarely("cannot commit; some records may be answered twice", error)
                return False
            self._committed = now
            return True
