"""Backpressure: how many records, and how many bytes, may be in flight."""

import asyncio


class Budget:
    """The last record admitted may overshoot the byte limit, so that no record is too large to start."""

    def __init__(self, max_records: int, max_bytes: int) -> None:
        self.records = 0
        self._bytes = 0
        self._max_records = max_records
        self._max_bytes = max_bytes
        self._released = asyncio.Event()

    async def room(self) -> int:
        """Wait until another record may start, and return how many may, going by count."""
        while self.records >= self._max_records or self._bytes >= self._max_bytes:
            self._released.clear()
            await self._released.wait()
        return self._max_records - self.records

    def take(self, size: int) -> None:
        self.records += 1
        self._bytes += size

    def release(self, size: int) -> None:
        self.records -= 1
        self._bytes -= size
        self._released.set()
