"""Attention over a packed batch as one Triton kernel.

It reads a shared prefix's keys where they lie, and all that differs between batches is in a table on the
device. So one CUDA graph serves any batch that fits, whatever the number and the lengths of its prompts.
"""

import math

import torch
import triton
import triton.language as tl

from rerankq.engines.attention import BLOCK_TOKENS

MIN_DOT_SIZE = 16


# Triton reads annotations as code, so only the constants have them. The table's alignment varies by batch,
# and must not cause a compilation.
@triton.jit(do_not_specialize_on_alignment=["blocks"])  # type: ignore[untyped-decorator]
def attend_blocks(  # type: ignore[no-untyped-def]
    queries,
    keys,
    values,
    output,
    blocks,
    scale,
    left,
    right,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    block_queries: tl.constexpr,
    block_keys: tl.constexpr,
):
    """One program takes one head of one block of queries, with a running softmax over blocks of keys."""
    block, head = blocks + 6 * tl.program_id(0), tl.program_id(1)
    start, length, offset = tl.load(block), tl.load(block + 1).to(tl.int32), tl.load(block + 5).to(tl.int32)
    if length == 0:
        return
    earlier_start, earlier, key_start = (
        tl.load(block + 2),
        tl.load(block + 3).to(tl.int32),
        tl.load(block + 4),
    )

    # Places count through the earlier run, and on through the segment.
    own = offset + tl.arange(0, block_queries)
    places = earlier + own
    features = tl.arange(0, padded_size)[None, :]
    at_queries = ((start + own)[:, None] * heads + head) * size + features
    is_query = (own[:, None] < length) & (features < size)
    query = tl.load(queries + at_queries, mask=is_query, other=0.0)

    best = tl.full([block_queries], -1e30, tl.float32)
    total = tl.full([block_queries], 0, tl.float32)
    attended = tl.full([block_queries, padded_size], 0, tl.float32)
    end = tl.minimum(earlier + length, earlier + offset + block_queries + right)
    for first in range(tl.maximum(earlier + offset - left, 0), end, block_keys):
        key_places = first + tl.arange(0, block_keys)
        rows = key_places + tl.where(key_places < earlier, earlier_start, key_start - earlier)
        at_keys = (rows[:, None] * key_heads + head // (heads // key_heads)) * size + features
        is_key = (key_places[:, None] < end) & (features < size)
        key = tl.load(keys + at_keys, mask=is_key, other=0.0)
        value = tl.load(values + at_keys, mask=is_key, other=0.0)

        ahead = key_places[None, :] - places[:, None]
        is_visible = (key_places[None, :] < end) & (ahead <= right) & (ahead >= -left)
        scores = tl.where(is_visible, tl.dot(query, tl.trans(key)) * scale, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        total = total * decay + tl.sum(weights, 1)
        attended = tl.dot(weights.to(value.dtype), value, attended * decay[:, None])
        best = new_best
    attended = attended / tl.maximum(total, 1.0)[:, None]
    tl.store(output + at_queries, attended.to(output.dtype.element_ty), mask=is_query)


def constants(heads: int, key_heads: int, size: int) -> dict[str, int]:
    return {
        "heads": heads,
        "key_heads": key_heads,
        "size": size,
        "padded_size": max(triton.next_power_of_2(size), MIN_DOT_SIZE),
        "block_queries": BLOCK_TOKENS,
        "block_keys": 64 if size <= 128 else 32,
    }


# Two stages of keys and values fit the shared memory of every card since Ampere.
LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 2}


@torch.library.custom_op("rerankq::attend", mutates_args=())
def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    blocks: torch.Tensor,
    scale: float,
    left: int,
    right: int,
) -> torch.Tensor:
    """All are [tokens, heads, size]. Rows that no block covers are left undefined."""
    _, heads, size = query.shape
    output = query.new_empty(query.shape)
    tensors = query.contiguous(), key.contiguous(), value.contiguous(), output, blocks
    attend_blocks[len(blocks), heads](
        *tensors, scale / math.log(2), left, right, **constants(heads, key.shape[1], size), **LAUNCH_OPTIONS
    )
    return output


attend.register_fake(lambda query, *_: query.new_empty(query.shape))
