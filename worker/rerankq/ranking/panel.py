"""What an ordering method works with: it puts groups of candidates to a judge, and hears the verdicts."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from rerankq.ranking.asking import until_deadline
from rerankq.ranking.protocol import Comparison, Judge, Scoresheet

# Rounds are planned with this much time to spare, since missing the last one wastes them all.
SAFETY_FACTOR = 1.25


@dataclass
class Pace:
    """How much longer a stage's comparisons have lately taken than its judge expected, as under load."""

    slowdown: float = 1


class Panel:
    """Candidates are known by their positions on the sheet."""

    def __init__(self, judge: Judge, sheet: Scoresheet, pace: Pace) -> None:
        self.size = len(sheet.passages)
        self.answered: list[Comparison] = []
        self._judge = judge
        self._sheet = sheet
        self._pace = pace

    async def weigh(self, groups: Sequence[Sequence[int]]) -> list[list[float] | None]:
        """Ask about all the groups at once. One that has no usable answer by the deadline gives None."""
        comparisons = [Comparison(list(group)) for group in groups]
        if not comparisons:
            return []
        started = time.monotonic()
        await until_deadline(self._sheet, lambda: self._judge.compare(self._sheet, comparisons))
        answered = [comparison for comparison in comparisons if comparison.weights is not None]
        # Other work waits for as long as it must, which says nothing of how a hurried request will fare.
        is_hurried = self._sheet.urgency.deadline is not None and not self._sheet.urgency.bulk
        if len(answered) < len(comparisons):
            self.fall_short()
        elif len(groups) == 1 and is_hurried and (expected := self._expected_seconds(groups[0])):
            self._pace.slowdown += ((time.monotonic() - started) / expected - self._pace.slowdown) / 2
        self.answered += answered
        return [comparison.weights for comparison in comparisons]

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() >= (self._sheet.urgency.deadline or math.inf)

    def rounds_left(self, group: Sequence[int]) -> float:
        """How many more comparisons like this one can follow each other before the deadline."""
        deadline = self._sheet.urgency.deadline
        seconds = SAFETY_FACTOR * self._pace.slowdown * self._expected_seconds(group)
        return math.inf if deadline is None or not seconds else (deadline - time.monotonic()) / seconds

    def fall_short(self) -> None:
        """Note that some work is left undone: for lack of time, unless the judge has said otherwise."""
        self._sheet.failure = self._sheet.failure or "deadline"

    def _expected_seconds(self, group: Sequence[int]) -> float:
        return self._judge.expected_seconds([self._sheet.passages[position] for position in group])


def best_first(group: Sequence[int], weights: Sequence[float]) -> list[int]:
    """Ties keep their order."""
    return [group[place] for place in sorted(range(len(group)), key=lambda place: -weights[place])]
