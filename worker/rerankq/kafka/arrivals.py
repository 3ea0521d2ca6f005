"""When a record reached its partition, without trusting the clock that stamped it."""

import time
from collections import deque

MAX_SIGHTINGS = 1000
# Replication keeps a record out of sight for a moment after it is stamped.
TOLERANCE_S = 0.05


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
            if end_offset <= offset and stamped_at < seen_at - TOLERANCE_S:
                # The next fetch was waiting for this long, and would have returned the record at once.
                return min(seen_at + self._fetch_wait_s, now)
        return stamped_at
