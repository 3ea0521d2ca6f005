"""A pipeline: stages that each reorder the top of the last one's order, and then a score threshold."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from pydantic import TypeAdapter

from rerankq.concurrency import in_slices
from rerankq.config import PipelineConfig, PointwiseConfig, StageConfig
from rerankq.logs import log
from rerankq.ranking.calibration import Calibration
from rerankq.ranking.types import (
    Excerpt,
    ModelInfo,
    Passage,
    Priority,
    Query,
    RankingMethod,
    Score,
    ScoreRequest,
    ScoreSink,
)
from rerankq_client.messages import (
    Latency,
    Ranked,
    Reason,
    Request,
    Result,
    StageReport,
    Status,
    ranked_fields,
)

# The time reserved for a later stage, as a multiple of what it needs on an idle device.
RESERVE_FACTOR = 2

RANKED_LIST = TypeAdapter(list[Ranked])


@dataclass(slots=True, eq=False)
class Candidate:
    """One of a request's documents, with the scores that it has been given so far."""

    index: int
    passage: Passage
    scores: dict[str, float] = field(default_factory=dict)
    """By the name of the stage."""
    truncated: bool = False
    last_score: Score | None = None
    """From the last stage whose model read it."""

    @property
    def excerpt(self) -> Excerpt | None:
        return self.last_score.excerpt if self.last_score else None

    @property
    def span(self) -> tuple[int, int] | None:
        score = self.last_score
        return score.excerpt[:2] if score and score.truncated and score.excerpt else None


@dataclass(slots=True)
class StageOutcome:
    """What one stage did with a request."""

    order: list[Candidate]
    report: StageReport
    incomplete_reason: Reason | None
    replies: int
    warnings: list[str] = field(default_factory=list)


class Stage:
    """One stage of a pipeline. The first of its methods whose model can read a request serves it."""

    def __init__(
        self, config: StageConfig, methods: list[RankingMethod], calibration: Calibration | None = None
    ) -> None:
        self.config = config
        self.methods = methods
        self.calibration = calibration
        self._by_model = dict(zip(config.models, methods, strict=False))
        self._hints = config.hints
        self._has_advised = False
        self._max_chunks = config.max_chunks_per_doc if isinstance(config, PointwiseConfig) else 1

    def set_method(self, model: str, method: RankingMethod, calibration: Calibration | None) -> None:
        """Adds or replaces the method for one of the stage's models, given by its name in the settings."""
        self._by_model[model] = method
        self.methods = [self._by_model[name] for name in self.config.models if name in self._by_model]
        self.calibration = calibration

    def calibrated(self, score: float) -> float:
        return self.calibration.apply(score) if self.calibration else score

    def expected_seconds(self, order: list[Candidate]) -> float:
        return self.methods[0].expected_seconds(self._passages(order))

    async def run(self, request: Request, order: list[Candidate], priority: Priority) -> StageOutcome:
        started, config = time.monotonic(), self.config
        passages = self._passages(order)
        able = next(
            (each for each in self.methods if each.model.info.can_read(request.query, passages)), None
        )
        method = able or self.methods[0]
        lines = (line.strip() for line in (*self._hints, request.instruction or ""))
        instruction = "\n".join(filter(None, lines))
        query = Query(
            request.query,
            instruction if method.model.info.takes_instruction else "",
            config.max_query_tokens,
            min(config.max_document_tokens, request.max_tokens_per_doc or config.max_document_tokens),
            min(self._max_chunks, request.max_chunks_per_doc or self._max_chunks),
            config.truncation == "best_window",
        )
        sink = ScoreSink()
        if passages and able:
            await able.rank(ScoreRequest(query, dict(enumerate(passages)), priority), sink)
        elif passages:
            sink.failure = "unsupported_language"
            self._advise_once()

        query_truncated = False
        async for positions in in_slices(list(sink.scores)):
            for position in positions:
                score, candidate = sink.scores[position], order[position]
                candidate.scores[config.name] = method.relevance(score.value)
                candidate.truncated |= score.truncated
                if score.was_read:
                    candidate.last_score = score
                query_truncated |= score.query_truncated
        outcome = StageOutcome(
            order=_reorder(order, sink.scores),
            report=self._report(method.model.info, len(passages), sink, time.monotonic() - started),
            incomplete_reason=sink.failure or ("deadline" if len(sink.scores) < len(passages) else None),
            replies=sink.stats.replies,
        )
        if instruction and not query.instruction:
            outcome.warnings.append("instruction_ignored")
        if query_truncated:
            outcome.warnings.append("query_truncated")
        return outcome

    def _advise_once(self) -> None:
        if not self._has_advised:
            self._has_advised = True
            log.warning(
                "requests in a language that the model cannot read keep their order; to rank them, name a"
                " multilingual model with --model, or as the stage's other_languages",
                stage=self.config.name,
                example="cross-encoder/mmarco-mMiniLMv2-L12-H384-v1",
            )

    def _passages(self, order: list[Candidate]) -> list[Passage]:
        return [candidate.passage for candidate in order[: self.config.depth]]

    def _report(self, model: ModelInfo, candidates: int, sink: ScoreSink, seconds: float) -> StageReport:
        return StageReport(
            name=self.config.name,
            model=model.name,
            mode=self.config.mode,
            candidates=candidates,
            scored=len(sink.scores),
            cached=sink.stats.cached,
            calls=sink.stats.calls,
            repaired=sink.stats.repaired,
            ms=round(seconds * 1000, 1),
        )


