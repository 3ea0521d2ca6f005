"""What the scheduler works with: prompts, the engine that runs them, and the jobs that wait for it."""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, Self

from rerankq.ranking.types import Priority
from rerankq_client.errors import RerankqError

TOKEN_BYTES = 4

# In the latency model, a batch's weight halves with each further half second of work.
HALF_LIFE_S = 0.5
# A stall, such as a paused process, counts as no more than this many times the prediction.
MAX_SLOWDOWN = 3
STALE_AFTER_S = 1

# A lowered batch limit keeps at least this share of its maximum, and grows by steps this far apart.
MIN_BATCH_SHARE = 1 / 16
GROWTH_FACTOR, GROW_AFTER_S = 1.25, 10


class DeviceError(RerankqError):
    """A device was lost, or a forward pass on it never ended. Only a new process can use it again."""


# Prompts


def as_bytes(ids: Iterable[int]) -> bytes:
    return array("i", ids).tobytes()


def as_ids(tokens: bytes) -> list[int]:
    return array("i", tokens).tolist()


class OutputSpec(NamedTuple):
    """Which logits a prompt wants from a language model. A classifier just gives its labels' logits."""

    answer_ids: tuple[int, ...] = ()
    """The tokens whose logits are wanted."""
    reply_ids: tuple[int, ...] = ()
    """The start of an encoder-decoder's reply."""


@dataclass(slots=True, eq=False)
class KVCache:
    """The KV cache of one reply that is being generated. Each engine keeps its own tensors in `state`."""

    capacity: int
    """The most tokens that it will have to hold."""
    wants_argmax: bool = True
    """Whether each step must set `argmax_token`, which takes the logits of the whole vocabulary."""
    tokens: int = 0
    argmax_token: int | None = None
    """The token that the model would generate next with no constraint."""
    state: dict[object, Any] = field(default_factory=dict)

    def advance(self, step: "Prompt", argmax_token: int | None) -> None:
        self.tokens += step.tokens
        self.argmax_token = argmax_token


class Prompt(NamedTuple):
    """A model's input as 32-bit token ids in bytes, which are compact, hashable and quick to join."""

    prefix: bytes
    """The part up to the passage, which is the same for all of a query's prompts."""
    suffix: bytes
    output: OutputSpec = OutputSpec()
    kv_cache: KVCache | None = None
    """Set on a step of generation. The tokens then continue those that it holds."""

    @property
    def token_ids(self) -> list[int]:
        return as_ids(self.prefix + self.suffix)

    @property
    def tokens(self) -> int:
        return self.prefix_tokens + self.suffix_tokens

    @property
    def prefix_tokens(self) -> int:
        return len(self.prefix) // TOKEN_BYTES

    @property
    def suffix_tokens(self) -> int:
        return len(self.suffix) // TOKEN_BYTES


# Models


class Engine(ABC):
    """A model on a device: prompts in, logits out."""

    shares_prefixes = False
    """Whether prompts with the same prefix compute it only once in a batch."""

    @abstractmethod
    def run(self, prompts: Sequence[Prompt]) -> list[list[float]]:
        """One forward pass, giving the logits that each prompt asks for. Blocks."""

    def warm_up(self, probes: list[Prompt], batch_tokens: int) -> None:  # noqa: B027
        """Prepares for batches of up to `batch_tokens`, so that no request has to wait for that."""

    def tune_process(self) -> None:  # noqa: B027
        """Changes settings of the whole process for this engine's speed, if the user has allowed it."""

    def close(self) -> None:  # noqa: B027
        """Ends the engine's threads, once the current pass is done."""


class LatencyModel:
    """Predicts a batch's time from those before it: seconds = overhead_s + tokens * seconds_per_token."""

    def __init__(self, overhead_s: float = 0, seconds_per_token: float = 1e-9) -> None:
        self.overhead_s = overhead_s
        self.seconds_per_token = seconds_per_token
        self._observed_at = time.monotonic()

    @classmethod
    def from_two_batches(cls, small: tuple[int, float], large: tuple[int, float]) -> Self:
        """Fits the line through two measurements of (tokens, seconds)."""
        (small_tokens, small_s), (large_tokens, large_s) = small, large
        average = large_s / large_tokens
        slope = (large_s - small_s) / max(large_tokens - small_tokens, 1)
        # Noise must not make tokens look free.
        seconds_per_token = min(max(slope, average / 10), average)
        return cls(max(small_s - small_tokens * seconds_per_token, 0), seconds_per_token)

    @property
    def is_stale(self) -> bool:
        return time.monotonic() - self._observed_at > STALE_AFTER_S

    def seconds(self, tokens: float) -> float:
        return self.overhead_s + tokens * self.seconds_per_token

    def tokens_within(self, seconds: float) -> float:
        return (seconds - self.overhead_s) / self.seconds_per_token

    def observe(self, tokens: int, seconds: float) -> None:
        predicted = self.seconds(tokens)
        seconds = min(seconds, MAX_SLOWDOWN * predicted)
        weight = min(1 - 0.5 ** (max(seconds, predicted) / HALF_LIFE_S), 0.5)
        # A busy machine slows the fixed and the per-token cost alike.
        change = 1 + weight * (seconds / predicted - 1)
        self.overhead_s *= change
        self.seconds_per_token *= change
        self._observed_at = time.monotonic()


