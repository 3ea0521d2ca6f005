"""Pointwise ranking: each candidate is scored alone."""

from dataclasses import dataclass

from rerankq.config import PointwiseConfig
from rerankq.ranking.types import (
    Passage,
    Score,
    Scorer,
    ScoreRequest,
    ScoreSink,
    log_odds,
    self_check_error,
    self_check_request,
    sigmoid,
    until_deadline,
)


@dataclass(frozen=True)
class Pointwise:
    """The pointwise ranking method."""

    model: Scorer
    config: PointwiseConfig

    def expected_seconds(self, passages: list[Passage]) -> float:
        return self.model.expected_seconds(passages)

    async def rank(self, request: ScoreRequest, sink: ScoreSink) -> None:
        await until_deadline(lambda: self.model.score(request, sink), request, sink)
        if (fallback := self.config.fallback_score) is not None:
            # With almost no edge, a fallback of 0 or 1 lies beyond every real logit.
            value = fallback if self.model.info.gives_probabilities else log_odds(fallback, edge=1e-300)
            sink.scores |= dict.fromkeys(sink.unusable, Score(value, was_read=False))

    def relevance(self, value: float) -> float:
        return value if self.model.info.gives_probabilities else sigmoid(value)

    async def self_check(self) -> None:
        request, sink = self_check_request(), ScoreSink()
        await self.model.score(request, sink)
        if sink.outage:
            raise sink.outage
        if len(sink.scores) < len(request.passages):
            raise self_check_error("it gave no usable score for a plainly relevant or irrelevant passage")
        relevant, irrelevant = sink.scores[0].value, sink.scores[1].value
        if relevant <= irrelevant:
            raise self_check_error(
                f"it scored a plainly relevant passage {relevant:.3g}, an irrelevant one {irrelevant:.3g}"
            )
