"""The floor: drops candidates that score too low to count as evidence."""

from collections.abc import Mapping
from dataclasses import dataclass

from rerankq.ranking.pool import Candidate


@dataclass(frozen=True, slots=True)
class Floor:
    min_score: float | None
    min_score_ratio: float | None

    @property
    def is_set(self) -> bool:
        return self.min_score is not None or self.min_score_ratio is not None

    def apply(
        self, order: list[Candidate], scores: Mapping[Candidate, float], finished: bool
    ) -> tuple[list[Candidate], bool | None]:
        """Return the candidates to keep, and `no_evidence`, given the scores of those that have one."""
        threshold = max(self.min_score or 0, (self.min_score_ratio or 0) * max(scores.values(), default=0))
        passed = [candidate for candidate in order if candidate in scores and scores[candidate] >= threshold]
        if finished:
            return passed, not passed
        # What the stage never saw may yet be evidence, so only its rejections are acted on.
        kept = [candidate for candidate in order if scores.get(candidate, threshold) >= threshold]
        return kept, False if passed else None
