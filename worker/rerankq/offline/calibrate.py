"""`rerankq calibrate`: fits a calibration and a score threshold, and tests them on held-out queries."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, precision_recall_curve, precision_score, recall_score
from sklearn.model_selection import StratifiedGroupKFold

from rerankq.config import Config, PipelineConfig, PointwiseConfig
from rerankq.console import Table, print_json, print_lines, print_table
from rerankq.offline.datasets import Collection, JudgedSource
from rerankq.offline.labels import query_hash
from rerankq.offline.runner import Outcome, Session, open_runner, with_pipelines
from rerankq.ranking.calibration import Calibration, calibration_fingerprints
from rerankq.ranking.pointwise import Pointwise
from rerankq.ranking.types import log_odds
from rerankq_client.errors import ConfigError, RerankqError

FOLDS = 5
BINS = 10

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


class ThresholdTarget(NamedTuple):
    """The precision or recall that a score threshold is to reach."""

    measure: Literal["precision", "recall"]
    value: float


class PlattFit(NamedTuple):
    """A logistic regression of relevance on a score's log-odds."""

    slope: float
    intercept: float

    @classmethod
    def of(cls, logits: Floats, relevant: Flags) -> Self:
        # The library's mild penalty keeps the slope finite where a threshold splits the classes perfectly.
        regression = LogisticRegression().fit(logits[:, None], relevant)
        return cls(float(regression.coef_[0, 0]), float(regression.intercept_[0]))

    def apply(self, logits: Floats) -> Floats:
        return np.asarray(expit(self.slope * logits + self.intercept))


def threshold_for(target: ThresholdTarget, scores: Floats, relevant: Flags) -> float | None:
    """The lowest threshold with the wanted precision, if any, or the highest with the wanted recall."""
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
class HeldOutFigures:
    """Cross-validated figures: each query is scored by a fit to the other folds."""

    error_before: float
    error_after: float
    brier_before: float
    brier_after: float
    precision: float | None
    recall: float | None

    @classmethod
    def of(cls, logits: Floats, relevant: Flags, queries: list[str], target: ThresholdTarget | None) -> Self:
        groups = np.array(queries)
        if (fewest := min(len(set(groups[relevant])), len(set(groups[~relevant])))) < FOLDS:
            raise RerankqError(
                f"too few queries to calibrate: at least {FOLDS} need a relevant candidate that was scored, "
                f"and as many an irrelevant one, but there are {fewest}"
            )
        before, after, kept = expit(logits), np.zeros_like(logits), np.zeros_like(relevant)
        for seen, unseen in StratifiedGroupKFold(FOLDS).split(logits, relevant, groups):
            scores = PlattFit.of(logits[seen], relevant[seen]).apply(logits)
            after[unseen] = scores[unseen]
            if target and (threshold := threshold_for(target, scores[seen], relevant[seen])) is not None:
                kept[unseen] = scores[unseen] >= threshold
        return cls(
            calibration_error(before, relevant),
            calibration_error(after, relevant),
            float(brier_score_loss(relevant, before)),
            float(brier_score_loss(relevant, after)),
            float(precision_score(relevant, kept, zero_division=0)) if target else None,
            float(recall_score(relevant, kept)) if target else None,
        )


