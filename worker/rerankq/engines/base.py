"""What every engine is built from, and what it offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rerankq.scheduling.engine import Prompt


@dataclass(frozen=True)
class EngineSpec:
    """How a model is to be run."""

    kind: str
    """classifier, causal or seq2seq."""
    device: torch.device
    precision: str
    suffix_type: int
    """The token type of a classifier's passage."""
    compile: bool = True


class LocalEngine(ABC):
    """A model on a device: prompts in, logits out."""

    shares_prefixes = False
    """Whether prompts with the same prefix pay for it once in a batch."""

    @abstractmethod
    def run(self, prompts: Sequence[Prompt]) -> list[list[float]]:
        """One forward pass, giving the logits that each prompt asks for. Blocks."""

    def warm_up(self, probes: list[Prompt], batch_tokens: int) -> None:  # noqa: B027
        """Prepares for batches of up to `batch_tokens`, so that no request has to wait for that."""

    def close(self) -> None:  # noqa: B027
        """Ends the engine's threads, once the pass under way is done."""
