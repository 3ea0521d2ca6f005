"""A layout as a model is given it: in one array, so that a single transfer takes it to the device."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from rerankq.engines.batch import Integers, Layout, Segment, count_within
from rerankq.scheduling.engine import KVCache

BLOCK_TOKENS = 64
BLOCK_FIELDS = len(Segment._fields) + 1


@dataclass
class Plan:
    """Which tokens attend to which, and which are read."""

    read_rows: torch.Tensor
    blocks: torch.Tensor
    """For the kernel: each row is a `Segment`, and the offset in it of up to BLOCK_TOKENS queries."""
    segments: list[Segment] | None = None
    """For attention segment by segment, where there is no kernel."""
    kv_caches: list[KVCache] = field(default_factory=list)
    step_lengths: list[int] = field(default_factory=list)
    """How many tokens each of the kv_caches gains."""
    masks: dict[tuple[int, int, int, int], torch.Tensor] = field(default_factory=dict)
    """Kept here so that all layers use the same ones."""
    is_recorded: bool = False
    """Whether the pass is for a CUDA graph."""


class Packed(NamedTuple):
    """Each tensor has the shape [1, tokens]."""

    input_ids: torch.Tensor
    positions: torch.Tensor
    in_suffix: torch.Tensor
    plan: Plan


class Shape(NamedTuple):
    """A batch's room. What it leaves empty is zeros: tokens that nothing attends to, and idle blocks."""

    tokens: int
    prompts: int
    blocks: int

    @classmethod
    def of(cls, layout: Layout) -> Self:
        return cls(layout.tokens, len(layout.read_rows), int(_block_counts(layout).sum()))

    @property
    def size(self) -> int:
        return sum(self._parts)

    def holds(self, other: "Shape") -> bool:
        return all(room >= needed for room, needed in zip(self, other, strict=True))

    def flatten(self, layout: Layout) -> Integers:
        counts = _block_counts(layout)
        blocks = np.column_stack([layout.segments.repeat(counts, 0), count_within(counts) * BLOCK_TOKENS])
        parts: list[Any] = [
            layout.input_ids,
            layout.positions,
            layout.in_suffix,
            layout.read_rows,
            blocks.ravel(),
        ]
        flat, start = np.zeros(self.size, dtype=np.int64), 0
        for part, room in zip(parts, self._parts, strict=True):
            flat[start : start + len(part)] = part
            start += room
        return flat

    def view(self, flat: torch.Tensor) -> Packed:
        input_ids, positions, in_suffix, read_rows, blocks = flat.split(self._parts)
        plan = Plan(read_rows, blocks.view(-1, BLOCK_FIELDS))
        return Packed(input_ids[None], positions[None], in_suffix[None], plan)

    @property
    def _parts(self) -> list[int]:
        return [self.tokens, self.tokens, self.tokens, self.prompts, self.blocks * BLOCK_FIELDS]


def _block_counts(layout: Layout) -> Integers:
    return -(-layout.segments[:, 1] // BLOCK_TOKENS)
