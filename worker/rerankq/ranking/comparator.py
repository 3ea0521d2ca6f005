"""What the listwise, pairwise and setwise methods share: sending comparisons to a judge in time."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from rerankq.concurrency import in_slices
from rerankq.config import BaseStageConfig
from rerankq.logs import log
from rerankq.ranking.types import (
    Comparison,
    Excerpt,
    Judge,
    Passage,
    Score,
    ScoreRequest,
    ScoreSink,
    self_check_error,
    self_check_request,
    sigmoid,
    until_deadline,
)

# Rounds are planned with this much time to spare, since missing the last one wastes them all.
SAFETY_FACTOR = 1.25


@dataclass
class Slowdown:
    """How much longer a stage's recent comparisons took than its judge expected, as under load."""

    factor: float = 1


class Comparator:
    """Sends one request's comparisons to a judge. Candidates are identified by their positions."""

    def __init__(self, judge: Judge, request: ScoreRequest, sink: ScoreSink, slowdown: Slowdown) -> None:
        self.candidate_count = len(request.passages)
        self.answered: list[Comparison] = []
        self._judge = judge
        self._request = request
        self._sink = sink
        self._slowdown = slowdown

    async def compare(self, groups: Sequence[Sequence[int]]) -> list[list[float] | None]:
        """Asks about all the groups at once, and returns the scores of each, or None if it got no answer."""
        comparisons = [Comparison(list(group)) async for some in in_slices(groups) for group in some]
        if not comparisons:
            return []
        request, sink, started = self._request, self._sink, time.monotonic()
        await until_deadline(lambda: self._judge.compare(request, comparisons, sink), request, sink)
        answered = [comparison for comparison in comparisons if comparison.scores is not None]
        if len(answered) < len(comparisons):
            self.mark_incomplete()
        elif len(groups) == 1:
            self._observe(groups[0], time.monotonic() - started)
        self.answered += answered
        return [comparison.scores for comparison in comparisons]

    async def preferences(self, pairs: Sequence[Sequence[int]]) -> list[float | None]:
        """For each pair, from 1 (the first is better) to -1. Both orders are asked, against position bias."""
        scores = await self.compare([order for a, b in pairs for order in ((a, b), (b, a))])
        preferences: list[float | None] = []
        async for numbers in in_slices(range(0, len(scores), 2)):
            for number in numbers:
                forward, backward = scores[number : number + 2]
                if forward and backward:
                    preferences.append(sigmoid(forward[0] - forward[1]) - sigmoid(backward[0] - backward[1]))
                else:
                    preferences.append(None)
        return preferences

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() >= (self._request.priority.deadline or math.inf)

    def rounds_left(self, group: Sequence[int]) -> float:
        """How many more comparisons like this one can run in sequence before the deadline."""
        deadline = self._request.priority.deadline
        seconds = SAFETY_FACTOR * self._slowdown.factor * self._expected_seconds(group)
        return math.inf if deadline is None or not seconds else (deadline - time.monotonic()) / seconds

    def mark_incomplete(self) -> None:
        self._sink.mark_incomplete()

    def _observe(self, group: Sequence[int], seconds: float) -> None:
        # Other work waits as long as it must, so its times say nothing about a live request with a deadline.
        priority = self._request.priority
        if (
            priority.deadline is not None
            and not priority.bulk
            and (expected := self._expected_seconds(group))
        ):
            self._slowdown.factor += (seconds / expected - self._slowdown.factor) / 2

    def _expected_seconds(self, group: Sequence[int]) -> float:
        return self._judge.expected_seconds([self._request.passages[position] for position in group])


def best_first(group: Sequence[int], scores: Sequence[float]) -> list[int]:
    """The group sorted by its scores. Ties keep their order."""
    return [group[place] for place in sorted(range(len(group)), key=lambda place: -scores[place])]


@dataclass(frozen=True)
class ComparisonMethod(ABC):
    """A ranking method that orders candidates by comparing them. Each is scored 1 - rank / count."""

    model: Judge
    config: BaseStageConfig
    slowdown: Slowdown = field(default_factory=Slowdown, kw_only=True)

    @abstractmethod
    async def order(self, comparator: Comparator) -> list[int]:
        """The positions of the candidates that could be ranked, best first."""

    @abstractmethod
    def comparisons_needed(self, candidate_count: int) -> float:
        """An estimate, by which time is reserved for this stage."""

    def expected_seconds(self, passages: list[Passage]) -> float:
        one_comparison = self.model.expected_seconds(passages[: self.config.group_size])
        return self.comparisons_needed(len(passages)) * one_comparison

    async def rank(self, request: ScoreRequest, sink: ScoreSink) -> None:
        if len(request.passages) == 1:
            sink.scores[0] = Score(1, was_read=False)
            return
        comparator = Comparator(self.model, request, sink, self.slowdown)
        ranking = await self.order(comparator)
        excerpts: dict[int, Excerpt] = {}
        query_truncated = False
        async for comparisons in in_slices(comparator.answered):
            for comparison in comparisons:
                cut = zip(comparison.positions, comparison.excerpts, strict=False)
                excerpts |= {position: excerpt for position, excerpt in cut if excerpt}
                query_truncated |= comparison.query_truncated
        async for ranks in in_slices(range(len(ranking))):
            for rank in ranks:
                value, excerpt = 1 - rank / len(ranking), excerpts.get(ranking[rank])
                sink.scores[ranking[rank]] = Score(value, excerpt is not None, query_truncated, excerpt)

    def relevance(self, value: float) -> float:
        return value

    async def self_check(self) -> None:
        sink = ScoreSink()
        comparator = Comparator(self.model, self_check_request(), sink, Slowdown())
        [preference] = await comparator.preferences([(0, 1)])
        if sink.outage:
            raise sink.outage
        if preference is None:
            raise self_check_error("it gave no usable answer when asked to compare two passages")
        if preference < 0:
            raise self_check_error("it preferred a plainly irrelevant passage to a relevant one")
        if preference == 0:
            # A model that always picks the first passage leaves an order as it is. Any other scrambles it.
            if await self.order(comparator) != [0, 1]:
                raise self_check_error("it chose the last passage shown, whether relevant or not")
            log.warning(
                "a model chose by position between a relevant and an irrelevant passage",
                model=self.model.info.name,
            )