@dataclass(frozen=True)
class CalibrateCommand:
    """The `calibrate` command, with its options."""

    source: JudgedSource
    pipeline: str
    stage: str | None
    target: ThresholdTarget | None
    out: Path
    as_json: bool

    def run(self, config: Config, session: Session) -> None:
        config = with_pipelines(config, [self.pipeline])
        self._end_at_the_stage(config.pipelines[self.pipeline])
        collection = self.source.read(config, session.errors)
        with open_runner(config, session) as runner:
            stage = runner.stages(self.pipeline)[-1]
            [method] = stage.methods
            assert isinstance(method, Pointwise)
            model = method.model.info
            fingerprint = calibration_fingerprints(method.config, model.calibration_fingerprints)[0]
            outcomes = runner.run(self.pipeline, collection.requests, self.pipeline)
        scores, relevant, queries = _labelled_scores(collection, outcomes)
        held_out = HeldOutFigures.of(scores, relevant, queries, self.target)
        if (fit := PlattFit.of(scores, relevant)).slope <= 0:
            raise RerankqError(
                "relevant candidates score no higher than the rest; check the model and the qrels"
            )
        threshold = threshold_for(self.target, fit.apply(scores), relevant) if self.target else None
        if self.target and threshold is None:
            raise RerankqError(f"no threshold gives a precision of {self.target.value} on these queries")
        calibration = Calibration(
            model=model.name, fingerprint=fingerprint, min_score=threshold, **fit._asdict()
        )
        calibration.write(self.out)
        counts = {"queries": len(set(queries)), "candidates": len(scores), "relevant": int(relevant.sum())}
        if self.as_json:
            print_json(counts | {"calibration": calibration.model_dump(), "held_out": asdict(held_out)})
        else:
            self._print(counts, held_out, threshold, stage.config.name)

    def _end_at_the_stage(self, pipeline: PipelineConfig) -> None:
        """Drops the stages after the calibrated one, and clears old calibrations, which may be stale."""
        pointwise = [stage.name for stage in pipeline.stages if stage.mode == "pointwise"]
        if (name := self.stage or pipeline.threshold_stage) not in pointwise:
            raise ConfigError(
                f"only a pointwise stage can be calibrated, and {self.pipeline!r} has {pointwise}"
            )
        if self.target and name != pipeline.threshold_stage:
            raise ConfigError(
                f"the threshold belongs to the last pointwise stage, {pipeline.threshold_stage!r}"
            )
        del pipeline.stages[[stage.name for stage in pipeline.stages].index(name) + 1 :]
        if pipeline.stages[-1].other_languages:
            raise ConfigError("a calibration fits one model, so its stage cannot have 'other_languages'")
        for stage in pipeline.stages:
            if isinstance(stage, PointwiseConfig):
                stage.calibration = None

    def _print(
        self, counts: dict[str, int], held_out: HeldOutFigures, threshold: float | None, stage: str
    ) -> None:
        rows = [
            ["before", f"{held_out.error_before:.4f}", f"{held_out.brier_before:.4f}"],
            ["after", f"{held_out.error_after:.4f}", f"{held_out.brier_after:.4f}"],
        ]
        legend = ", ".join(f"{count:,} {name}" for name, count in counts.items())
        title = f"On held-out queries, in {FOLDS} folds"
        print_table(Table(title, ["", "calibration error", "Brier score"], rows, f"{legend}."))
        if held_out.error_after >= held_out.error_before:
            print_lines("Calibration does NOT lower the error on these queries.")
        if threshold is not None:
            print_lines(
                f"The threshold is {threshold:.4f}. On held-out queries, thresholds fitted this way had "
                f"a precision of {held_out.precision:.3f} and a recall of {held_out.recall:.3f}."
            )
        print_lines(f"To use it, give the stage {stage!r} this setting: calibration = {str(self.out)!r}")


def _labelled_scores(collection: Collection, outcomes: list[Outcome]) -> tuple[Floats, Flags, list[str]]:
    """The log-odds of each valid score, whether its candidate is relevant, and the hash of its query."""
    scores: list[float] = []
    relevant: list[bool] = []
    queries: list[str] = []
    for request, outcome in zip(collection.requests, outcomes, strict=True):
        valid, relevance = outcome.stages[-1].valid_scores, collection.relevance(request)
        scores += map(log_odds, valid.values())
        relevant += [relevance[index] for index in valid]
        queries += [query_hash(request.query)] * len(valid)
    return np.array(scores), np.array(relevant, dtype=bool), queries
