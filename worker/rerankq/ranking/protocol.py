"""What a ranking method may ask of a model."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from rerankq.messages import Id, Reason


@dataclass(frozen=True, slots=True)
class Urgency:
    """A request's claim on a device. Times are on the `time.monotonic` clock."""

    sent_at: float
    deadline: float | None = None
    bulk: bool = False


class Question(NamedTuple):
    """All that shapes a score, apart from the model and the passage."""

    query: str
    instruction: str
    max_query_tokens: int
    max_document_tokens: int
    max_chunks: int


class Passage(NamedTuple):
    text: str
    version: Id | None = None


class Score(NamedTuple):
    logit: float
    truncated: bool = False
    query_truncated: bool = False


@dataclass(slots=True)
class Scoresheet:
    """One stage's work, filled in as it is done, so that a deadline keeps whatever is there."""

    question: Question
    passages: list[Passage]
    urgency: Urgency
    scores: dict[int, Score] = field(default_factory=dict)
    """By position in `passages`. Logits are finite."""
    cached: int = 0
    calls: int = 0
    failure: Reason | None = None

    def unscored(self) -> list[int]:
        return [position for position in range(len(self.passages)) if position not in self.scores]


class Scorer(Protocol):
    """A model that scores each passage on its own."""

    @property
    def name(self) -> str:
        """name@revision"""

    @property
    def takes_instruction(self) -> bool: ...

    def can_read(self, query: str, passages: list[Passage]) -> bool:
        """Whether the model knows the script that this text is written in."""

    def expected_seconds(self, passages: list[Passage]) -> float:
        """About how long scoring would take on an idle device."""

    async def score(self, sheet: Scoresheet) -> None:
        """Fill in the sheet's unscored passages, earliest first.

        May return with some left, when the deadline cannot be met or `sheet.failure` says why.
        When cancelled, leaves on the sheet what was scored until then.
        """
