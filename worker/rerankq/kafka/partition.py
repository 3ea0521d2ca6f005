"""What a worker knows of a partition that it owns. It outlives a rebalance that gives the partition back."""

import asyncio
import math
import time
from collections import deque
from dataclasses import dataclass

from rerankq.kafka.offsets import NEVER_COMMITTED, Commit, CommitMetadata, OffsetTracker
from rerankq.kafka.poison import PoisonMessageDetector
from rerankq_client.aiokafka_compat.network import TopicId

# From the end of a drain until the next owner reads the partition, roughly.
HANDOVER_S = 2
# Each leaves a gap among the answered records, and a commit's metadata has room for only so many.
MAX_DEFERRED = 250
MAX_SIGHTINGS = 1000
# Replication keeps a record out of sight for a moment after it is stamped.
REPLICATION_S = 0.05


class ArrivalTracker:
    """Remembers when a partition's end was seen. A record at or beyond that end must have arrived later."""

    def __init__(self, fetch_wait_s: float = 0) -> None:
        self._fetch_wait_s = fetch_wait_s
        self._sightings: deque[tuple[int, float]] = deque(maxlen=MAX_SIGHTINGS)

    def observe_end_offset(self, end_offset: int) -> None:
        if self._sightings and self._sightings[-1][0] == end_offset:
            self._sightings.pop()
        self._sightings.append((end_offset, time.time()))

    def sent_at(self, offset: int, timestamp_ms: int | None) -> float:
        """The record's timestamp as Unix time, unless that is impossibly early. Call in order of offsets."""
        now, sightings = time.time(), self._sightings
        stamped_at = timestamp_ms / 1000 if timestamp_ms and timestamp_ms > 0 else now
        while len(sightings) > 1 and sightings[1][0] <= offset:
            sightings.popleft()
        if sightings:
            end_offset, seen_at = sightings[0]
            if end_offset <= offset and stamped_at < seen_at - REPLICATION_S:
                # The next fetch was waiting for this long, and would have returned the record at once.
                return min(seen_at + self._fetch_wait_s, now)
        return stamped_at


@dataclass(slots=True)
class InFlightRecord:
    """A record's task."""

    task: asyncio.Task[None]
    started_at: float
    is_delivering: bool = False


@dataclass(frozen=True)
class Drain:
    """The wait for the work in flight on a partition, before it is handed over."""

    tasks: list[asyncio.Task[None]]
    ends_at: float

    @property
    def seconds_left(self) -> float:
        return self.ends_at - time.monotonic()

    @property
    def is_over(self) -> bool:
        return self.seconds_left <= 0 or all(task.done() for task in self.tasks)

    async def wait(self) -> None:
        if not self.is_over:
            await asyncio.wait(self.tasks, timeout=self.seconds_left)


class PartitionState:
    """One partition's offsets, its records in flight, and what is committed for it."""

    def __init__(self, committed: Commit, topic_id: TopicId | None = None, fetch_wait_s: float = 0) -> None:
        if CommitMetadata.read(committed).is_of_earlier_topic(topic_id):
            committed = NEVER_COMMITTED
        self.topic_id = topic_id
        self.was_ever_read = committed != NEVER_COMMITTED
        self.end_offset = 0
        self.offsets = OffsetTracker(committed)
        self.poison = PoisonMessageDetector(CommitMetadata.read(committed))
        self.arrivals = ArrivalTracker(fetch_wait_s)
        self.in_flight: dict[int, InFlightRecord] = {}
        """By offset, oldest first."""
        self.may_deliver = asyncio.Event()
        """Clear during a rebalance, since the next owner would repeat a result that no commit tells of."""
        self.stored_commits = {committed}
        """What Kafka may hold, if no one else has committed. A commit that fails may still be stored."""
        self.drain: Drain | None = None
        self.deferred: set[int] = set()
        """Offsets that were read during a drain, and left for the next owner."""

    @property
    def read_from(self) -> int:
        return min(self.deferred, default=self.offsets.next_offset)

    @property
    def oldest_start(self) -> float:
        return next((record.started_at for record in self.in_flight.values()), math.inf)

    @property
    def tasks(self) -> list[asyncio.Task[None]]:
        return [record.task for record in self.in_flight.values()]

    def observe_end_offset(self, end_offset: int) -> None:
        self.end_offset = end_offset
        self.poison.observe_end_offset(end_offset)
        self.arrivals.observe_end_offset(end_offset)

    def start_drain(self, seconds: float) -> Drain:
        self.drain = self.drain or Drain(self.tasks, time.monotonic() + seconds)
        return self.drain

    def may_start(self, seconds_to_deadline: float | None) -> bool:
        """During a drain, a request is started only if it could not wait for the next owner."""
        if self.drain is None:
            return True
        if seconds_to_deadline is None or len(self.deferred) >= MAX_DEFERRED:
            return False
        return seconds_to_deadline < self.drain.seconds_left + HANDOVER_S

    def skip_to(self, offset: int) -> None:
        """Passes offsets that hold no request. Call only when every record below `offset` has been read."""
        if self.drain is None:
            self.drop_below(offset)
        else:
            self.offsets.skip_to(offset)

    def drop_below(self, offset: int) -> None:
        """Gives up the records below `offset` that were not started, since the log no longer has them."""
        self.offsets.skip_to(offset)
        for gone in [deferred for deferred in self.deferred if deferred < offset]:
            self.deferred.remove(gone)
            self.offsets.finish(gone)

    def cancel(self) -> None:
        for task in self.tasks:
            task.cancel()

    def to_commit(self, *, is_final: bool) -> Commit:
        metadata = self.offsets.committable()
        metadata.topic_id = self.topic_id
        self.poison.annotate(metadata, self.offsets.next_offset, is_final=is_final)
        return metadata.to_commit()
