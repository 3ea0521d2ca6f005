"""The commit rule for one partition whose records finish out of order.

The committed offset is the lowest unfinished one. Records finished beyond it go in a note, the commit's
metadata, so that the partition's next owner does not repeat them. A note is JSON:

    {"rerankq": 1, "offset": 40, "runs": [1, 3, 2, 10]}

From `offset`, `runs` counts offsets that are alternately unfinished and finished: here 41-43 and 46-55 are
finished. A note that belongs to another offset, or that cannot be read, says nothing.
"""

from collections import deque
from itertools import accumulate, pairwise
from typing import NamedTuple

import orjson

NOTE_VERSION = 1
MAX_NOTE_BYTES = 4096  # Kafka's offset.metadata.max.bytes


class Checkpoint(NamedTuple):
    offset: int
    note: str


class Ledger:
    def __init__(self, committed: Checkpoint | None = None) -> None:
        self.next_offset = committed.offset if committed else None
        """Where reading resumes."""
        self._unfinished: set[int] = set()
        self._finished_earlier = deque(_read_note(committed) if committed else ())

    def start(self, offset: int) -> bool:
        """Note a fetched record, and say whether it still needs an answer. Offsets may have gaps."""
        if self.next_offset is not None and offset < self.next_offset:
            # The log was truncated and has grown again, so these offsets now hold other records.
            self._finished_earlier.clear()
        self.next_offset = offset + 1
        earlier = self._finished_earlier
        while earlier and earlier[0].stop <= offset:
            earlier.popleft()
        if earlier and offset in earlier[0]:
            return False
        self._unfinished.add(offset)
        return True

    def finish(self, offset: int) -> None:
        """Call only once Kafka has acknowledged the record's result."""
        self._unfinished.discard(offset)

    def lag(self, end: int) -> int:
        return max(end - (self.next_offset or 0), 0) + len(self._unfinished)

    def checkpoint(self) -> Checkpoint | None:
        """What is safe to commit now."""
        if (end := self.next_offset) is None:
            return None
        unfinished = sorted(offset for offset in self._unfinished if offset < end)
        finished = [range(after + 1, before) for after, before in pairwise([*unfinished, end])]
        finished += [range(max(run.start, end), run.stop) for run in self._finished_earlier]
        offset = unfinished[0] if unfinished else end
        return Checkpoint(offset, _write_note(offset, [run for run in finished if run]))


def _write_note(offset: int, finished: list[range]) -> str:
    edges = [offset, *(edge for run in finished for edge in (run.start, run.stop))]
    runs = [stop - start for start, stop in pairwise(edges)]
    while runs:
        note = orjson.dumps({"rerankq": NOTE_VERSION, "offset": offset, "runs": runs})
        if len(note) <= MAX_NOTE_BYTES:
            return note.decode()
        # Leaving the last runs out is safe: their records would be answered twice, not lost.
        del runs[len(runs) * 9 // 20 * 2 :]
    return ""


def _read_note(committed: Checkpoint) -> list[range]:
    try:
        note = orjson.loads(committed.note)
    except orjson.JSONDecodeError:
        return []
    match note:
        case {"rerankq": 1, "offset": committed.offset, "runs": [*runs]}:
            if all(isinstance(run, int) and run >= 0 for run in runs):
                edges = list(accumulate(runs, initial=committed.offset))
                return [range(start, stop) for start, stop in zip(edges[1::2], edges[2::2], strict=False)]
    return []
