"""A semaphore that serves whoever is due first."""

import asyncio
import contextlib
import heapq
import itertools
import time
from collections.abc import AsyncIterator

from rerankq.ranking.protocol import Urgency

# Work with no deadline is due after waiting this long, so that it is overtaken but never starves.
PATIENCE_S = 10
BULK_PATIENCE_S = 30


class Slots:
    def __init__(self, count: int) -> None:
        self._free = count
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()

    @contextlib.asynccontextmanager
    async def held(self, urgency: Urgency) -> AsyncIterator[None]:
        due = urgency.deadline or time.monotonic() + (BULK_PATIENCE_S if urgency.bulk else PATIENCE_S)
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (due, next(self._arrivals), turn))
        self._grant()
        try:
            await turn
            yield
        finally:
            # Also where the waiter was cancelled just after its turn came.
            if turn.done() and not turn.cancelled():
                self._free += 1
                self._grant()

    def _grant(self) -> None:
        while self._free and self._waiting:
            turn = heapq.heappop(self._waiting)[-1]
            if not turn.cancelled():
                self._free -= 1
                turn.set_result(None)
