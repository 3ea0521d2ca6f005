"""Calibration files, which turn a pointwise stage's scores into probabilities by Platt scaling."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import orjson
from pydantic import PositiveFloat

from rerankq.config import PointwiseConfig
from rerankq.ranking.types import ModelError, log_odds, sigmoid
from rerankq.stored import StoredFormat
from rerankq_client.messages import Fraction


class Calibration(StoredFormat):
    """A fitted calibration, as `rerankq calibrate` writes it."""

    model: str
    """name@revision, for people to read."""
    fingerprint: str
    slope: PositiveFloat
    """Positive, so that a calibration never changes an order."""
    intercept: float
    min_score: Fraction | None = None
    """The score threshold, on the calibrated scale."""

    def apply(self, score: float) -> float:
        return sigmoid(self.slope * log_odds(score) + self.intercept)


def calibration_fingerprints(stage: PointwiseConfig, model_fingerprints: Sequence[str]) -> list[str]:
    """Digests of a model's fingerprints, each with the settings of the stage that affect its scores."""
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
