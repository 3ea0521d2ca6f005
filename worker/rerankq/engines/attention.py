"""Attention over a packed batch, registered with transformers so that stock models call it, and its plan."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rerankq.engines.batch import Integers, Layout, Segment, count_within
from rerankq.scheduler.types import KVCache

BLOCK_TOKENS = 64
BLOCK_FIELDS = len(Segment._fields) + 1

PACKED_ATTENTION = "rerankq_packed"
UNLIMITED = 2**30

Reach = tuple[int, int]
"""How many tokens to its left and to its right a token attends to."""


@dataclass
class AttentionPlan:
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


class PackedBatch(NamedTuple):
    """A batch on the device. Each tensor has the shape [1, tokens]."""

    input_ids: torch.Tensor
    positions: torch.Tensor
    in_suffix: torch.Tensor
    plan: AttentionPlan


class BatchShape(NamedTuple):
    """The capacity of a batch that is flattened into one array, so that it takes a single transfer.

    What a batch leaves empty is zeros: tokens that nothing attends to, and idle blocks.
    """

    tokens: int
    prompts: int
    blocks: int

    @classmethod
    def of(cls, layout: Layout) -> Self:
        return cls(layout.tokens, len(layout.read_rows), int(_block_counts(layout).sum()))

    @property
    def size(self) -> int:
        return sum(self._parts)

    def holds(self, other: "BatchShape") -> bool:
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

    def view(self, flat: torch.Tensor) -> PackedBatch:
        input_ids, positions, in_suffix, read_rows, blocks = flat.split(self._parts)
        plan = AttentionPlan(read_rows, blocks.view(-1, BLOCK_FIELDS))
        return PackedBatch(input_ids[None], positions[None], in_suffix[None], plan)

    @property
    def _parts(self) -> list[int]:
        return [self.tokens, self.tokens, self.tokens, self.prompts, self.blocks * BLOCK_FIELDS]


def _block_counts(layout: Layout) -> Integers:
    return (layout.segments[:, 1] + BLOCK_TOKENS - 1) // BLOCK_TOKENS


def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    plan: AttentionPlan,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, tokens, size] and returns [1, tokens, heads, size], as transformers expects."""
    left = sliding_window - 1 if sliding_window else UNLIMITED
    reach = (left, 0 if module.is_causal else left)
    scale = scaling or query.shape[-1] ** -0.5
    if plan.segments is not None:
        keys, values = (_by_segment(states, plan, (module, part)) for part, states in enumerate((key, value)))
        queries = query.split([segment.length for segment in plan.segments], dim=2)
        attended = [_attend(*each, plan, scale, reach) for each in zip(queries, keys, values, strict=True)]
        return torch.cat([segment.transpose(1, 2) for segment in attended], dim=1), None
    if plan.kv_caches:
        key, value = (
            torch.cat(_with_kv_caches(states, plan, (module, part)), dim=2)
            for part, states in enumerate((key, value))
        )
    by_token = [states[0].transpose(0, 1) for states in (query, key, value)]
    return torch.ops.rerankq.attend(*by_token, plan.blocks, scale, *reach)[None], None


def has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    is_half = dtype in (torch.float16, torch.bfloat16)
    return is_half and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _by_segment(states: torch.Tensor, plan: AttentionPlan, layer: object) -> list[torch.Tensor]:
    """Each segment's keys or values, after those of its prefix or of its reply so far."""
    if plan.kv_caches:
        return _with_kv_caches(states, plan, layer)

    def with_prefix(segment: Segment) -> torch.Tensor:
        own = states.narrow(2, segment.start, segment.length)
        prefix = segment.earlier_start, segment.earlier_length
        return torch.cat([states.narrow(2, *prefix), own], dim=2) if segment.earlier_length else own

    return list(map(with_prefix, plan.segments or ()))


def _with_kv_caches(states: torch.Tensor, plan: AttentionPlan, layer: object) -> list[torch.Tensor]:
    joined = []
    for kv_cache, new in zip(plan.kv_caches, states.split(plan.step_lengths, dim=2), strict=True):
        if layer not in kv_cache.state:
            kv_cache.state[layer] = new.new_empty(1, new.shape[1], kv_cache.capacity, new.shape[3])
        end = kv_cache.tokens + new.shape[2]
        kv_cache.state[layer][:, :, kv_cache.tokens : end] = new
        joined.append(kv_cache.state[layer][:, :, :end])
    return joined


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    plan: AttentionPlan,
    scale: float,
    reach: Reach,
) -> torch.Tensor:
    _, heads, queries, size = query.shape
    _, key_heads, keys, _ = key.shape
    left, right = reach
    if left >= keys and right == 0 and queries == keys:
        # The kernel's own causal mode skips half of the work, but lines queries up with the first keys.
        return scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scale, enable_gqa=key_heads < heads
        )
    # Heads that share keys go in as one longer run of queries, so that the keys are read once.
    mask = None if min(reach) >= keys else _mask(plan, query, keys, reach, copies=heads // key_heads)
    attended = scaled_dot_product_attention(
        query.reshape(1, key_heads, -1, size), key, value, mask, scale=scale
    )
    return attended.reshape(query.shape)


def _mask(plan: AttentionPlan, query: torch.Tensor, keys: int, reach: Reach, copies: int) -> torch.Tensor:
    """A segment's queries stand for its last keys, since the others come before it."""
    queries, (left, right) = query.shape[2], reach
    if (shape := (queries, keys, left, right)) not in plan.masks:
        visible = torch.ones(queries, keys, dtype=torch.bool, device=query.device)
        visible = visible.tril(keys - queries + right).triu(keys - queries - left)
        plan.masks[shape] = query.new_zeros(queries, keys).masked_fill(~visible, -torch.inf).repeat(copies, 1)
    return plan.masks[shape]


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
