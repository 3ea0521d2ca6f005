"""The commit rule for one partition whose records finish out of order.

The committed offset is the lowest unfinished one. Records finished beyond it go in the commit's note, so that
the partition's next owner does not repeat them.
"""

from collections import deque
from itertools import pairwise

from rerankq.kafka.committing.notes import Checkpoint, Note
from rerankq.kafka.committing.suspicion import Suspicion

# If offset 0 has expired, a consumer moves on to the earliest one.
NEVER_COMMITTED = Checkpoint(0, "")


class Ledger:
    def __init__(self, committed: Checkpoint = NEVER_COMMITTED) -> None:
        inherited = Note.read(committed)
        self.suspicion = Suspicion(inherited)
        self.next_offset = committed.offset
        """Where reading resumes."""
        self._unfinished: set[int] = set()
        self._finished_earlier = deque(inherited.finished())

    def start(self, offset: int) -> bool:
        """Note a fetched record, and say whether it still needs an answer. Offsets may have gaps."""
        if offset < self.next_offset:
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

    def skip_to(self, offset: int) -> None:
        """Pass offsets that hold no request: transaction markers, and aborted or expired records."""
        self.next_offset = max(self.next_offset, offset)

    def lag(self, end: int) -> int:
        return max(end - self.next_offset, 0) + len(self._unfinished)

    def checkpoint(self, *, is_final: bool = False) -> Checkpoint:
        """What is safe to commit now. A final one tells the next owner that this one did not die."""
        end = self.next_offset
        unfinished = sorted(offset for offset in self._unfinished if offset < end)
        finished = [range(after + 1, before) for after, before in pairwise([*unfinished, end])]
        finished += [range(max(run.start, end), run.stop) for run in self._finished_earlier]
        note = Note.of(unfinished[0] if unfinished else end, finished)
        self.suspicion.annotate(note, end, is_final=is_final)
        return note.checkpoint()
