"""A pipeline: stages in sequence, each reordering the head of what the last one left."""

import time
from dataclasses import dataclass, replace
from typing import Any

from rerankq.config import PipelineConfig
from rerankq.messages import Latency, Request, Result, ranked
from rerankq.ranking.floor import Floor
from rerankq.ranking.pool import Candidate, candidates_of
from rerankq.ranking.protocol import Urgency
from rerankq.ranking.stage import Stage, StageOutcome

# Time kept for later stages, over what they would need on an idle device.
RESERVE_FACTOR = 2


@dataclass(frozen=True)
class Cascade:
    config: PipelineConfig
    stages: list[Stage]

    async def rank(self, request: Request, urgency: Urgency) -> Result:
        judge = self._stage_named(self.config.floor_stage)
        floor = self._floor(request, judge)
        if floor.is_set and judge is None:
            message = "min_score and min_score_ratio need a pointwise stage, and this pipeline has none"
            return Result.refusing(request, "invalid_request", message)
        started = time.monotonic()
        order, blank = candidates_of(request.documents)
        outcomes: list[StageOutcome] = []
        for number, stage in enumerate(self.stages, start=1):
            outcome = await stage.run(request, order, _leaving_time_for(self.stages[number:], order, urgency))
            outcomes.append(outcome)
            order = outcome.order

        kept, no_evidence = order + blank, None
        if floor.is_set and judge:
            name = judge.config.name
            scores = {each: judge.calibrated(each.scores[name]) for each in order if name in each.scores}
            verdict = next(outcome for outcome in outcomes if outcome.report.name == name)
            kept, no_evidence = floor.apply(kept, scores, finished=not verdict.shortfall)
        replies = sum(outcome.replies for outcome in outcomes)
        scored_by = next(
            (outcome.report.name for outcome in reversed(outcomes) if outcome.report.scored), None
        )
        reason = next((outcome.shortfall for outcome in outcomes if outcome.shortfall), None)
        return Result.answering(
            request,
            "ok" if reason is None else "partial" if scored_by else "fallback",
            reason=reason,
            scored_by=scored_by,
            results=self._results(request, kept[: request.top_n or None], scored_by),
            no_evidence=no_evidence if request.documents else True,
            repair_rate=sum(outcome.report.repaired for outcome in outcomes) / max(replies, 1),
            stages=[outcome.report for outcome in outcomes],
            warnings=sorted({warning for outcome in outcomes for warning in outcome.warnings}),
            latency_ms=Latency.of(started - urgency.sent_at, time.monotonic() - started),
        )

    def _stage_named(self, name: str | None) -> Stage | None:
        return next((stage for stage in self.stages if stage.config.name == name), None)

    def _results(
        self, request: Request, kept: list[Candidate], scored_by: str | None
    ) -> list[dict[str, Any]]:
        scores = [each.scores.get(scored_by or "") for each in kept]
        if (stage := self._stage_named(scored_by)) and stage.calibration:
            scores = [None if score is None else stage.calibrated(score) for score in scores]
        return [
            ranked(request, each.index, score, each.scores, each.truncated)
            for each, score in zip(kept, scores, strict=True)
        ]

    def _floor(self, request: Request, judge: Stage | None) -> Floor:
        """The request's own, else the pipeline's, else the one that was fitted with the calibration."""
        fitted = judge.calibration.min_score if judge and judge.calibration else None
        min_scores = request.min_score, self.config.min_score, fitted
        return Floor(
            next((each for each in min_scores if each is not None), None),
            self.config.min_score_ratio if request.min_score_ratio is None else request.min_score_ratio,
        )


def _leaving_time_for(later: list[Stage], order: list[Candidate], urgency: Urgency) -> Urgency:
    """Bring a stage's deadline forward by what the later stages need, up to an equal share each."""
    if urgency.deadline is None or not later:
        return urgency
    share = max(urgency.deadline - time.monotonic(), 0) / (len(later) + 1)
    reserve = sum(min(share, RESERVE_FACTOR * stage.expected_seconds(order)) for stage in later)
    return replace(urgency, deadline=urgency.deadline - reserve)
