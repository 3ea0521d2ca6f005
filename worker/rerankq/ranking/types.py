"""The interface between ranking methods and models.

A method gives a model an immutable `ScoreRequest`. The model writes its answers to a `ScoreSink` as they
come, so that whatever was scored before a deadline survives the cancellation of the call.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple, Protocol, Self

from rerankq.logs import log, without_message
from rerankq_client.errors import RerankqError
from rerankq_client.messages import Id, Reason

# In a queue, work with no deadline is due after this long, so that it is overtaken but never starves.
LIVE_WAIT_S, BULK_WAIT_S = 10, 30


class ModelError(RerankqError):
    """A model cannot be loaded, or failed its start-up checks."""


class ModelUnavailableError(ModelError):
    """A model's server is down or overloaded, so its start-up checks may pass later."""


@dataclass(frozen=True, slots=True)
class Priority:
    """What decides a request's place in a queue. Times are on the `time.monotonic` clock."""

    sent_at: float
    deadline: float | None = None
    bulk: bool = False

    def due_at(self) -> float:
        return self.deadline or time.monotonic() + (BULK_WAIT_S if self.bulk else LIVE_WAIT_S)


class Query(NamedTuple):
    """Everything that affects a score, apart from the model and the passage."""

    text: str
    instruction: str
    max_query_tokens: int
    max_document_tokens: int
    max_chunks: int
    best_window: bool = True
    """Whether a passage that does not fit is read where it best matches the query, or from its start."""


class Passage(NamedTuple):
    """The text of a candidate, as a model reads it."""

    text: str
    """The title, if there is one, and then the body."""
    version: Id | None = None
    body_start: int = 0

    @classmethod
    def of(cls, title: str, body: str, version: Id | None = None) -> Self:
        if not title:
            return cls(body, version)
        text = f"{title} {body}" if body else title
        return cls(text, version, len(text) - len(body))

    @property
    def title(self) -> str:
        has_both = 0 < self.body_start < len(self.text)
        return self.text[: self.body_start - 1 if has_both else self.body_start]


class Excerpt(NamedTuple):
    """The part of a passage that one prompt held: a range of its body, after the start of its title."""

    start: int
    end: int
    title_end: int = 0


class Score(NamedTuple):
    """A model's score for one passage."""

    value: float
    """Finite. A logit, or in [0, 1] if the model `gives_probabilities`."""
    truncated: bool = False
    query_truncated: bool = False
    excerpt: Excerpt | None = None
    """What got this score, if the passage did not fit in one prompt."""
    was_read: bool = True
    """False for a score that no model gave, such as a fallback."""


@dataclass(frozen=True, slots=True)
class ScoreRequest:
    """One stage's work on one request."""

    query: Query
    passages: Mapping[int, Passage]
    """By position in the order that the stage was given, best first."""
    priority: Priority
    id: int = field(default_factory=count().__next__)
    """The same for all the parts that `only` makes of it."""
    long_documents: dict[Passage, Any] = field(default_factory=dict)
    """Where a judge keeps its searches of long passages, which it sees in many comparisons."""

    def only(self, positions: Iterable[int]) -> Self:
        return replace(self, passages={position: self.passages[position] for position in positions})


@dataclass(slots=True)
class StageStats:
    """Counts of one stage's work on one request."""

    cached: int = 0
    calls: int = 0
    replies: int = 0
    """Replies that had to be parsed. `repaired` of them needed repair, or were unusable."""
    repaired: int = 0


@dataclass(slots=True)
class ScoreSink:
    """Collects the answers to a `ScoreRequest` as they come."""

    scores: dict[int, Score] = field(default_factory=dict)
    """By position."""
    unusable: list[int] = field(default_factory=list)
    """The positions whose replies could not be repaired."""
    failure: Reason | None = None
    """Why some work was not done."""
    outage: ModelUnavailableError | None = None
    """Set if a call failed because a server is down or overloaded."""
    stats: StageStats = field(default_factory=StageStats)

    def mark_incomplete(self) -> None:
        """Records that some work was not done: for lack of time, unless there is another reason already."""
        self.failure = self.failure or "deadline"


@dataclass(slots=True)
class Comparison:
    """Some of a request's passages, which a judge sees together, and the judge's answer."""

    positions: list[int]
    scores: list[float] | None = None
    """A logit, or the like, for each passage. Higher is better."""
    excerpts: list[Excerpt | None] = field(default_factory=list)
    """For each passage: the part that was read, or None if it fitted."""
    query_truncated: bool = False


