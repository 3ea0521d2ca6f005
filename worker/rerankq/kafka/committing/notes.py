"""What a partition's owner leaves for the next one, in a commit's metadata.

    {"rerankq": 1, "offset": 40, "runs": [1, 3, 2, 10], "held": true, "suspects_below": 56, "strikes": 1}

From `offset`, `runs` counts offsets that are alternately unfinished and finished: here 41-43 and 46-55 are
finished. A note that belongs to another offset, or that cannot be read, says nothing.
"""

from itertools import accumulate, pairwise
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, NonNegativeInt, ValidationError

MAX_NOTE_BYTES = 4096  # Kafka's offset.metadata.max.bytes


class Checkpoint(NamedTuple):
    offset: int
    note: str


class Note(BaseModel):
    rerankq: Literal[1]
    offset: int
    runs: list[NonNegativeInt] = []
    held: bool = False
    """An owner died, and records that it may have been working on are still unanswered."""
    suspects_below: int = 0
    """The unfinished records below this offset were in flight when a second owner died."""
    strikes: int = 0
    """How many owners died with only the record at `offset` in flight."""

    @classmethod
    def of(cls, offset: int, finished: list[range]) -> Self:
        edges = [offset, *(edge for run in finished if run for edge in (run.start, run.stop))]
        return cls(rerankq=1, offset=offset, runs=[stop - start for start, stop in pairwise(edges)])

    @classmethod
    def read(cls, committed: Checkpoint) -> Self:
        try:
            note = cls.model_validate_json(committed.note)
        except ValidationError:
            return cls.of(committed.offset, [])
        return note if note.offset == committed.offset else cls.of(committed.offset, [])

    def finished(self) -> list[range]:
        edges = list(accumulate(self.runs, initial=self.offset))
        return [range(start, stop) for start, stop in zip(edges[1::2], edges[2::2], strict=False)]

    def checkpoint(self) -> Checkpoint:
        while len(text := self.model_dump_json(exclude_defaults=True)) > MAX_NOTE_BYTES:
            # Leaving the last runs out is safe: their records would be answered twice, not lost.
            del self.runs[len(self.runs) * 9 // 20 * 2 :]
        return Checkpoint(self.offset, text)