def _reorder(order: list[Candidate], scores: Mapping[int, Score]) -> list[Candidate]:
    """Sorts the scored candidates among the positions that they hold. Ties and the unscored stay in place."""
    positions = sorted(scores)
    values = {position: scores[position].value for position in positions}
    best_first = sorted(positions, key=values.__getitem__, reverse=True)
    reordered = list(order)
    for position, source in zip(positions, best_first, strict=True):
        reordered[position] = order[source]
    return reordered


@dataclass(frozen=True, slots=True)
class ScoreThreshold:
    """Drops the candidates that score too low to count as evidence."""

    min_score: float | None
    min_score_ratio: float | None

    @property
    def is_set(self) -> bool:
        return self.min_score is not None or self.min_score_ratio is not None

    def apply(
        self, order: list[Candidate], scores: Mapping[Candidate, float], *, is_complete: bool
    ) -> tuple[list[Candidate], bool | None]:
        """Returns the candidates to keep, and `no_evidence`, given the scores of those that have one."""
        best = max(scores.values(), default=0)
        threshold = max(self.min_score or 0, (self.min_score_ratio or 0) * best)
        rejected = {candidate for candidate, score in scores.items() if score < threshold}
        kept = [candidate for candidate in order if candidate not in rejected]
        passed = [candidate for candidate in kept if candidate in scores]
        if is_complete:
            return passed, not passed
        # What the stage never saw may still be evidence, so only what it rejected is dropped.
        return kept, False if passed else None


