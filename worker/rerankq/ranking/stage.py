"""One stage of a pipeline: picks a model that can read the request, runs a method, and reorders."""

import time
from dataclasses import dataclass, field
from typing import Protocol

from rerankq.config import StageConfig
from rerankq.messages import Reason, Request, StageReport
from rerankq.ranking.calibration import Calibration
from rerankq.ranking.pool import Candidate, reorder
from rerankq.ranking.protocol import Model, Passage, Question, Scoresheet, Urgency


class Method(Protocol):
    """A way to rank, with the model that it asks."""

    @property
    def model(self) -> Model: ...

    def expected_seconds(self, passages: list[Passage]) -> float: ...

    async def fill(self, sheet: Scoresheet) -> None:
        """Score the sheet's passages. Returns by the deadline, whatever the model is doing."""

    def relevance(self, value: float) -> float:
        """A score's value, in [0, 1]."""

    async def check(self) -> None:
        """Raise `ModelError` unless the model tells a plainly relevant passage from an irrelevant one."""


@dataclass(slots=True)
class StageOutcome:
    order: list[Candidate]
    report: StageReport
    shortfall: Reason | None
    """Why the stage did not do all its work."""
    replies: int
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Stage:
    config: StageConfig
    methods: list[Method]
    """In order of preference: the first whose model can read a request serves it."""
    calibration: Calibration | None = None

    def calibrated(self, score: float) -> float:
        return self.calibration.apply(score) if self.calibration else score

    def expected_seconds(self, order: list[Candidate]) -> float:
        return self.methods[0].expected_seconds(self._passages(order))

    async def run(self, request: Request, order: list[Candidate], urgency: Urgency) -> StageOutcome:
        started = time.monotonic()
        passages = self._passages(order)
        reader = next((each for each in self.methods if each.model.can_read(request.query, passages)), None)
        method = reader or self.methods[0]
        instruction = self._instruction(request)
        question = self._question(request, instruction if method.model.takes_instruction else "")
        sheet = Scoresheet(question, passages, urgency)
        if passages and reader:
            await reader.fill(sheet)
        elif passages:
            sheet.failure = "unsupported_language"

        name, values, is_query_cut = self.config.name, {}, False
        for position, (value, truncated, query_truncated) in sheet.scores.items():
            candidate, values[position] = order[position], value
            candidate.scores[name] = method.relevance(value)
            candidate.truncated |= truncated
            is_query_cut |= query_truncated
        outcome = StageOutcome(
            order=reorder(order, values),
            report=self._report(method.model, sheet, time.monotonic() - started),
            shortfall=sheet.failure or ("deadline" if len(sheet.scores) < len(passages) else None),
            replies=sheet.replies,
        )
        if instruction and not question.instruction:
            outcome.warnings.append("instruction_ignored")
        if is_query_cut:
            outcome.warnings.append("query_truncated")
        return outcome

    def _passages(self, order: list[Candidate]) -> list[Passage]:
        return [candidate.passage for candidate in order[: self.config.depth]]

    def _instruction(self, request: Request) -> str:
        lines = *self.config.hints, request.instruction or ""
        return "\n".join(line.strip() for line in lines if line.strip())

    def _question(self, request: Request, instruction: str) -> Question:
        config = self.config
        limits = config.max_query_tokens, config.max_document_tokens, config.max_chunks_per_doc
        return Question(request.query, instruction, *limits)

    def _report(self, model: Model, sheet: Scoresheet, seconds: float) -> StageReport:
        return StageReport(
            name=self.config.name,
            model=model.name,
            mode=self.config.mode,
            candidates=len(sheet.passages),
            scored=len(sheet.scores),
            cached=sheet.cached,
            calls=sheet.calls,
            repaired=sheet.repaired,
            ms=round(seconds * 1000, 1),
        )
