"""Commits the offsets of the partitions that one consumer owns."""

import asyncio
from collections.abc import Awaitable, Callable

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from rerankq.kafka.offsets import Commit
from rerankq.kafka.partition import PartitionState
from rerankq.logs import log_throttled
from rerankq_client.connection import describe_error

COMMIT_TIMEOUT_S = 5
COMMIT_RETRY_S = 0.1


class OffsetCommitter:
    """Commits from `open` until `close`, one commit at a time, so that none overtakes a later one."""

    def __init__(self, send: Callable[[dict[TopicPartition, Commit]], Awaitable[None]]) -> None:
        self.partitions: dict[TopicPartition, PartitionState] = {}
        self._send = send
        self._lock = asyncio.Lock()
        self._is_open = False

    def open(self) -> None:
        self._is_open = True

    async def close(self) -> None:
        """Makes the final commit, which tells the next owner that this one did not crash."""
        was_open, self._is_open = self._is_open, False
        if was_open:
            async with self._lock:
                await self._commit(is_final=True)

    def abandon(self) -> None:
        """Closes with no final commit."""
        self._is_open = False

    async def commit(self) -> bool:
        """Returns whether Kafka now holds the partitions' state as it was at the call, or a later one."""
        async with self._lock:
            return self._is_open and await self._commit(is_final=False)

    async def commit_before_going_on(self) -> None:
        while not await self.commit():  # noqa: ASYNC110
            await asyncio.sleep(COMMIT_RETRY_S)

    async def _commit(self, *, is_final: bool) -> bool:
        try:
            async with asyncio.timeout(COMMIT_TIMEOUT_S):
                while True:
                    try:
                        await self._send_changes(is_final=is_final)
                        return True
                    except KafkaError as error:
                        if not error.retriable:
                            raise
                    await asyncio.sleep(COMMIT_RETRY_S)
        except (KafkaError, TimeoutError) as error:
            log_throttled("cannot commit; some records may be answered twice", describe_error(error))
            return False

    async def _send_changes(self, *, is_final: bool) -> None:
        states, changes = dict(self.partitions), {}
        for partition, state in states.items():
            commit = state.to_commit(is_final=is_final)
            if state.stored_commits != {commit}:
                changes[partition] = commit
                state.stored_commits.add(commit)
        if changes:
            await self._send(changes)
        for partition, commit in changes.items():
            states[partition].stored_commits = {commit}
