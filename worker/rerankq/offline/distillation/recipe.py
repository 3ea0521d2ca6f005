"""How a student is made."""

from dataclasses import dataclass
from typing import Literal

from rerankq.errors import RerankqError
from rerankq.offline.distillation.labels import Labels, Pair, Single, pairs, singles

Loss = Literal["bce", "margin"]


@dataclass(frozen=True)
class Recipe:
    start_from: str
    layers: int | None
    loss: Loss | None
    """With none, the one that suits the labels."""
    epochs: int
    batch_size: int
    learning_rate: float
    seed: int

    def choose_loss(self, *, has_orderings: bool) -> Loss:
        if has_orderings and self.loss == "bce":
            raise RerankqError("--loss bce needs probabilities, and these labels are orderings")
        return self.loss or ("margin" if has_orderings else "bce")

    def examples(self, labelled: list[Labels]) -> list[Single | Pair]:
        """Each only once, however often its request came."""
        has_orderings = any(labels.kind == "ordering" for labels in labelled)
        examples = (
            pairs(labelled)
            if self.choose_loss(has_orderings=has_orderings) == "margin"
            else singles(labelled)
        )
        if not (distinct := list[Single | Pair](dict.fromkeys(examples))):
            raise RerankqError("the teacher gave no labels to train on: its scores were missing or repaired")
        return distinct
