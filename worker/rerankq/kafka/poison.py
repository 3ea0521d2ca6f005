"""Finds a poison message, a record that crashes its worker, so that it cannot cause a crash loop.

A crashing process commits nothing. So each commit says in advance what a crash would mean, and the final
commit of a clean stop withdraws that. Each crash narrows the search:

1. The next owner is recovering: until it has caught up, it notes records in a commit before starting them.
2. The records that were in flight become suspects, and the next owner tries them one at a time.
3. The crash is counted against the suspect that was on trial.

Other records run beside a trial as usual, so the crash may be another's fault. Only the trial that would
bring the count to `worker.max_crashes_alone` has the worker to itself. After that crash, the record gets an
error result and a dead letter.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

from rerankq.concurrency import PrioritySemaphore
from rerankq.kafka.offsets import CommitMetadata
from rerankq_client.messages import Failure

# A poison message is among the first records that the next owner reads, so a backlog beyond them is cleared.
RECOVERY_S = 10
# Trials are slow, and a worker that has survived them for this long was probably killed from outside.
SUSPICION_S = 30
LIVE_PRIORITY, BULK_PRIORITY = 0, 1


class PoisonMessageDetector:
    """One owner's knowledge of the crashes on one partition.

    It forgets them with time. If that clears a poison message, its next crash starts the search again.
    """

    def __init__(self, inherited: CommitMetadata) -> None:
        self.on_trial: int | None = None
        """The offset of the suspect that is being ranked now."""
        self._inherited = inherited
        self._recovering_below = math.inf if inherited.held else 0
        self._first_read_at = math.inf

    def observe_end_offset(self, end_offset: int) -> None:
        # A record that arrives after a crash cannot have caused it.
        self._recovering_below = min(self._recovering_below, end_offset)

    def observe_read(self, offset: int) -> None:
        if offset < self._recovering_below:
            self._first_read_at = min(self._first_read_at, time.monotonic())
            if self._seconds_reading > RECOVERY_S:
                self._recovering_below = offset

    @property
    def _seconds_reading(self) -> float:
        return max(time.monotonic() - self._first_read_at, 0)

    def is_recovering(self, offset: int) -> bool:
        """Whether this record may have been in flight when the last owner crashed."""
        return offset < self._recovering_below or offset < self._inherited.suspects_below

    def is_suspect(self, offset: int) -> bool:
        return self.seconds_suspected(offset) > 0

    def seconds_suspected(self, offset: int) -> float:
        """How much longer this record is a suspect."""
        if offset >= self._inherited.suspects_below:
            return 0
        return math.inf if self.crash_count(offset) else SUSPICION_S - self._seconds_reading

    def crash_count(self, offset: int) -> int:
        """How many owners crashed while this record was on trial."""
        return self._inherited.strikes if offset == self._inherited.offset else 0

    def annotate(self, metadata: CommitMetadata, next_offset: int, *, is_final: bool) -> None:
        """Adds what the next owner should conclude if this commit is the last."""
        suspects_below = self._inherited.suspects_below if self.is_suspect(metadata.offset) else 0
        metadata.held = self.is_recovering(metadata.offset)
        metadata.strikes = self.crash_count(metadata.offset)
        if not is_final:
            metadata.held = True
            recovering_below = max(self._recovering_below, self._inherited.suspects_below)
            suspects_below = max(suspects_below, int(min(next_offset, recovering_below)))
            if self.on_trial == metadata.offset:
                metadata.strikes += 1
        if suspects_below > metadata.offset:
            metadata.suspects_below = suspects_below


class _Gate:
    """Counts the records of one kind of traffic that are being ranked, and can hold back new ones."""

    def __init__(self) -> None:
        self._running = 0
        self._is_open, self._is_empty = asyncio.Event(), asyncio.Event()
        self._is_open.set()

    async def __aenter__(self) -> None:
        while not self._is_open.is_set():
            await self._is_open.wait()
        self._running += 1

    async def __aexit__(self, *_: object) -> None:
        self._running -= 1
        if not self._running:
            self._is_empty.set()

    @contextlib.asynccontextmanager
    async def emptied(self) -> AsyncIterator[None]:
        self._is_open.clear()
        try:
            while self._running:
                self._is_empty.clear()
                await self._is_empty.wait()
            yield
        finally:
            self._is_open.set()


class Quarantine:
    """Lets a worker's suspects run one at a time, live ones first."""

    def __init__(self, max_crashes: int) -> None:
        self._max_crashes = max_crashes
        self._turn = PrioritySemaphore(1)
        self._live, self._bulk = _Gate(), _Gate()
        self._is_crashing = False

    def gate(self, *, bulk: bool) -> contextlib.AbstractAsyncContextManager[None]:
        """Every record that is not on trial is ranked inside this."""
        return self._bulk if bulk else self._live

    @contextlib.asynccontextmanager
    async def trial(self, detector: PoisonMessageDetector, offset: int, *, bulk: bool) -> AsyncIterator[bool]:
        """Yields True at the suspect's turn, or False if the suspicion expires first."""
        async with AsyncExitStack() as held:
            has_turn, crash_count = False, detector.crash_count(offset)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if crash_count else detector.seconds_suspected(offset)):
                    await held.enter_async_context(self._turn.held(BULK_PRIORITY if bulk else LIVE_PRIORITY))
                    has_turn = True
            if self._is_crashing:
                await (
                    asyncio.Future()
                )  # This trial's commit would withdraw the count of the last one's crash.
            if has_turn and crash_count + 1 >= self._max_crashes:
                # Bulk first, so that live requests are not held back while slow bulk ones finish.
                await held.enter_async_context(self._bulk.emptied())
                await held.enter_async_context(self._live.emptied())
            try:
                yield has_turn
            except Exception:
                self._is_crashing = True
                raise


def poison_failure(crash_count: int) -> Failure:
    return Failure(code="internal", message=f"{crash_count} workers crashed while trying this request")
