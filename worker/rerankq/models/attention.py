"""Attention over a packed batch, registered with transformers so that stock models call it."""

import functools
import inspect
from itertools import pairwise
from typing import Any

import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rerankq.models.packing import Plan

PACKED_ATTENTION = "rerankq_packed"
UNLIMITED = -1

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
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    if plan.key_rows is not None:
        key, value = key.index_select(0, plan.key_rows), value.index_select(0, plan.key_rows)
    kernel = _in_one_kernel if has_varlen_kernel(query.device, query.dtype) else _segment_by_segment
    return kernel(query, key, value, plan, scaling, reach)[None], None


@functools.cache
def has_varlen_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    is_half = dtype in (torch.float16, torch.bfloat16)
    return is_half and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _in_one_kernel(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, plan: Plan, scale: float | None, reach: Reach
) -> torch.Tensor:
    bounds = plan.query_bounds_on_device, plan.key_bounds_on_device
    options: dict[str, Any] = {"enable_gqa": key.shape[1] != query.shape[1]} if _DECLARES_GROUPS else {}
    attended = varlen_attn(
        query,
        key,
        value,
        *bounds,
        plan.longest_query,
        plan.longest_key,
        scale=scale,
        window_size=reach,
        **options,
    )
    return attended[0] if isinstance(attended, tuple) else attended


def _segment_by_segment(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, plan: Plan, scale: float | None, reach: Reach
) -> torch.Tensor:
    query_lengths = [end - start for start, end in pairwise(plan.query_bounds)]
    key_lengths = [end - start for start, end in pairwise(plan.key_bounds)]
    queries = query.transpose(0, 1)[None].split(query_lengths, dim=2)
    keys, values = (states.transpose(0, 1)[None].split(key_lengths, dim=2) for states in (key, value))
    attended = [
        scaled_dot_product_attention(
            q, k, v, _mask(plan, q, k.shape[2], reach), scale=scale, enable_gqa=k.shape[1] != q.shape[1]
        ).transpose(1, 2)
        for q, k, v in zip(queries, keys, values, strict=True)
    ]
    return torch.cat(attended, dim=1)[0]


def _mask(plan: Plan, query: torch.Tensor, keys: int, reach: Reach) -> torch.Tensor | None:
    """A segment's queries stand for its last keys, since those before them are its head's."""
    if reach == (UNLIMITED, UNLIMITED):
        return None
    queries, (left, right) = query.shape[2], reach
    if (shape := (queries, keys, left, right)) not in plan.masks:
        visible = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(
            keys - queries + right
        )
        if left != UNLIMITED:
            visible = visible.triu(keys - queries - left)
        plan.masks[shape] = query.new_zeros(queries, keys).masked_fill(~visible, -torch.inf)
    return plan.masks[shape]


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
