"""The floor: drops candidates that score too low to count as evidence."""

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
        self, order: list[Candidate], stage: str, finished: bool
    ) -> tuple[list[Candidate], bool | None]:
        """Return the candidates to keep, and `no_evidence`, going by the scores from `stage`."""
        scores = {candidate: candidate.scores[stage] for candidate in order if stage in candidate.scores}
        threshold = max(self.min_score or 0, (self.min_score_ratio or 0) * max(scores.values(), default=0))
        passed = [candidate for candidate, score in scores.items() if score >= threshold]
        if finished:
            return passed, not passed
        # What the stage never saw may yet be evidence, so only its rejections are acted on.
        kept = [candidate for candidate in order if scores.get(candidate, threshold) >= threshold]
        return kept, False if passed else None
