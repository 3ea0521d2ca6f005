"""Pointwise ranking: each candidate is scored on its own."""

import math
from dataclasses import dataclass

from rerankq.ranking.asking import plain_sheet, senseless, until_deadline
from rerankq.ranking.pool import probability
from rerankq.ranking.protocol import Passage, Score, Scorer, Scoresheet


@dataclass(frozen=True)
class Pointwise:
    model: Scorer
    fallback_score: float | None = None

    def expected_seconds(self, passages: list[Passage]) -> float:
        return self.model.expected_seconds(passages)

    async def fill(self, sheet: Scoresheet) -> None:
        await until_deadline(sheet, lambda: self.model.score(sheet))
        if (fallback := self.fallback_score) is not None:
            value = fallback if self.model.gives_probabilities else _logit(fallback)
            sheet.scores |= dict.fromkeys(sheet.unusable, Score(value))

    def relevance(self, value: float) -> float:
        return value if self.model.gives_probabilities else probability(value)

    async def check(self) -> None:
        await self.model.score(sheet := plain_sheet())
        if sheet.unscored():
            raise senseless("it gave no usable score for a plainly relevant or irrelevant passage")
        relevant, irrelevant = sheet.scores[0].value, sheet.scores[1].value
        if relevant <= irrelevant:
            raise senseless(
                f"it scored a plainly relevant passage {relevant:.3g}, an irrelevant one {irrelevant:.3g}"
            )


def _logit(share: float) -> float:
    return math.log(max(share, 1e-300) / max(1 - share, 1e-300))
