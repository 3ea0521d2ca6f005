"""A teacher's labels, as they are saved and as they become training examples."""

import random
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel

from rerankq.messages import Fraction, Request, document_text
from rerankq.offline.running.tracing import StageTrace
from rerankq.ranking.calibration import log_odds
from rerankq.ranking.stage import Stage
from rerankq.stored import Stored


class Scored(BaseModel):
    text: str
    score: Fraction


class Labels(Stored):
    """One request's, on one line of a file."""

    labels: Literal["model-labelled"] = "model-labelled"
    teacher: str
    kind: Literal["probabilities", "ordering"]
    query: str
    documents: list[Scored]
    """In an ordering, only the order of the scores means anything, and equal ones were not told apart."""

    @classmethod
    def of(cls, request: Request, stage: Stage, trace: StageTrace) -> Self:
        """Only what the stage's model truly said, which may be nothing."""
        config = stage.config
        if config.mode == "pointwise":
            scores = trace.sound_scores
        elif trace.doubtful or not trace.finished:
            # One repaired or missing comparison may have moved any candidate.
            scores = {}
        else:
            sorts_all = config.mode == "listwise" or config.all_pairs
            scores = trace.scores if sorts_all else _tied_below(trace, config.top_k)
        return cls(
            teacher=" or ".join(method.model.name for method in stage.methods),
            kind="probabilities" if config.mode == "pointwise" else "ordering",
            query=request.query,
            documents=[Scored(text=document_text(request.documents[at]), score=scores[at]) for at in scores],
        )

    def logits(self) -> list[tuple[str, float]]:
        """An ordering's places are spread as logits are: far apart at the ends, close in the middle."""
        half_step = 0.5 / len(self.documents) if self.kind == "ordering" else 0
        return [(each.text, log_odds(each.score - half_step)) for each in self.documents]


class Single(NamedTuple):
    query: str
    passage: str
    label: float
    """The teacher's logit."""


class Pair(NamedTuple):
    query: str
    better: str
    worse: str
    label: float
    """The margin between them."""


def singles(labelled: Iterable[Labels]) -> Iterator[Single]:
    return (Single(labels.query, *scored) for labels in labelled for scored in labels.logits())


def pairs(labelled: Iterable[Labels]) -> Iterator[Pair]:
    """Each candidate is drawn against one other, so that an epoch costs no more than one of singles."""
    for labels in labelled:
        random.Random(labels.query).shuffle(drawn := labels.logits())
        for rivals in zip(drawn[::2], (drawn[1:] + drawn[:1])[::2], strict=True):
            (worse, low), (better, high) = sorted(rivals, key=lambda scored: scored[1])
            if high > low:
                yield Pair(labels.query, better, worse, high - low)


def _tied_below(trace: StageTrace, places: int) -> dict[int, float]:
    """A knockout sorts only its first places, and leaves the rest in the order that it was given."""
    rest = [index for index in trace.order if index in trace.scores][places:]
    return trace.scores | dict.fromkeys(rest, fmean([trace.scores[index] for index in rest] or [0]))
