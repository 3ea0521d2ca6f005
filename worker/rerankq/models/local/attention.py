"""Attention over a packed batch, registered with transformers so that stock models call it."""

import functools
import inspect
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, cast

import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rerankq.models.local.packing import Plan

PACKED_ATTENTION = "rerankq_packed"
UNLIMITED = -1

Keys = torch.Tensor | list[torch.Tensor]
"""[1, heads, tokens, size]: for all segments end to end, or for each."""
Reach = tuple[int, int]
"""How many tokens to its left and to its right a token attends to."""

# Later versions of torch want grouped key heads declared; earlier ones reject the argument.
_DECLARES_GROUPS = "enable_gqa" in inspect.signature(varlen_attn).parameters


def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    plan: Plan,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, tokens, size] and returns [1, tokens, heads, size], as transformers expects."""
    left = sliding_window - 1 if sliding_window and sliding_window < plan.longest_key else UNLIMITED
    reach = (left, 0 if module.is_causal else left)
    keys, values = (
        _keys_by_segment(states, plan, (module, part)) for part, states in enumerate((key, value))
    )
    kernel = _in_one_kernel if has_varlen_kernel(query.device, query.dtype) else _segment_by_segment
    return kernel(query, keys, values, plan, scaling, reach), None


@functools.cache
def has_varlen_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    is_half = dtype in (torch.float16, torch.bfloat16)
    return is_half and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _keys_by_segment(states: torch.Tensor, plan: Plan, layer: object) -> Keys:
    """Each segment's keys or values, with those of its head or of its reply so far."""
    if plan.key_rows is not None:
        return states.transpose(1, 2).index_select(1, plan.key_rows).transpose(1, 2)
    if not plan.memories:
        return states
    remembered = []
    for memory, new in zip(plan.memories, _segments(states, plan.query_bounds), strict=True):
        if layer not in memory.state:
            memory.state[layer] = new.new_empty(1, new.shape[1], memory.capacity, new.shape[3])
        end = memory.tokens + new.shape[2]
        memory.state[layer][:, :, memory.tokens : end] = new
        remembered.append(memory.state[layer][:, :, :end])
    return remembered


def _segments(states: Keys, bounds: list[int]) -> Sequence[torch.Tensor]:
    if isinstance(states, list):
        return states
    return torch.split(states, [end - start for start, end in pairwise(bounds)], dim=2)


def _in_one_kernel(
    query: torch.Tensor, keys: Keys, values: Keys, plan: Plan, scale: float | None, reach: Reach
) -> torch.Tensor:
    q, k, v = (
        torch.cat([part[0].transpose(0, 1) for part in states])
        if isinstance(states, list)
        else states[0].transpose(0, 1)
        for states in (query, keys, values)
    )
    options: dict[str, Any] = {"scale": scale, "window_size": reach}
    if _DECLARES_GROUPS:
        options["enable_gqa"] = k.shape[1] != q.shape[1]
    bounds = plan.query_bounds_on_device, plan.key_bounds_on_device
    attended = varlen_attn(q, k, v, *bounds, plan.longest_query, plan.longest_key, **options)
    return cast(torch.Tensor, attended)[None]


def _segment_by_segment(
    query: torch.Tensor, keys: Keys, values: Keys, plan: Plan, scale: float | None, reach: Reach
) -> torch.Tensor:
    segments = (
        _segments(query, plan.query_bounds),
        *(_segments(states, plan.key_bounds) for states in (keys, values)),
    )
    return torch.cat(
        [_attend(q, k, v, plan, scale, reach).transpose(1, 2) for q, k, v in zip(*segments, strict=True)],
        dim=1,
    )


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, plan: Plan, scale: float | None, reach: Reach
) -> torch.Tensor:
    _, heads, queries, size = query.shape
    _, key_heads, keys, _ = key.shape
    if reach == (UNLIMITED, 0) and queries == keys:
        # The kernel's own causal mode skips half of the work, but lines queries up with the first keys.
        return scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scale, enable_gqa=key_heads < heads
        )
    # Heads that share keys go in as one longer run of queries, so that the keys are read once.
    mask = _mask(plan, query, keys, reach, copies=heads // key_heads)
    attended = scaled_dot_product_attention(
        query.reshape(1, key_heads, -1, size), key, value, mask, scale=scale
    )
    return attended.reshape(query.shape)


def _mask(plan: Plan, query: torch.Tensor, keys: int, reach: Reach, copies: int) -> torch.Tensor | None:
    """A segment's queries stand for its last keys, since the others come before it."""
    if reach == (UNLIMITED, UNLIMITED):
        return None
    queries, (left, right) = query.shape[2], reach
    if (shape := (queries, keys, left, right)) not in plan.masks:
        visible = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(
            keys - queries + right
        )
        if left != UNLIMITED:
            visible = visible.triu(keys - queries - left)
        plan.masks[shape] = query.new_zeros(queries, keys).masked_fill(~visible, -torch.inf).repeat(copies, 1)
    return plan.masks[shape]


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
