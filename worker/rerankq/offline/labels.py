"""The stored formats of distillation: a teacher's labels, and a student's record of its training."""

import hashlib
import random
import re
import unicodedata
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Literal, NamedTuple, Self

import orjson
from pydantic import BaseModel

from rerankq.backends.base import naming_model
from rerankq.backends.model_files import PROVENANCE_KEY
from rerankq.backends.windows import text_read
from rerankq.config import ListwiseConfig, LocalModelConfig, ModelConfig, PairwiseConfig, PointwiseConfig
from rerankq.offline.replay import StageTrace
from rerankq.ranking.pipeline import Stage
from rerankq.ranking.types import Passage, log_odds
from rerankq.stored import StoredFormat
from rerankq_client.messages import Fraction, Request


class ScoredText(BaseModel):
    """What the teacher read of a passage, with its score."""

    text: str
    score: Fraction


class Labels(StoredFormat):
    """The teacher's labels for one request, on one line of a file."""

    labels: Literal["model-labelled"] = "model-labelled"
    teacher: str
    kind: Literal["probabilities", "ordering"]
    query: str
    documents: list[ScoredText]
    """In an ordering, only the order of the scores means anything, and equal ones were not told apart."""

    @classmethod
    def of(cls, request: Request, stage: Stage, trace: StageTrace) -> Self:
        """Builds labels from the stage's unrepaired scores. There may be none."""
        config = stage.config
        if isinstance(config, PointwiseConfig):
            scores = trace.valid_scores
        elif trace.repaired or not trace.finished:
            # One repaired or missing comparison may have moved any candidate.
            scores = {}
        elif isinstance(config, ListwiseConfig) or (isinstance(config, PairwiseConfig) and config.all_pairs):
            scores = trace.scores
        else:
            scores = _tied_below(trace, config.top_k)

        def text_scored(index: int) -> str:
            passage = Passage.of(*request.title_and_text(request.documents[index]))
            excerpt = trace.excerpts.get(index)
            return text_read(passage, excerpt) if excerpt else passage.text

        return cls(
            teacher=" or ".join(method.model.info.name for method in stage.methods),
            kind="probabilities" if config.mode == "pointwise" else "ordering",
            query=request.query,
            documents=[ScoredText(text=text_scored(at), score=scores[at]) for at in scores],
        )

    def logits(self) -> list[tuple[str, float]]:
        """An ordering's places are spread as logits are: far apart at the ends, close in the middle."""
        half_step = 0.5 / len(self.documents) if self.kind == "ordering" else 0
        return [(each.text, log_odds(each.score - half_step)) for each in self.documents]


class PointwiseExample(NamedTuple):
    """A training example for binary cross-entropy."""

    query: str
    passage: str
    label: float
    """The teacher's logit."""


class MarginExample(NamedTuple):
    """A training example for the margin loss."""

    query: str
    better: str
    worse: str
    label: float
    """The margin between them."""


def pointwise_examples(labelled: Iterable[Labels]) -> Iterator[PointwiseExample]:
    return (PointwiseExample(labels.query, *scored) for labels in labelled for scored in labels.logits())


def margin_examples(labelled: Iterable[Labels]) -> Iterator[MarginExample]:
    """Each candidate is paired with one other, so that an epoch costs no more than a pointwise one."""
    for labels in labelled:
        shuffled = labels.logits()
        random.Random(labels.query).shuffle(shuffled)
        for first in range(0, len(shuffled), 2):
            pair = shuffled[first], shuffled[(first + 1) % len(shuffled)]
            (worse, low), (better, high) = sorted(pair, key=lambda scored: scored[1])
            if high > low:
                yield MarginExample(labels.query, better, worse, high - low)


def _tied_below(trace: StageTrace, places: int) -> dict[int, float]:
    """A tournament sorts only its first places, and leaves the rest in the order that it was given."""
    rest = [index for index in trace.order if index in trace.scores][places:]
    return trace.scores | dict.fromkeys(rest, fmean([trace.scores[index] for index in rest] or [0]))


# Provenance


class Provenance(StoredFormat):
    """What a student was trained on, so that it is never measured on that. Kept in its config.json."""

    labels: Literal["model-labelled"] = "model-labelled"
    teachers: list[str]
    training_queries: list[str]
    """Their hashes."""


def query_hash(query: str) -> str:
    """A hash that ignores case, spacing and punctuation. Students store it, so it must never change."""
    words = re.findall(r"\w+", unicodedata.normalize("NFKC", query).casefold())
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:16]


def training_queries(models: Iterable[ModelConfig]) -> set[str]:
    """The hashes of the queries that any of these models was distilled on."""
    return {
        digest
        for model in models
        if isinstance(model, LocalModelConfig)
        for digest in _training_queries(model)
    }


def _training_queries(model: LocalModelConfig) -> list[str]:
    from rerankq.backends.local.checkpoint import Checkpoint  # Loads torch, which servers do not need.

    with naming_model(model.model):
        record = getattr(Checkpoint.open(model.model, model.revision).config, PROVENANCE_KEY, None)
        return Provenance.parse(orjson.dumps(record).decode()).training_queries if record else []
