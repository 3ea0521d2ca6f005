"""Finds a poison message, a record that crashes its worker, so that it cannot cause a crash loop.

A crashing process commits nothing. So each commit says in advance what a crash would mean, and the final
commit of a clean stop withdraws that. Each crash narrows the search:

1. The next owner is recovering: until it has caught up, it notes records in a commit before starting them.
2. The records that were in flight become suspects, and the next owner tries them one at a time.
3. The crash is counted against the suspect that was on trial.

Records that arrived after the last crash cannot have caused it, and run beside all this as usual.

At `worker.max_crashes_alone` the record gets an error result and a dead letter.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator

from rerankq.concurrency import PrioritySemaphore
from rerankq.kafka.offsets import CommitMetadata
from rerankq_client.messages import Failure

# A poison message is among the first records that the next owner reads, so a backlog beyond them is cleared.
RECOVERY_S = 10
# Trials are slow, and a worker that has survived them for this long was probably killed from outside.
SUSPICION_S = 30
POLL_S = 0.05


class PoisonMessageDetector:
    """One owner's knowledge of the crashes on one partition."""

    def __init__(self, inherited: CommitMetadata) -> None:
        self.on_trial: int | None = None
        """The offset of the suspect that is being ranked now."""
        self._inherited = inherited
        self._suspects_below = inherited.suspects_below
        self._recovering_below = math.inf if inherited.held else 0
        self._owned_since = time.monotonic()

    def observe_end_offset(self, end_offset: int) -> None:
        # A record that arrives after a crash cannot have caused it.
        self._recovering_below = min(self._recovering_below, end_offset)

    def expire(self, next_offset: int, last_trial_at: float) -> None:
        """Call regularly. If a poison message is cleared by mistake, its next crash starts a new search."""
        now = time.monotonic()
        if now - max(self._owned_since, last_trial_at) > RECOVERY_S:
            self._recovering_below = min(self._recovering_below, next_offset)
        if now - self._owned_since > SUSPICION_S:
            self._suspects_below = self._inherited.offset + 1 if self._inherited.strikes else 0

    def is_recovering(self, offset: int) -> bool:
        """Whether this record may have been in flight when the last owner crashed."""
        return offset < self._recovering_below or offset < self._inherited.suspects_below

    def is_suspect(self, offset: int) -> bool:
        return offset < self._suspects_below

    def crash_count(self, offset: int) -> int:
        """How many owners crashed while this record was on trial."""
        return self._inherited.strikes if offset == self._inherited.offset else 0

    def end_trial(self, offset: int) -> None:
        if self.on_trial == offset:
            self.on_trial = None

    def annotate(self, metadata: CommitMetadata, next_offset: int, *, is_final: bool) -> None:
        """Adds what the next owner should conclude if this commit is the last."""
        suspects_below = self._suspects_below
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


class Quarantine:
    """A readers-writer lock among a worker's records from before a crash. Live ones go before bulk ones."""

    def __init__(self, is_live_recovering: Callable[[], bool]) -> None:
        self._is_live_recovering = is_live_recovering
        self._turn = PrioritySemaphore(1)
        self._bulk_queue = asyncio.Lock()
        self._running_together = 0
        self._last_trial_at = 0.0
        self._is_crashing = False

    @property
    def last_trial_at(self) -> float:
        return min(self._last_trial_at, time.monotonic())

    @contextlib.asynccontextmanager
    async def admit(self, is_suspect: Callable[[], bool], *, bulk: bool) -> AsyncIterator[bool]:
        """Yields True to a suspect, which keeps the others out, so that a crash can be blamed on it."""
        if bulk:
            await self._until_live_has_recovered()
        # Live suspects have waited through two crashes, and other live requests may still be in time.
        async with self._turn.held(due_at=math.inf if bulk else is_suspect()):
            while self._is_crashing or (self._running_together and is_suspect()):  # noqa: ASYNC110
                await asyncio.sleep(POLL_S)
            if is_suspect():
                with self._trial():
                    yield True
                return
        self._running_together += 1
        try:
            yield False
        finally:
            self._running_together -= 1

    async def _until_live_has_recovered(self) -> None:
        async with self._bulk_queue:  # So that a partition's suspects stay in order.
            while self._is_live_recovering():  # noqa: ASYNC110
                await asyncio.sleep(POLL_S)

    @contextlib.contextmanager
    def _trial(self) -> Iterator[None]:
        self._last_trial_at = math.inf
        try:
            yield
        except Exception:
            self._is_crashing = True  # The next trial's commit would withdraw the count of this crash.
            raise
        finally:
            self._last_trial_at = time.monotonic()


def poison_failure(crash_count: int) -> Failure:
    return Failure(code="internal", message=f"{crash_count} workers crashed while trying this request")