# Models


@dataclass(frozen=True)
class ModelInfo:
    """The facts about a model, as one stage prompts it."""

    name: str
    """name@revision"""
    fingerprint: str | None
    """Differs wherever two models could answer the same prompt differently. None if that is unknown."""
    takes_instruction: bool
    can_read: Callable[[str, list[Passage]], bool]
    """Whether the model knows the language of a query and its passages."""
    gives_probabilities: bool = False
    calibration_fingerprints: Sequence[str] = ()
    """The fingerprints that a calibration for this model may have. A new one gets the first."""


class Model(Protocol):
    """What scorers and judges have in common."""

    @property
    def info(self) -> ModelInfo: ...

    def expected_seconds(self, passages: list[Passage]) -> float:
        """About how long one call for these passages takes on an idle model."""


class Scorer(Model, Protocol):
    """A model that scores each passage alone."""

    async def score(self, request: ScoreRequest, sink: ScoreSink) -> None:
        """Scores the passages in order. May leave some, near the deadline or if `sink.failure` says why."""


class Judge(Model, Protocol):
    """A model that compares passages."""

    async def compare(self, request: ScoreRequest, comparisons: list[Comparison], sink: ScoreSink) -> None:
        """Answers the comparisons in order, and counts in the sink. May leave some, as `Scorer.score` may."""


# Ranking methods


class RankingMethod(Protocol):
    """A way to rank, bound to the model that it asks."""

    @property
    def model(self) -> Model: ...

    def expected_seconds(self, passages: list[Passage]) -> float:
        """About how long ranking these passages takes on an idle model."""

    async def rank(self, request: ScoreRequest, sink: ScoreSink) -> None:
        """Writes scores to the sink. Returns by the deadline, whatever the model is doing."""

    def relevance(self, value: float) -> float:
        """A score's value, mapped to [0, 1]."""

    async def self_check(self) -> None:
        """Raises `ModelError` unless the model prefers a plainly relevant passage to an irrelevant one."""


@dataclass(frozen=True)
class UnavailableMethod:
    """Stands in for a method until its model's server has passed the start-up checks."""

    model: Model

    def expected_seconds(self, passages: list[Passage]) -> float:
        return 0

    async def rank(self, request: ScoreRequest, sink: ScoreSink) -> None:
        sink.failure = "model_error"

    def relevance(self, value: float) -> float:
        return value

    async def self_check(self) -> None:
        raise ModelUnavailableError("its server has not been reached")


async def until_deadline(call: Callable[[], Awaitable[None]], request: ScoreRequest, sink: ScoreSink) -> None:
    """Runs a model call, and cancels it at the deadline. Never raises: the sink shows what was done."""
    deadline = request.priority.deadline
    seconds_left = None if deadline is None else deadline - time.monotonic()
    if seconds_left is not None and seconds_left <= 0:
        return
    try:
        async with asyncio.timeout(seconds_left) as timer:
            await call()
    except Exception as error:
        if not timer.expired():
            log.error("a stage failed", error=without_message(error))
            sink.failure = "model_error"


SELF_CHECK_QUERY = Query("What is the capital of France?", "", 256, 512, 1)
RELEVANT_PASSAGE = "Paris is the capital of France."
IRRELEVANT_PASSAGE = "Knead the dough for ten minutes, then leave it to rise."


def self_check_request() -> ScoreRequest:
    passages = {0: Passage(RELEVANT_PASSAGE), 1: Passage(IRRELEVANT_PASSAGE)}
    return ScoreRequest(SELF_CHECK_QUERY, passages, Priority(time.monotonic()))


def self_check_error(finding: str) -> ModelError:
    return ModelError(
        f"{finding}: check its profile and precision, or set self_check = false for a test model"
    )


# Logits and probabilities


def yes_logit(answer_logits: Sequence[float], offset: float) -> float:
    """A pointwise score: the logit of yes, less that of no if there is one, and less the profile's offset."""
    if len(answer_logits) == 1:
        return answer_logits[0] - offset
    yes, no = answer_logits
    return yes - no - offset


def sigmoid(value: float) -> float:
    return 1 / (1 + math.exp(-value)) if value > -600 else 0.0


def log_odds(probability: float, edge: float = 1e-7) -> float:
    """The inverse of `sigmoid`, for a probability that is held `edge` away from 0 and 1."""
    return math.log(max(probability, edge) / max(1 - probability, edge))
