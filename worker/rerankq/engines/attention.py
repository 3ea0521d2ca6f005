"""Attention over a packed batch, registered with transformers so that stock models call it."""

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rerankq.engines.batch import Segment
from rerankq.engines.plans import Plan

PACKED_ATTENTION = "rerankq_packed"
UNLIMITED = 2**30

Reach = tuple[int, int]
"""How many tokens to its left and to its right a token attends to."""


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
            torch.cat(_remembered(states, plan, (module, part)), dim=2)
            for part, states in enumerate((key, value))
        )
    by_token = [states[0].transpose(0, 1) for states in (query, key, value)]
    return torch.ops.rerankq.attend(*by_token, plan.blocks, scale, *reach)[None], None


def has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    is_half = dtype in (torch.float16, torch.bfloat16)
    return is_half and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _by_segment(states: torch.Tensor, plan: Plan, layer: object) -> list[torch.Tensor]:
    """Each segment's keys or values, after those of its prefix or of its reply so far."""
    if plan.kv_caches:
        return _remembered(states, plan, layer)

    def with_head(segment: Segment) -> torch.Tensor:
        own = states.narrow(2, segment.start, segment.length)
        prefix = segment.earlier_start, segment.earlier_length
        return torch.cat([states.narrow(2, *prefix), own], dim=2) if segment.earlier_length else own

    return list(map(with_head, plan.segments or ()))


def _remembered(states: torch.Tensor, plan: Plan, layer: object) -> list[torch.Tensor]:
    remembered = []
    for kv_cache, new in zip(plan.kv_caches, states.split(plan.step_lengths, dim=2), strict=True):
        if layer not in kv_cache.state:
            kv_cache.state[layer] = new.new_empty(1, new.shape[1], kv_cache.capacity, new.shape[3])
        end = kv_cache.tokens + new.shape[2]
        kv_cache.state[layer][:, :, kv_cache.tokens : end] = new
        remembered.append(kv_cache.state[layer][:, :, :end])
    return remembered


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, plan: Plan, scale: float, reach: Reach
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


def _mask(plan: Plan, query: torch.Tensor, keys: int, reach: Reach, copies: int) -> torch.Tensor:
    """A segment's queries stand for its last keys, since the others come before it."""
    queries, (left, right) = query.shape[2], reach
    if (shape := (queries, keys, left, right)) not in plan.masks:
        visible = torch.ones(queries, keys, dtype=torch.bool, device=query.device)
        visible = visible.tril(keys - queries + right).triu(keys - queries - left)
        plan.masks[shape] = query.new_zeros(queries, keys).masked_fill(~visible, -torch.inf).repeat(copies, 1)
    return plan.masks[shape]


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
