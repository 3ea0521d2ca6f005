"""The scheduler's units of work: prompts for one model, from one request."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from rerankq.ranking.protocol import Urgency
from rerankq.scheduling.engine import TOKEN_BYTES, Engine, Prompt
from rerankq.scheduling.speed import Speed


@dataclass(eq=False)
class Runner:
    """An engine, and what the scheduler knows of it."""

    engine: Engine
    batch_tokens: int
    speed: Speed = field(default_factory=Speed)
    model: str = ""
    probe: Prompt = field(default_factory=lambda: Prompt(b"", b""))
    """Ran at start-up, so if it fails the fault is the device's."""
    timeout_s: float = 30
    pairs: dict[Prompt, "Pair"] = field(default_factory=dict)
    """The pairs that open jobs offer to share."""


class BatchReport(NamedTuple):
    """One forward pass, for whoever keeps count."""

    model: str
    tokens: int
    prompts: int
    requests: int
    seconds: float


class Traffic(IntEnum):
    """Kinds of request, the most pressing first."""

    LIVE = 0
    HUGE = 1
    BULK = 2


@dataclass(slots=True, eq=False)
class Pair:
    """One prompt to score, for every job that wants it."""

    prompt: Prompt
    tokens: int
    jobs: list["Job"]
    is_taken: bool = False
    logits: list[float] | None = None


class Job:
    """Pairs that are served in order. `finished` is set once no more of them will be scored."""

    def __init__(
        self, runner: Runner, prompts: Sequence[Prompt], urgency: Urgency, traffic: Traffic, *, share: bool
    ) -> None:
        self.runner = runner
        self.deadline = math.inf if urgency.deadline is None else urgency.deadline
        self.lane = traffic, urgency.deadline is None
        self.rank = self.deadline, urgency.sent_at
        # A live request may have to wait for a whole batch of other traffic, so those are kept short.
        self.batch_tokens = runner.batch_tokens // (1 if traffic is Traffic.LIVE else 2)
        self.finished = asyncio.Event()
        shares_prefixes = runner.engine.shares_prefixes
        self.prefix_tokens = prompts[0].prefix_tokens if prompts and shares_prefixes else 0
        sizes = [
            (len(each.suffix) + (0 if shares_prefixes else len(each.prefix))) // TOKEN_BYTES
            for each in prompts
        ]
        self.tokens = sum(sizes)
        self.pairs = [Pair(prompt, size, [self]) for prompt, size in zip(prompts, sizes, strict=True)]
        if share:
            self.pairs = list(map(self._shared, self.pairs))
        self.paid_for: list[Pair] = []
        """The pairs that ran for this job, rather than for one that it shared them with."""
        self.tokens_served = 0
        self._served = 0
        self._end = len(self.pairs)
        self._settled = 0
        self.settle()

    def next_pair(self) -> Pair | None:
        """The first pair that no batch has taken, for this job or another."""
        while self._served < self._end:
            pair = self.pairs[self._served]
            if not pair.is_taken:
                return pair
            self._served += 1
            self.tokens_served += pair.tokens
        return None

    def take(self, pair: Pair) -> None:
        """Call with what `next_pair` gave."""
        pair.is_taken = True
        self.paid_for.append(pair)
        self._served += 1
        self.tokens_served += pair.tokens

    @property
    def is_complete(self) -> bool:
        return self._settled == len(self.pairs)

    def cut(self) -> None:
        """Give up the pairs that are not yet under way."""
        self._end = self._served
        self.settle()

    def settle(self) -> None:
        while self._settled < self._end and self.pairs[self._settled].logits is not None:
            self._settled += 1
        if self._settled >= self._end:
            self.finished.set()

    def close(self) -> None:
        self.cut()
        offered = self.runner.pairs
        for pair in self.pairs:
            pair.jobs.remove(self)
            if offered and not pair.jobs and offered.get(pair.prompt) is pair:
                del offered[pair.prompt]

    def _shared(self, own: Pair) -> Pair:
        if (pair := self.runner.pairs.setdefault(own.prompt, own)) is not own:
            pair.jobs.append(self)
        return pair
