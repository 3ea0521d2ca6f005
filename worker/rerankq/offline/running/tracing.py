"""What each stage of a pipeline did with a request, which a result does not tell in full."""

import time
from contextvars import ContextVar
from dataclasses import dataclass, field

from rerankq.messages import Request
from rerankq.ranking.pool import Candidate
from rerankq.ranking.protocol import Urgency
from rerankq.ranking.stage import Stage, StageOutcome


@dataclass(slots=True)
class Cost:
    """Inputs that ran together share their cost evenly, so no count need be whole."""

    seconds: float = 0
    calls: float = 0
    replies: float = 0
    repaired: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.seconds + other.seconds,
            self.calls + other.calls,
            self.replies + other.replies,
            self.repaired + other.repaired,
        )

    def __truediv__(self, count: int) -> "Cost":
        return Cost(self.seconds / count, self.calls / count, self.replies / count, self.repaired / count)


@dataclass(slots=True)
class StageTrace:
    """Candidates are known by their indexes in the request."""

    order: list[int]
    """Every candidate: as the stage found them while it runs, and then as it left them."""
    scores: dict[int, float] = field(default_factory=dict)
    doubtful: set[int] = field(default_factory=set)
    """Those about which a reply needed repair, or was unusable."""
    finished: bool = False
    cost: Cost = field(default_factory=Cost)
    """With what stored answers cost when they were given."""
    timed_until: float = 0
    """The moment up to which the stage's time has been shared out among answers."""

    @property
    def sound_scores(self) -> dict[int, float]:
        """Without repaired ones, and without fallback scores."""
        return {index: score for index, score in self.scores.items() if index not in self.doubtful}


traces: ContextVar[list[StageTrace]] = ContextVar("traces")
"""Of the request that the current task is ranking. The last is of the stage that is running."""


class TracedStage(Stage):
    async def run(self, request: Request, order: list[Candidate], urgency: Urgency) -> StageOutcome:
        readable = [candidate.index for candidate in order]
        blank = sorted(set(range(len(request.documents))) - set(readable))
        started = time.perf_counter()
        traces.get().append(trace := StageTrace(readable + blank, timed_until=started))
        outcome = await super().run(request, order, urgency)
        name = self.config.name
        trace.cost.seconds += time.perf_counter() - started
        trace.order = [candidate.index for candidate in outcome.order] + blank
        trace.scores = {each.index: each.scores[name] for each in outcome.order if name in each.scores}
        trace.finished = not outcome.shortfall
        return outcome
