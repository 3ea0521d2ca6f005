"""The fused engine's paged KV cache, and the kernel that stores queries, keys and values.

A page holds the keys and values of LANES tokens, as panels that `multiply_tile` reads in place. Each
segment starts on a new page, so the sums for a prompt do not depend on its place in the batch.
`engine.PassMemory` allocates pages. Between steps of generation, a `scheduler.types.KVCache` holds them.
"""

from typing import Any, NamedTuple

import numpy as np

from rerankq.engines.cpu.jit import Array, inline, subroutine
from rerankq.engines.cpu.kernels import Norms
from rerankq.engines.cpu.llvm import LANES
from rerankq.engines.cpu.simd import (
    broadcast,
    load,
    prefetch,
    store,
    sum_of_lanes,
    swap_neighbours,
)
from rerankq.engines.cpu.tiles import (
    COLUMNS_AT_ONCE,
    store_panel_column,
    store_panel_columns,
    store_panel_row,
)

TOKEN = np.dtype(
    [
        ("id", np.int64),
        ("type", np.int64),
        ("position", np.int64),
        ("row", np.int64),  # Its place in the batch.
        ("index", np.int64),  # Its place in its segment: a prompt, a prefix, a suffix or a whole reply.
        ("length", np.int64),  # The tokens in that segment.
        ("pages", np.int64),  # The address of that segment's first page.
        ("prefix_length", np.int64),  # The same two for the shared prefix that comes before the segment.
        ("prefix_pages", np.int64),
    ]
)
Token = Any
"""An element of an array of TOKEN."""


class Heads(NamedTuple):
    """The shape and the parameters of a model's attention."""

    query_count: int
    key_count: int
    size: int
    """With the padding."""
    scale: float
    """Multiplies the queries. It includes log2(e), since the softmax takes powers of 2."""
    is_causal: bool
    windows: Array
    """For each layer, how many tokens a causal query sees, itself included."""
    norms: Norms
    """Each layer's RMSNorm of a query and then that of a key, as in Qwen3. Empty if there are none."""
    last_weights: Array
    """An encoder's last key and value projections, for `attend_to_states`."""


class CacheLayer(NamedTuple):
    """Where one layer's keys and values lie in every cache. All sizes are in bytes."""

    layer: int
    offset: int
    """From the start of a page."""
    page_size: int
    head_size: int
    """A panel of keys, and then one of values for each LANES features."""


@inline
def cache_layer(like: Array, layer: int) -> CacheLayer:
    """For caches of the shape [pages, layers, key heads, 2, head size * LANES], whose layers take turns."""
    return CacheLayer(layer, layer % like.shape[1] * like.strides[1], like.strides[0], like.strides[2])


@inline
def keys_at(token: Token, column: int, cache: CacheLayer, head: int) -> int:
    """The address of the panel of keys that holds `column`.

    A token's columns are the pages of its prefix, and then those of its own segment.
    """
    page, prefix_pages = column // LANES, prefix_page_count(token)
    first_page = (
        token["prefix_pages"] if page < prefix_pages else token["pages"] - prefix_pages * cache.page_size
    )
    return first_page + page * cache.page_size + cache.offset + head * cache.head_size


@inline
def prefix_page_count(token: Token) -> int:
    return (token["prefix_length"] + LANES - 1) // LANES


@inline
def run_length(tokens: Array, most: int) -> int:
    """How many of the first tokens are in one segment, up to `most`."""
    length, limit = 1, min(most, len(tokens))
    while length < limit and tokens[length]["pages"] == tokens[0]["pages"]:
        length += 1
    return length


@subroutine
def store_heads(
    product: Array,
    tokens: Array,
    rows: tuple[int, int],
    heads: Heads,
    rotations: Array,
    queries: Array,
    cache: CacheLayer,
) -> None:
    """Splits a fused product into `queries`, and keys and values in the tokens' pages.

    `queries` is [key heads, batch rows * group, size], where a group is the heads that share a key head.
    `rotations` is [positions, 2, size]: RoPE's cosines and signed sines, for features in adjacent pairs.
    """
    for row in range(*rows):
        if len(heads.norms.weights):
            _normalize_heads(product[row], heads, cache.layer)
        if len(rotations):
            _rotate(product[row], heads, rotations, tokens[row]["position"])
    # A page at a time and a head at a time, so that the scattered stores stay in the L1 cache.
    start, end = rows
    while start < end:
        length = run_length(tokens[start:end], LANES - tokens[start]["index"] % LANES)
        for head in range(heads.key_count):
            _store_head(product[start : start + length], tokens[start], heads, head, queries, cache)
        start += length


@inline
def _store_head(
    product: Array, first: Token, heads: Heads, head: int, queries: Array, cache: CacheLayer
) -> None:
    """For tokens that share a page, from `first` on."""
    group, first_lane = heads.query_count // heads.key_count, first["index"] % LANES
    page = keys_at(first, prefix_page_count(first) * LANES + first["index"], cache, head)
    prefetch(page + cache.head_size, cache.head_size)
    grouped_rows = len(product) // COLUMNS_AT_ONCE * COLUMNS_AT_ONCE
    for feature in range(0, heads.size, LANES):
        keys = page + feature * LANES * queries.itemsize
        values = keys + cache.head_size // 2
        key_column = (heads.query_count + head) * heads.size + feature
        value_column = key_column + heads.key_count * heads.size
        for row in range(0, grouped_rows, COLUMNS_AT_ONCE):
            store_panel_columns(keys, queries, first_lane + row, product, (row, key_column))
        for row in range(grouped_rows, len(product)):
            store_panel_column(keys, queries, first_lane + row, product, (row, key_column))
        for row in range(len(product)):
            store_panel_row(values, queries, first_lane + row, load(product, (row, value_column)))
        # bf16 reads values two tokens at a time, and a stale one could be NaN.
        end = first["index"] + len(product)
        if end == first["length"] and end % 2:
            store_panel_row(values, queries, end % LANES, 0)
        for member in range(group):
            column = (head * group + member) * heads.size + feature
            for row in range(len(product)):
                query = load(product, (row, column)) * heads.scale
                store(queries, (head, (first["row"] + row) * group + member, feature), query)


@inline
def _normalize_heads(row: Array, heads: Heads, layer: int) -> None:
    for head in range(heads.query_count + heads.key_count):
        start, is_key = head * heads.size, int(head >= heads.query_count)
        squares = broadcast(0)
        for column in range(start, start + heads.size, LANES):
            squares = squares + load(row, column) * load(row, column)
        scale = 1 / np.sqrt(sum_of_lanes(squares) / heads.norms.width + heads.norms.epsilon)
        for feature in range(0, heads.size, LANES):
            weight = load(heads.norms.weights, (2 * layer + is_key, feature))
            store(row, start + feature, load(row, start + feature) * scale * weight)


@inline
def _rotate(row: Array, heads: Heads, rotations: Array, position: int) -> None:
    size, width = heads.size, (heads.query_count + heads.key_count) * heads.size
    for feature in range(0, size, LANES):
        cosines, sines = load(rotations, (position, 0, feature)), load(rotations, (position, 1, feature))
        for column in range(feature, width, size):
            store(row, column, load(row, column) * cosines + swap_neighbours(load(row, column)) * sines)
