"""Finds a poison message, a record that crashes its worker, so that it cannot cause a crash loop.

A crashing process commits nothing. So each commit says in advance what a crash would mean, and the final
commit of a clean stop withdraws that. Each crash narrows the search:

1. The next owner is recovering: until it has caught up, it notes records in a commit before starting them.
2. The records that were in flight become suspects, and the next owner runs them one at a time.
3. The crash is counted against the suspect that was running alone.

At `worker.max_crashes_alone` the record gets an error result and a dead letter.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Collection

from rerankq.kafka.backpressure import InFlightLimiter
from rerankq.kafka.offsets import CommitMetadata
from rerankq_client.messages import Failure


class PoisonMessageDetector:
    """One owner's knowledge of the crashes on one partition."""

    def __init__(self, inherited: CommitMetadata) -> None:
        self.running_alone: int | None = None
        """The offset of the suspect that is being ranked now."""
        self._inherited = inherited
        self._recovering_below = math.inf if inherited.held else 0

    def observe_end_offset(self, end_offset: int) -> None:
        # A record that arrives after a crash cannot have caused it.
        self._recovering_below = min(self._recovering_below, end_offset)

    def is_recovering(self, offset: int) -> bool:
        """Whether this record may have been in flight when the last owner crashed."""
        return offset < self._recovering_below

    def is_suspect(self, offset: int) -> bool:
        return offset < self._inherited.suspects_below

    def crash_count(self, offset: int) -> int:
        """How many owners crashed with only this record in flight."""
        return self._inherited.strikes if offset == self._inherited.offset else 0

    def annotate(self, metadata: CommitMetadata, next_offset: int, *, is_final: bool) -> None:
        """Adds what the next owner should conclude if this commit is the last."""
        suspects_below = self._inherited.suspects_below
        metadata.held = self.is_recovering(metadata.offset)
        metadata.strikes = self.crash_count(metadata.offset)
        if not is_final:
            metadata.held = True
            suspects_below = max(suspects_below, int(min(next_offset, self._recovering_below)))
            if self.running_alone == metadata.offset:
                metadata.strikes += 1
        if suspects_below > metadata.offset:
            metadata.suspects_below = suspects_below


class Quarantine:
    """A lock that gives one suspect the whole worker, so that a crash can be blamed on it."""

    def __init__(self, limiters: Collection[InFlightLimiter]) -> None:
        self._limiters = limiters
        self._lock = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        async with self._lock:
            for limiter in self._limiters:
                await limiter.until_empty()
            yield

    async def until_lifted(self) -> None:
        """Once this returns, the caller may start other records, until it next awaits."""
        async with self._lock:
            pass


def poison_failure(crash_count: int) -> Failure:
    return Failure(code="internal", message=f"{crash_count} workers crashed with only this request in flight")