class BatchLimit:
    """The most tokens in a batch. It falls when a batch is too large to run, and grows back slowly."""

    def __init__(self, max_tokens: int) -> None:
        self.tokens = self._max_tokens = max_tokens
        self._changed_at = 0.0

    def shrink(self, failed_tokens: int) -> None:
        floor = math.ceil(MIN_BATCH_SHARE * self._max_tokens)
        self._set(max(min(self.tokens, failed_tokens // 2), floor))

    def grow(self) -> None:
        """Takes one step towards the maximum, if it is time for one."""
        if self.tokens < self._max_tokens and time.monotonic() - self._changed_at >= GROW_AFTER_S:
            self._set(min(math.ceil(GROWTH_FACTOR * self.tokens), self._max_tokens))

    def _set(self, tokens: int) -> None:
        self.tokens, self._changed_at = tokens, time.monotonic()


@dataclass(eq=False)
class ScheduledModel:
    """An engine, and what the scheduler knows about it."""

    engine: Engine
    batch_tokens: int
    """As configured, or as chosen at start-up. Batches keep to `limit`, which may be lower."""
    latency: LatencyModel = field(default_factory=LatencyModel)
    name: str = ""
    probe: Prompt = field(default_factory=lambda: Prompt(b"", b""))
    """A prompt that ran at start-up, so if it fails the device is at fault."""
    timeout_s: float = 30
    shared_items: dict[Prompt, "WorkItem"] = field(default_factory=dict)
    """The items of open jobs, so that an identical prompt runs only once."""
    limit: BatchLimit = field(init=False)

    def __post_init__(self) -> None:
        self.limit = BatchLimit(self.batch_tokens)


class BatchReport(NamedTuple):
    """The size and duration of one forward pass, for monitoring."""

    model: str
    tokens: int
    prompts: int
    requests: int
    seconds: float
    splits: int
    """How many times it, or a part of it, failed and was halved."""
    token_limit: int
    """The model's batch limit after this pass."""


# Jobs


class PriorityClass(IntEnum):
    """The kinds of request, the most urgent first."""

    LIVE = 0
    HUGE = 1
    BULK = 2


@dataclass(slots=True, eq=False)
class WorkItem:
    """One prompt to run, for every job that wants it."""

    prompt: Prompt
    tokens: int
    jobs: list["Job"]
    is_batched: bool = False
    logits: list[float] | None = None


class Job:
    """One request's prompts for one model, which are served in order."""

    def __init__(
        self,
        model: ScheduledModel,
        prompts: Sequence[Prompt],
        priority: Priority,
        priority_class: PriorityClass,
        *,
        deduplicate: bool,
    ) -> None:
        self.model = model
        self.priority_class = priority_class
        self.has_deadline = priority.deadline is not None
        self.deadline = math.inf if priority.deadline is None else priority.deadline
        self.sent_at = priority.sent_at
        self.finished = asyncio.Event()
        """Set once no more of its items will be run."""

        # Not through `Prompt.tokens`, which is too slow for every prompt of every request.
        if model.engine.shares_prefixes:
            self.prefix_tokens = prompts[0].prefix_tokens if prompts else 0
            sizes = [len(each.suffix) // TOKEN_BYTES for each in prompts]
        else:
            self.prefix_tokens = 0
            sizes = [(len(each.prefix) + len(each.suffix)) // TOKEN_BYTES for each in prompts]
        self.tokens = sum(sizes)
        self.items = [WorkItem(prompt, size, [self]) for prompt, size in zip(prompts, sizes, strict=True)]
        if deduplicate:
            self.items = list(map(self._deduplicated, self.items))
        self.own_items: list[WorkItem] = []
        """The items that were batched for this job, rather than for another job that shares them."""
        self.tokens_served = 0

        # Items before `_done` have logits, those before `_batched` are in a batch, and `_end` is the cut.
        self._done = 0
        self._batched = 0
        self._end = len(self.items)
        self.update_progress()

    @property
    def batch_tokens(self) -> int:
        # A live request may have to wait for a whole batch of other traffic, so those are kept short.
        tokens = self.model.limit.tokens
        return tokens if self.priority_class is PriorityClass.LIVE else tokens // 2

    def next_item(self) -> WorkItem | None:
        """The first item that is in no batch yet, for this job or another."""
        while self._batched < self._end:
            item = self.items[self._batched]
            if not item.is_batched:
                return item
            self._batched += 1
            self.tokens_served += item.tokens
        return None

    def take(self, item: WorkItem) -> None:
        """Marks the item that `next_item` gave as batched."""
        item.is_batched = True
        self.own_items.append(item)
        self._batched += 1
        self.tokens_served += item.tokens

    @property
    def is_complete(self) -> bool:
        return self._done == len(self.items)

    def cut_short(self) -> None:
        """Gives up the items that are not yet in a batch."""
        self._end = self._batched
        self.update_progress()

    def update_progress(self) -> None:
        while self._done < self._end and self.items[self._done].logits is not None:
            self._done += 1
        if self._done >= self._end:
            self.finished.set()

    def close(self) -> None:
        self.cut_short()
        shared = self.model.shared_items
        for item in self.items:
            item.jobs.remove(self)
            if shared and not item.jobs and shared.get(item.prompt) is item:
                del shared[item.prompt]

    def _deduplicated(self, own: WorkItem) -> WorkItem:
        item = self.model.shared_items.setdefault(own.prompt, own)
        if item is not own:
            item.jobs.append(self)
        return item
