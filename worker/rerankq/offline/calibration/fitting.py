"""Fits a calibration and a floor to labelled scores, and tests them on queries that they have not seen."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, precision_recall_curve, precision_score, recall_score
from sklearn.model_selection import StratifiedGroupKFold

from rerankq.errors import RerankqError

FOLDS = 5
BINS = 10

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


class Target(NamedTuple):
    measure: Literal["precision", "recall"]
    value: float


class Fit(NamedTuple):
    slope: float
    intercept: float

    @classmethod
    def of(cls, log_odds: Floats, relevant: Flags) -> Self:
        # The library's mild penalty keeps the slope finite where a threshold splits the classes perfectly.
        regression = LogisticRegression().fit(log_odds[:, None], relevant)
        return cls(float(regression.coef_[0, 0]), float(regression.intercept_[0]))

    def apply(self, log_odds: Floats) -> Floats:
        return np.asarray(expit(self.slope * log_odds + self.intercept))


def floor_for(target: Target, scores: Floats, relevant: Flags) -> float | None:
    """The lowest floor with the wanted precision, if any has it, or the highest with the wanted recall."""
    precision, recall, thresholds = precision_recall_curve(relevant, scores)
    reached = (precision if target.measure == "precision" else recall)[:-1]
    if not len(enough := np.flatnonzero(reached >= target.value)):
        return None
    place = enough[0] if target.measure == "precision" else enough[-1]
    # Halfway to the best score that must fail, so that rounding decides nothing.
    return float(thresholds[place - 1 : place + 1].mean()) if place else 0.0


def calibration_error(scores: Floats, relevant: Flags) -> float:
    """The expected calibration error: how far scores are from the share of relevant ones in their bin."""
    bins = np.minimum(scores * BINS, BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, weights=scores - relevant)).sum() / len(scores))


@dataclass(frozen=True)
class HeldOut:
    """Each query is scored by a fit to the other folds."""

    error_before: float
    error_after: float
    brier_before: float
    brier_after: float
    precision: float | None
    recall: float | None

    @classmethod
    def of(cls, log_odds: Floats, relevant: Flags, queries: list[str], target: Target | None) -> Self:
        groups = np.array(queries)
        if (fewest := min(len(set(groups[relevant])), len(set(groups[~relevant])))) < FOLDS:
            raise RerankqError(
                f"too few queries to calibrate: at least {FOLDS} need a relevant candidate that was scored, "
                f"and as many an irrelevant one, but there are {fewest}"
            )
        before, after, kept = expit(log_odds), np.zeros_like(log_odds), np.zeros_like(relevant)
        for seen, unseen in StratifiedGroupKFold(FOLDS).split(log_odds, relevant, groups):
            scores = Fit.of(log_odds[seen], relevant[seen]).apply(log_odds)
            after[unseen] = scores[unseen]
            if target and (floor := floor_for(target, scores[seen], relevant[seen])) is not None:
                kept[unseen] = scores[unseen] >= floor
        return cls(
            calibration_error(before, relevant),
            calibration_error(after, relevant),
            float(brier_score_loss(relevant, before)),
            float(brier_score_loss(relevant, after)),
            float(precision_score(relevant, kept, zero_division=0)) if target else None,
            float(recall_score(relevant, kept)) if target else None,
        )
