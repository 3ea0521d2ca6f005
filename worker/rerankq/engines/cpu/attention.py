"""Attention over a paged KV cache, for any mix of prompts, shared prefixes and generated tokens.

A page holds the keys and values of LANES tokens, as panels that `multiply_tile` reads in place. Each
segment starts on a new page, so the sums for a prompt do not depend on its place in the batch.
"""

from typing import Any, NamedTuple

import numpy as np

from rerankq.engines.cpu.arrays import Array
from rerankq.engines.cpu.jit import inline, subroutine
from rerankq.engines.cpu.kernels import Norms, Operand, exp2, write_row
from rerankq.engines.cpu.llvm import LANES
from rerankq.engines.cpu.simd import (
    address_of,
    broadcast,
    hide_lanes,
    is_float32,
    load,
    max_of_lanes,
    maximum,
    minimum,
    prefetch,
    store,
    sum_of_lanes,
    swap_neighbours,
)
from rerankq.engines.cpu.tiles import (
    TILE_ROWS,
    multiply_tile,
    store_panel_column,
    store_panel_row,
    store_tile,
    zero_tile,
)

# This many tokens go through one head before the next, so that its keys stay in the L1 cache.
RUN_TOKENS = 264
# A head's first tiles each fetch a part of the next head's keys and values.
PREFETCH_TILES = 8
# A row of unshifted softmax weights whose sum is in this range has lost nothing to overflow or underflow.
MIN_TOTAL, MAX_TOTAL = 1e-18, 1e30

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


class AttentionScratch(NamedTuple):
    """One thread's working memory. A column is a key: the prefix's pages come first, then the segment's."""

    starts: Array
    ends: Array
    """For each query of a run, the columns that it attends to."""
    context: Array
    """[key heads, a run's queries, size]: their output, before the softmax's division."""
    totals: Array
    """[key heads, a run's queries]: what it is to be divided by."""
    scores: Array
    """[TILE_ROWS, columns]"""
    weights: Array
    """The same after the softmax, in the type of the pages."""
    state: Array
    """As wide as a hidden state."""


@inline
def cache_layer(like: Array, layer: int) -> CacheLayer:
    """For caches of the shape [pages, layers, key heads, 2, head size * LANES], whose layers take turns."""
    return CacheLayer(layer, layer % like.shape[1] * like.strides[1], like.strides[0], like.strides[2])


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
        length = _run_length(tokens[start:end], LANES - tokens[start]["index"] % LANES)
        for head in range(heads.key_count):
            _store_head(product[start : start + length], tokens[start], heads, head, queries, cache)
        start += length


@inline
def _store_head(
    product: Array, first: Token, heads: Heads, head: int, queries: Array, cache: CacheLayer
) -> None:
    """For tokens that share a page, from `first` on."""
    group, first_lane = heads.query_count // heads.key_count, first["index"] % LANES
    page = _keys_at(first, _prefix_pages(first) * LANES + first["index"], cache, head)
    prefetch(page + cache.head_size, cache.head_size)
    for feature in range(0, heads.size, LANES):
        keys = page + feature * LANES * queries.itemsize
        values = keys + cache.head_size // 2
        key_column = (heads.query_count + head) * heads.size + feature
        value_column = key_column + heads.key_count * heads.size
        for row in range(len(product)):
            store_panel_column(keys, queries, first_lane + row, load(product, (row, key_column)))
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


