"""The regression gate: a saved evaluation, and how a later one has drifted from it."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Self

import orjson
from pydantic import BaseModel

from rerankq.offline.datasets import document_ids
from rerankq.offline.metrics import TOP, Evaluator
from rerankq.offline.results import Evaluation, PipelineResult
from rerankq.stored import StoredFormat


@dataclass(frozen=True)
class Tolerances:
    """How much drift is allowed."""

    quality: float
    """For the mean of each metric, and for the mean change of a score."""
    probes: float


class Snapshot(BaseModel):
    """One pipeline's figures in a baseline."""

    quality: dict[str, float]
    probes: dict[str, float]
    scores: list[dict[int, float]]
    """For each query, the `relevance_score` of its best results by their indexes."""

    @classmethod
    def of(cls, pipeline: PipelineResult) -> Self:
        probes = {
            f"{name} {figure}": value
            for name, probe in pipeline.probes.items()
            for figure, value in asdict(probe).items()
            if figure != "queries" and value is not None
        }
        best = (list(outcome.served.items())[:TOP] for outcome in pipeline.outcomes)
        scores = [{index: round(score, 5) for index, score in own if score is not None} for own in best]
        return cls(quality=pipeline.measured.means, probes=probes, scores=scores)

    def drift(self, pipeline: PipelineResult, tolerances: Tolerances) -> Iterator[str]:
        now = Snapshot.of(pipeline)
        yield from _moved(self.quality, now.quality, tolerances.quality)
        yield from _moved(self.probes, now.probes, tolerances.probes)
        changes = [
            abs(score - (outcome.served.get(index) or 0))
            for scores, outcome in zip(self.scores, pipeline.outcomes, strict=True)
            for index, score in scores.items()
        ]
        if (change := fmean(changes or [0])) > tolerances.quality:
            yield f"the scores of its best results moved by {change:.4f} on average"


class Baseline(StoredFormat):
    """A saved evaluation, as `eval --save-baseline` writes it."""

    inputs: str
    """A digest of the requests, the judgments and the options that shape the figures."""
    pipelines: dict[str, Snapshot]

    @classmethod
    def of(cls, evaluation: Evaluation, inputs: str) -> Self:
        snapshots = {name: Snapshot.of(pipeline) for name, pipeline in evaluation.pipelines.items()}
        return cls(inputs=inputs, pipelines=snapshots)

    def drift(self, evaluation: Evaluation, tolerances: Tolerances, *, expects_all: bool) -> Iterator[str]:
        """In either direction: an improvement is a reason to save a new baseline."""
        for name, pipeline in evaluation.pipelines.items():
            saved = self.pipelines.get(name)
            causes = saved.drift(pipeline, tolerances) if saved else ["the baseline does not have it"]
            yield from (f"pipeline {name!r}: {cause}" for cause in causes)
        if expects_all:
            gone = sorted(self.pipelines.keys() - evaluation.pipelines.keys())
            yield from (f"pipeline {name!r}: the configuration no longer has it" for name in gone)


def digest_of_inputs(evaluator: Evaluator, probe_queries: int) -> str:
    collection = evaluator.collection
    options = [collection.qrels, collection.min_grade, evaluator.k, probe_queries]
    digest = hashlib.sha256(orjson.dumps(options, option=orjson.OPT_SORT_KEYS))
    for request in collection.requests:
        texts = list(map(request.text_of, request.documents))
        digest.update(orjson.dumps([str(request.id), request.query, document_ids(request), texts]))
    return digest.hexdigest()


def _moved(saved: dict[str, float], now: dict[str, float], tolerance: float) -> Iterator[str]:
    for name, before in saved.items():
        if name not in now:
            yield f"{name} could not be measured"
        elif round(abs(now[name] - before), 9) > tolerance:
            yield f"{name} went from {before:.4f} to {now[name]:.4f}"
