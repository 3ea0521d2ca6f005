"""Turns a pointwise stage's scores into probabilities of relevance, by Platt scaling."""

import hashlib
import math
from pathlib import Path

import orjson
from pydantic import PositiveFloat

from rerankq.config import StageConfig
from rerankq.errors import ModelError
from rerankq.messages import Fraction
from rerankq.ranking.pool import probability
from rerankq.stored import Stored

# Scores are held this far from 0 and 1, where their log-odds have no end.
EDGE = 1e-7


class Calibration(Stored):
    model: str
    """name@revision, for people to read."""
    fingerprint: str
    slope: PositiveFloat
    """Positive, so that a calibration never changes an order."""
    intercept: float
    min_score: Fraction | None = None
    """The floor, on the calibrated scale."""

    def apply(self, score: float) -> float:
        return probability(self.slope * log_odds(score) + self.intercept)


def log_odds(score: float) -> float:
    return math.log(max(score, EDGE) / max(1 - score, EDGE))


def fingerprints_of(stage: StageConfig, model_fingerprints: list[str]) -> list[str]:
    """Each covers the model, and the settings of the stage that shape its scores."""
    if not model_fingerprints:
        raise ModelError("a calibration is tied to one model, so a server's model needs a 'revision'")
    limits = stage.max_query_tokens, stage.max_document_tokens, stage.max_chunks_per_doc
    return [
        hashlib.sha256(orjson.dumps([each, stage.hints, *limits])).hexdigest() for each in model_fingerprints
    ]


def load_calibration(path: Path, fingerprints: list[str]) -> Calibration:
    """Raises `ModelError` if it was fitted for any other fingerprint."""
    calibration = Calibration.read(path)
    if calibration.fingerprint not in fingerprints:
        raise ModelError(
            f"{path} was fitted for another fingerprint, that of {calibration.model}: the weights, "
            "quantization, prompt, hint or token limits differ, so run `rerankq calibrate` again"
        )
    return calibration