@subroutine
def attend(
    queries: Array,
    tokens: Array,
    rows: tuple[int, int],
    heads: Heads,
    cache: CacheLayer,
    scratch: AttentionScratch,
    operand: Operand,
) -> None:
    """Writes the tokens' attention output to `operand`. `queries` has TILE_ROWS spare rows at its end."""
    group = heads.query_count // heads.key_count
    start, end = rows
    while start < end:
        token, length = tokens[start], _run_length(tokens[start:end], RUN_TOKENS)
        count = length * group
        for query in range(count + TILE_ROWS):
            offset = min(query // group, length - 1)
            scratch.starts[query], scratch.ends[query] = _visible_columns(token, offset, heads, cache.layer)
        for head in range(heads.key_count):
            for first in range(0, count, TILE_ROWS):
                # The columns that any query of the tile attends to, from the start of a page.
                columns = scratch.starts[first] // LANES * LANES, scratch.ends[first + TILE_ROWS - 1]
                _score(
                    queries,
                    token["row"] * group + first,
                    first // TILE_ROWS,
                    columns,
                    token,
                    cache,
                    head,
                    scratch,
                )
                for query in range(first, min(first + TILE_ROWS, count)):
                    scratch.totals[head, query] = _softmax(query - first, query, columns, token, scratch)
                _sum_values(first, columns, token, cache, head, scratch)
        for offset in range(length):
            _join_heads(offset * group, group, scratch, operand.scratch)
            write_row(operand.scratch, heads.query_count * heads.size, operand, start + offset)
        start += length


@subroutine
def attend_to_states(
    product: Array,
    tokens: Array,
    rows: tuple[int, int],
    hidden: Array,
    heads: Heads,
    value_bias: Array,
    scratch: AttentionScratch,
    operand: Operand,
) -> None:
    """`attend` for an encoder's last layer, in which only each prompt's first token has a query.

    The key and value projections are applied to that query and to its output, not to the prompt's many
    tokens. The keys' bias adds the same to all of a query's scores, which softmax ignores.
    """
    to_key, to_value, state = heads.last_weights[0], heads.last_weights[1], scratch.state
    for row in range(*rows):
        first, length = tokens[row]["row"], tokens[row]["length"]
        states, scores = hidden[first : first + length], scratch.scores[0]
        for start in range(0, heads.query_count * heads.size, heads.size):
            features = slice(start, start + heads.size)
            _sum_rows(to_key[features], product[row, features], heads.scale, state)
            _dot_rows(states, state, scores)
            _hide(scratch.scores, 0, length, length + LANES)
            shift = _largest_score(0, (0, length), scratch)
            total = _exponentiate(0, (0, length), shift, scratch.scores, scratch.scores)
            _sum_rows(states, scores, 1 / total, state)
            _dot_rows(to_value[features], state, operand.scratch[features])
        for column in range(0, len(value_bias), LANES):
            store(operand.scratch, column, load(operand.scratch, column) + load(value_bias, column))
        write_row(operand.scratch, len(value_bias), operand, row)


@inline
def _dot_rows(matrix: Array, vector: Array, output: Array) -> None:
    """output = matrix @ vector"""
    for row in range(len(matrix)):
        total = broadcast(0)
        for column in range(0, len(vector), LANES):
            total = total + load(matrix, (row, column)) * load(vector, column)
        output[row] = sum_of_lanes(total)


@inline
def _sum_rows(matrix: Array, weights: Array, scale: float, output: Array) -> None:
    """output = scale * weights @ matrix"""
    for column in range(0, len(output), LANES):
        total = broadcast(0)
        for row in range(len(matrix)):
            total = total + load(matrix, (row, column)) * weights[row]
        store(output, column, total * scale)


@inline
def _score(
    queries: Array,
    first: int,
    number: int,
    columns: tuple[int, int],
    token: Token,
    cache: CacheLayer,
    head: int,
    scratch: AttentionScratch,
) -> None:
    prefetch(address_of(queries, (head, first + TILE_ROWS, 0)), TILE_ROWS * queries.strides[1])
    for column in range(columns[0], columns[1], LANES):
        keys = _keys_at(token, column, cache, head)
        if number < PREFETCH_TILES:
            part = cache.head_size // PREFETCH_TILES
            prefetch(keys + cache.head_size + number * part, part)
        tile = multiply_tile(zero_tile(), queries, (head, first, 0), keys, queries.shape[2])
        store_tile(scratch.scores, (0, column), tile)


@inline
def _softmax(
    row: int, query: int, columns: tuple[int, int], token: Token, scratch: AttentionScratch
) -> float:
    """Turns a row of scores into weights, in base 2, and returns their sum.

    A softmax subtracts the largest score only to stay in range. Most rows do so without, and save a pass.
    """
    scores, (start, end) = scratch.scores, columns
    _hide(scores, row, start, scratch.starts[query])
    _hide(scores, row, token["prefix_length"], _prefix_pages(token) * LANES)
    _hide(scores, row, scratch.ends[query], (end + LANES - 1) // LANES * LANES)
    total = _exponentiate(row, columns, 0, scores, scratch.weights)
    if MIN_TOTAL < total < MAX_TOTAL:
        return total
    return _exponentiate(row, columns, _largest_score(row, columns, scratch), scores, scratch.weights)


@inline
def _largest_score(row: int, columns: tuple[int, int], scratch: AttentionScratch) -> float:
    largest = broadcast(-np.inf)
    for column in range(columns[0], columns[1], LANES):
        largest = maximum(largest, load(scratch.scores, (row, column)))
    return max_of_lanes(largest)


@inline
def _exponentiate(row: int, columns: tuple[int, int], shift: float, scores: Array, weights: Array) -> float:
    total = broadcast(0)
    for column in range(columns[0], columns[1], LANES):
        power = exp2(minimum(127, load(scores, (row, column)) - shift), is_float32(weights))
        store(weights, (row, column), power)
        total = total + power
    return sum_of_lanes(total)


@inline
def _hide(scores: Array, row: int, start: int, end: int) -> None:
    if start < end:
        for column in range(start // LANES * LANES, end, LANES):
            store(
                scores, (row, column), hide_lanes(load(scores, (row, column)), start - column, end - column)
            )


@inline
def _sum_values(
    first: int,
    columns: tuple[int, int],
    token: Token,
    cache: CacheLayer,
    head: int,
    scratch: AttentionScratch,
) -> None:
    start, end = columns
    for feature in range(0, scratch.context.shape[2], LANES):
        offset = cache.head_size // 2 + feature * LANES * scratch.weights.itemsize
        tile = zero_tile()
        for column in range(start, end, LANES):
            keys = _keys_at(token, column, cache, head)
            # Past a segment's end a page holds stale values, which could be NaN.
            last = token["prefix_length"] if column < token["prefix_length"] else end
            tile = multiply_tile(tile, scratch.weights, (0, column), keys + offset, min(LANES, last - column))
        store_tile(scratch.context, (head, first, feature), tile)


@inline
def _join_heads(first: int, group: int, scratch: AttentionScratch, row: Array) -> None:
    """Lays the outputs of one token's heads end to end, divided by their softmax's sums."""
    key_heads, _, size = scratch.context.shape
    for head in range(key_heads):
        for member in range(group):
            inverse = np.float32(1) / scratch.totals[head, first + member]
            for feature in range(0, size, LANES):
                x = load(scratch.context, (head, first + member, feature)) * inverse
                store(row, (head * group + member) * size + feature, x)


@inline
def _run_length(tokens: Array, most: int) -> int:
    """How many of the first tokens are in one segment, up to `most`."""
    length, limit = 1, min(most, len(tokens))
    while length < limit and tokens[length]["pages"] == tokens[0]["pages"]:
        length += 1
    return length


@inline
def _visible_columns(token: Token, offset: int, heads: Heads, layer: int) -> tuple[int, int]:
    """The start and the end of the columns that are visible from `offset` tokens past `token`."""
    prefix_length, own_column = token["prefix_length"], _prefix_pages(token) * LANES
    if not heads.is_causal:
        return 0, own_column + token["length"]
    own_tokens = token["index"] + offset + 1
    position = max(prefix_length + own_tokens - heads.windows[layer], 0)
    start = position if position < prefix_length else own_column + position - prefix_length
    return start, own_column + own_tokens


@inline
def _keys_at(token: Token, column: int, cache: CacheLayer, head: int) -> int:
    """The address of the panel of keys that starts at `column`."""
    page, prefix_pages = column // LANES, _prefix_pages(token)
    first_page = (
        token["prefix_pages"] if page < prefix_pages else token["pages"] - prefix_pages * cache.page_size
    )
    return first_page + page * cache.page_size + cache.offset + head * cache.head_size


@inline
def _prefix_pages(token: Token) -> int:
    return (token["prefix_length"] + LANES - 1) // LANES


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