class Pipeline:
    """Runs a request through its stages, and builds the result."""

    def __init__(self, config: PipelineConfig, stages: list[Stage]) -> None:
        self.config = config
        self.stages = stages
        self._threshold_stage_name = config.threshold_stage

    async def rank(self, request: Request, priority: Priority) -> Result:
        threshold_stage = self._stage_named(self._threshold_stage_name)
        threshold = self._threshold(request, threshold_stage)
        if threshold.is_set and threshold_stage is None:
            message = "min_score and min_score_ratio need a pointwise stage, and this pipeline has none"
            return Result.refusing(request, "invalid_request", message)
        started = time.monotonic()
        order, blank = await _candidates_of(request)
        outcomes: list[StageOutcome] = []
        for number, stage in enumerate(self.stages):
            own_priority = _reserve_time(self.stages[number + 1 :], order, priority)
            outcomes.append(await stage.run(request, order, own_priority))
            order = outcomes[-1].order

        kept, no_evidence = order + blank, None
        if threshold.is_set and threshold_stage:
            name, calibrated = threshold_stage.config.name, threshold_stage.calibrated
            scores: dict[Candidate, float] = {}
            async for some in in_slices(order):
                scores |= {each: calibrated(each.scores[name]) for each in some if name in each.scores}
            is_complete = not outcomes[self.stages.index(threshold_stage)].incomplete_reason
            kept, no_evidence = threshold.apply(kept, scores, is_complete=is_complete)
        scored_by = next((each.report.name for each in reversed(outcomes) if each.report.scored), None)
        reason = next((each.incomplete_reason for each in outcomes if each.incomplete_reason), None)
        replies = sum(outcome.replies for outcome in outcomes)
        return Result.answering(
            request,
            _status(reason, scored_by),
            reason=reason,
            scored_by=scored_by,
            results=await self._results(request, kept[: request.top_n or None], scored_by),
            no_evidence=no_evidence if request.documents else True,
            repair_rate=sum(outcome.report.repaired for outcome in outcomes) / max(replies, 1),
            stages=[outcome.report for outcome in outcomes],
            warnings=sorted({warning for outcome in outcomes for warning in outcome.warnings}),
            latency_ms=Latency.of(started - priority.sent_at, time.monotonic() - started),
        )

    def _stage_named(self, name: str | None) -> Stage | None:
        return next((stage for stage in self.stages if stage.config.name == name), None)

    async def _results(self, request: Request, kept: list[Candidate], scored_by: str | None) -> list[Ranked]:
        stage, results = self._stage_named(scored_by), []
        async for some in in_slices(kept):
            scores = [each.scores.get(scored_by or "") for each in some]
            if stage and stage.calibration:
                scores = [None if score is None else stage.calibrated(score) for score in scores]
            results += RANKED_LIST.validate_python(
                [
                    ranked_fields(request, each.index, score, each.scores, each.truncated, each.span)
                    for each, score in zip(some, scores, strict=True)
                ]
            )
        return results

    def _threshold(self, request: Request, stage: Stage | None) -> ScoreThreshold:
        """The request's own, else the pipeline's, else the one that was fitted with the calibration."""
        fitted = stage.calibration.min_score if stage and stage.calibration else None
        return ScoreThreshold(
            _first_set(request.min_score, self.config.min_score, fitted),
            _first_set(request.min_score_ratio, self.config.min_score_ratio),
        )


async def _candidates_of(request: Request) -> tuple[list[Candidate], list[Candidate]]:
    """Those with text to read, and the blank ones, each in first-stage order."""
    readable: list[Candidate] = []
    blank: list[Candidate] = []
    async for indexes in in_slices(range(len(request.documents))):
        for index in indexes:
            document = request.documents[index]
            version = document.get("version") if isinstance(document, dict) else None
            candidate = Candidate(index, Passage.of(*request.title_and_text(document), version))
            if candidate.passage.text:
                readable.append(candidate)
            else:
                blank.append(candidate)
    return readable, blank


def _reserve_time(later_stages: list[Stage], order: list[Candidate], priority: Priority) -> Priority:
    """Brings a stage's deadline forward by what the later stages need, up to an equal share each."""
    if priority.deadline is None or not later_stages:
        return priority
    share = max(priority.deadline - time.monotonic(), 0) / (len(later_stages) + 1)
    reserve = sum(min(share, RESERVE_FACTOR * stage.expected_seconds(order)) for stage in later_stages)
    return replace(priority, deadline=priority.deadline - reserve)


def _status(reason: Reason | None, scored_by: str | None) -> Status:
    if reason is None:
        return "ok"
    return "partial" if scored_by else "fallback"


def _first_set(*values: float | None) -> float | None:
    return next((value for value in values if value is not None), None)
