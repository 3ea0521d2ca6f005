"""A request's candidates in their current order, and the rule by which stages move them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from rerankq.messages import Document, document_text
from rerankq.ranking.protocol import Passage


@dataclass(slots=True, eq=False)
class Candidate:
    index: int
    passage: Passage
    scores: dict[str, float] = field(default_factory=dict)
    truncated: bool = False


def candidates_of(documents: list[Document]) -> tuple[list[Candidate], list[Candidate]]:
    """Those that a model can read, and those with nothing to read, each in first-stage order."""
    readable: list[Candidate] = []
    blank: list[Candidate] = []
    for index, document in enumerate(documents):
        text = document_text(document)
        version = document.get("version") if isinstance(document, dict) else None
        (readable if text else blank).append(Candidate(index, Passage(text, version)))
    return readable, blank


def reorder(order: list[Candidate], values: Mapping[int, float]) -> list[Candidate]:
    """Sort the scored positions' candidates among those positions. Ties and the unscored stay put."""
    places = sorted(values)
    best_first = sorted(places, key=values.__getitem__, reverse=True)
    reordered = list(order)
    for place, source in zip(places, best_first, strict=True):
        reordered[place] = order[source]
    return reordered


def probability(logit: float) -> float:
    """The sigmoid, in a form that cannot overflow."""
    return 1 / (1 + math.exp(-logit)) if logit > -600 else 0.0
