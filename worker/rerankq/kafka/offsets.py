"""The commit rule for a partition whose records finish out of order.

The committed offset is the lowest unfinished one. Records that finished beyond it are listed in the commit's
metadata, so that the partition's next owner does not repeat them.
"""

import contextlib
from collections import deque
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, NonNegativeInt, ValidationError

from rerankq_client.aiokafka_compat.network import TopicId

MAX_METADATA_BYTES = 4096  # Kafka's offset.metadata.max.bytes
SHRINK_FACTOR = 0.9


class Commit(NamedTuple):
    """What Kafka stores for a group and a partition."""

    offset: int
    metadata: str


# If offset 0 has expired, the consumer moves on to the earliest one.
NEVER_COMMITTED = Commit(0, "")


class CommitMetadata(BaseModel):
    """What a partition's owner tells the next one, as JSON. This is a stored format.

        {"rerankq": 1, "offset": 40, "runs": [1, 3, 2, 10], "held": true, "suspects_below": 56, "strikes": 1}

    From `offset`, `runs` counts offsets that are alternately unfinished and finished: here 41-43 and 46-55
    are finished. `held`, `suspects_below` and `strikes` are for `PoisonMessageDetector`.
    """

    rerankq: Literal[1]
    offset: int
    runs: list[NonNegativeInt] = []
    held: bool = False
    """Set while the partition has an owner. A clean stop clears it, unless it is still recovering."""
    suspects_below: int = 0
    """The unfinished records below this offset were in flight when a second owner crashed."""
    strikes: int = 0
    """How many owners crashed while the record at `offset` was on trial."""
    topic_id: TopicId | None = None
    """The ids of the cluster and of the topic that the offsets belong to."""

    @classmethod
    def of(cls, offset: int, finished: list[range]) -> Self:
        edges = [offset, *(edge for run in finished if run for edge in (run.start, run.stop))]
        return cls(rerankq=1, offset=offset, runs=[stop - start for start, stop in pairwise(edges)])

    @classmethod
    def read(cls, commit: Commit) -> Self:
        """Metadata that cannot be read, or that belongs to another offset, counts as empty."""
        with contextlib.suppress(ValidationError):
            metadata = cls.model_validate_json(commit.metadata)
            if metadata.offset == commit.offset:
                return metadata
        return cls.of(commit.offset, [])

    def is_of_earlier_topic(self, current: TopicId | None) -> bool:
        """Whether the topic has since been deleted. A commit copied to another cluster holds there."""
        own = self.topic_id
        return bool(own and current and own.cluster == current.cluster and own.topic != current.topic)

    def finished(self) -> list[range]:
        edges = list(accumulate(self.runs, initial=self.offset))
        return [range(start, stop) for start, stop in zip(edges[1::2], edges[2::2], strict=False)]

    def to_commit(self) -> Commit:
        while len(text := self.model_dump_json(exclude_defaults=True)) > MAX_METADATA_BYTES:
            # Dropping the last runs is safe: their records are answered twice, not lost.
            pairs_kept = int(len(self.runs) // 2 * SHRINK_FACTOR)
            del self.runs[2 * pairs_kept :]
        return Commit(self.offset, text)


class OffsetTracker:
    """Tracks which of one partition's records are finished, and so what is safe to commit."""

    def __init__(self, committed: Commit = NEVER_COMMITTED) -> None:
        self.next_offset = committed.offset
        """Where reading resumes."""
        self._unfinished: set[int] = set()
        self._finished_by_others = deque(CommitMetadata.read(committed).finished())

    def start(self, offset: int) -> bool:
        """Registers a fetched record, and returns whether it needs an answer. Offsets may skip, or recur."""
        if offset < self.next_offset:
            return offset in self._unfinished
        finished = self._finished_by_others
        self.next_offset = offset + 1
        while finished and finished[0].stop <= offset:
            finished.popleft()
        if finished and offset in finished[0]:
            return False
        self._unfinished.add(offset)
        return True

    def finish(self, offset: int) -> None:
        """Call only once Kafka has acknowledged the record's result."""
        self._unfinished.discard(offset)

    def skip_to(self, offset: int) -> None:
        """Passes offsets that hold no request: transaction markers, and aborted or expired records."""
        self.next_offset = max(self.next_offset, offset)

    def lag(self, end_offset: int) -> int:
        return max(end_offset - self.next_offset, 0) + len(self._unfinished)

    def committable(self) -> CommitMetadata:
        """The offset that is safe to commit now, with the finished records beyond it."""
        end = self.next_offset
        unfinished = sorted(self._unfinished)
        finished = [range(after + 1, before) for after, before in pairwise([*unfinished, end])]
        finished += [range(max(run.start, end), run.stop) for run in self._finished_by_others]
        return CommitMetadata.of(unfinished[0] if unfinished else end, finished)
