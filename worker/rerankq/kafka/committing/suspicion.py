"""Finds a record that kills its worker, so that it cannot cause a crash loop.

A dying process commits nothing, so each commit says beforehand what a death would mean, and a clean hand-over
takes that back. Each death narrows the search:

1. The next owner is wary: until it has caught up, it commits which records it starts before it starts them.
2. Those in flight become suspects, and the next owner runs them one at a time.
3. The suspect that was running alone gets a strike.
"""

import math

from rerankq.kafka.committing.notes import Note


class Suspicion:
    """One owner's view of one partition."""

    def __init__(self, inherited: Note) -> None:
        self.running_alone: int | None = None
        self._inherited = inherited
        self._wary_below = math.inf if inherited.held else 0

    def see_end(self, end: int) -> None:
        """A record that arrives after a death cannot have caused it."""
        self._wary_below = min(self._wary_below, end)

    def is_wary_of(self, offset: int) -> bool:
        return offset < self._wary_below

    def is_suspect(self, offset: int) -> bool:
        return offset < self._inherited.suspects_below

    def strikes(self, offset: int) -> int:
        return self._inherited.strikes if offset == self._inherited.offset else 0

    def annotate(self, note: Note, next_offset: int, *, is_final: bool) -> None:
        suspects_below = self._inherited.suspects_below
        note.held = self.is_wary_of(note.offset)
        note.strikes = self.strikes(note.offset)
        if not is_final:
            note.held = True
            note.strikes += self.running_alone == note.offset
            suspects_below = max(suspects_below, int(min(next_offset, self._wary_below)))
        if suspects_below > note.offset:
            note.suspects_below = suspects_below
