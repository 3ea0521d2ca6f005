"""What the scheduler asks of a model on a device: prompts in, logits out."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

TOKEN_BYTES = 4


def as_bytes(ids: Iterable[int]) -> bytes:
    return array("i", ids).tobytes()


def as_ids(tokens: bytes) -> list[int]:
    return array("i", tokens).tolist()


class Reading(NamedTuple):
    """What to read from a language model. A classifier just gives its labels' logits."""

    answer_ids: tuple[int, ...] = ()
    """The tokens whose logits are wanted."""
    reply_ids: tuple[int, ...] = ()
    """What an encoder-decoder has already written of its reply."""


@dataclass(slots=True, eq=False)
class KVCache:
    """What an engine keeps between the steps of a reply that is being written."""

    capacity: int
    """The most tokens that it will have to hold."""
    wants_argmax: bool = True
    """Whether each step must set `argmax_token`, which takes the logits of the whole vocabulary."""
    tokens: int = 0
    argmax_token: int | None = None
    """The token that the model would write next, given a free choice."""
    state: dict[object, Any] = field(default_factory=dict)

    def advance(self, step: "Prompt", argmax_token: int | None) -> None:
        self.tokens += step.tokens
        self.argmax_token = argmax_token


class Prompt(NamedTuple):
    """A model's input as 32-bit token ids in bytes, which are compact, hashable and quick to join."""

    prefix: bytes
    """The part up to the passage, which is the same for all of a query's prompts."""
    suffix: bytes
    reading: Reading = Reading()
    kv_cache: KVCache | None = None
    """Set on a step of a reply. The tokens then continue those that it holds."""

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


class Engine(Protocol):
    """A model on a device."""

    @property
    def shares_prefixes(self) -> bool:
        """Whether neighbouring prompts with the same prefix pay for it once."""

    def run(self, prompts: Sequence[Prompt]) -> list[list[float]]:
        """One forward pass, giving the logits that each prompt asks for. Blocks."""
