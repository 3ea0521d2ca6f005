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
    value: float
    """Finite. A logit, or in [0, 1] where its scorer `gives_probabilities`."""
    truncated: bool = False
    query_truncated: bool = False


@dataclass(slots=True)
class Scoresheet:
    """One stage's work, filled in as it is done, so that a deadline keeps whatever is there."""

    question: Question
    passages: list[Passage]
    urgency: Urgency
    scores: dict[int, Score] = field(default_factory=dict)
    """By position in `passages`."""
    unusable: list[int] = field(default_factory=list)
    """The positions whose replies could not be salvaged."""
    cached: int = 0
    calls: int = 0
    replies: int = 0
    """Replies that had to be interpreted. `repaired` of them needed repair, or were unusable."""
    repaired: int = 0
    failed_in_a_row: int = 0
    failure: Reason | None = None

    def unscored(self) -> list[int]:
        return [position for position in range(len(self.passages)) if position not in self.scores]


@dataclass(slots=True)
class Comparison:
    """Some of a sheet's passages, shown to a judge together."""

    positions: list[int]
    weights: list[float] | None = None
    """The judge's answer: a logit, or the like, for each passage. Higher is better."""
    truncated: list[bool] = field(default_factory=list)
    query_truncated: bool = False


class Model(Protocol):
    @property
    def name(self) -> str:
        """name@revision"""

    @property
    def fingerprint(self) -> str | None:
        """Differs wherever two models could answer one question differently. None if that is unknown."""

    @property
    def takes_instruction(self) -> bool: ...

    def can_read(self, query: str, passages: list[Passage]) -> bool:
        """Whether the model knows the script that this text is written in."""


class Scorer(Model, Protocol):
    """A model that scores each passage on its own."""

    @property
    def gives_probabilities(self) -> bool: ...

    @property
    def calibration_fingerprints(self) -> list[str]:
        """Those that a calibration for this model may have. A new one gets the first. Empty if unknown."""

    def expected_seconds(self, passages: list[Passage]) -> float:
        """About how long scoring would take with no other work about."""

    async def score(self, sheet: Scoresheet) -> None:
        """Fill in the sheet's unscored passages, earliest first.

        May return with some left, when the deadline cannot be met or `sheet.failure` says why.
        When cancelled, leaves on the sheet what was scored until then.
        """


class Judge(Model, Protocol):
    """A model that compares passages."""

    def expected_seconds(self, passages: list[Passage]) -> float:
        """About how long one comparison of these passages would take with no other work about."""

    async def compare(self, sheet: Scoresheet, comparisons: list[Comparison]) -> None:
        """Fill in the comparisons, earliest first, and count on the sheet. May leave some, as `score` may."""
