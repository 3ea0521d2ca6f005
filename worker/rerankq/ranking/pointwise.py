"""A stage that scores each candidate on its own."""

import asyncio
import time
from dataclasses import dataclass, field

from rerankq.config import StageConfig
from rerankq.logs import log, without_message
from rerankq.messages import Reason, Request, StageReport
from rerankq.ranking.pool import Candidate, probability, reorder
from rerankq.ranking.protocol import Passage, Question, Scorer, Scoresheet, Urgency


@dataclass(slots=True)
class StageOutcome:
    order: list[Candidate]
    report: StageReport
    shortfall: Reason | None
    """Why the stage did not do all its work."""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class PointwiseStage:
    config: StageConfig
    scorers: list[Scorer]
    """In order of preference: the first that can read a request serves it."""

    def expected_seconds(self, order: list[Candidate]) -> float:
        return self.scorers[0].expected_seconds(self._passages(order))

    async def run(self, request: Request, order: list[Candidate], urgency: Urgency) -> StageOutcome:
        """Return by the deadline, whatever the model is doing."""
        started = time.monotonic()
        passages = self._passages(order)
        reader = next((scorer for scorer in self.scorers if scorer.can_read(request.query, passages)), None)
        scorer = reader or self.scorers[0]
        instruction = self._instruction(request)
        sheet = Scoresheet(self._question(request, instruction * scorer.takes_instruction), passages, urgency)
        if reader:
            await _score_until_deadline(reader, sheet)
        else:
            sheet.failure = "unsupported_language"

        for position, score in sheet.scores.items():
            order[position].scores[self.config.name] = probability(score.logit)
            order[position].truncated |= score.truncated
        outcome = StageOutcome(
            order=reorder(order, {position: score.logit for position, score in sheet.scores.items()}),
            report=self._report(scorer, sheet, time.monotonic() - started),
            shortfall=(sheet.failure or "deadline") if len(sheet.scores) < len(passages) else None,
        )
        if instruction and not scorer.takes_instruction:
            outcome.warnings.append("instruction_ignored")
        if any(score.query_truncated for score in sheet.scores.values()):
            outcome.warnings.append("query_truncated")
        return outcome

    def _passages(self, order: list[Candidate]) -> list[Passage]:
        return [candidate.passage for candidate in order[: self.config.depth]]

    def _instruction(self, request: Request) -> str:
        hints = [self.config.hint] if isinstance(self.config.hint, str) else self.config.hint
        return "\n".join(line.strip() for line in (*hints, request.instruction or "") if line.strip())

    def _question(self, request: Request, instruction: str) -> Question:
        config = self.config
        limits = config.max_query_tokens, config.max_document_tokens, config.max_chunks_per_doc
        return Question(request.query, instruction, *limits)

    def _report(self, scorer: Scorer, sheet: Scoresheet, seconds: float) -> StageReport:
        return StageReport(
            name=self.config.name,
            model=scorer.name,
            mode=self.config.mode,
            candidates=len(sheet.passages),
            scored=len(sheet.scores),
            cached=sheet.cached,
            calls=sheet.calls,
            repaired=0,
            ms=round(seconds * 1000, 1),
        )


async def _score_until_deadline(scorer: Scorer, sheet: Scoresheet) -> None:
    deadline = sheet.urgency.deadline
    seconds_left = None if deadline is None else deadline - time.monotonic()
    if sheet.passages and (seconds_left is None or seconds_left > 0):
        try:
            async with asyncio.timeout(seconds_left) as timer:
                await scorer.score(sheet)
        except Exception as error:
            if not timer.expired():
                log.error("a stage failed", model=scorer.name, error=without_message(error))
                sheet.failure = "model_error"
