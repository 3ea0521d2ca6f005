"""Backpressure: how many records, and how many bytes, may be in flight."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection

from aiokafka import ConsumerRecord


def size_of(record: ConsumerRecord) -> int:
    size = len(record.value or b"") + len(record.key or b"")
    for name, value in record.headers:
        size += len(name) + len(value or b"")
    return size


class Budget:
    """The last record admitted may overshoot the byte limit, so that no record is too large to start."""

    def __init__(self, max_records: int, max_bytes: int) -> None:
        self.records = 0
        self._bytes = 0
        self._max_records = max_records
        self._max_bytes = max_bytes
        self._released = asyncio.Event()

    async def room(self) -> tuple[int, int]:
        """Wait until another record may start, and return the records and the bytes that are left."""
        while self.records >= self._max_records or self._bytes >= self._max_bytes:
            await self._next_release()
        return self._max_records - self.records, self._max_bytes - self._bytes

    async def until_empty(self) -> None:
        while self.records:
            await self._next_release()

    def take(self, size: int) -> None:
        self.records += 1
        self._bytes += size

    def release(self, size: int) -> None:
        self.records -= 1
        self._bytes -= size
        self._released.set()

    async def _next_release(self) -> None:
        self._released.clear()
        await self._released.wait()


class Quarantine:
    """Gives one record the whole worker, so that a crash can be blamed on it."""

    def __init__(self, budgets: Collection[Budget]) -> None:
        self._budgets = budgets
        self._turn = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        async with self._turn:
            for budget in self._budgets:
                await budget.until_empty()
            yield

    async def until_lifted(self) -> None:
        """Others may start once this returns, until the caller next waits."""
        async with self._turn:
            pass
