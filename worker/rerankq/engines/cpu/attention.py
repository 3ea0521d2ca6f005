"""Attention over the paged KV cache, for any mix of prompts, shared prefixes and generated tokens."""

from typing import NamedTuple

import numpy as np

from rerankq.engines.cpu.jit import Array, inline, subroutine
from rerankq.engines.cpu.kernels import Operand, exp2, write_row
from rerankq.engines.cpu.kv_cache import CacheLayer, Heads, Token, keys_at, prefix_page_count, run_length
from rerankq.engines.cpu.llvm import LANES
from rerankq.engines.cpu.simd import (
    address_of,
    broadcast,
    hide_lanes,
    is_float32,
    load,
    max_of_lanes,
    maximum,
    prefetch,
    store,
    sum_of_lanes,
)
from rerankq.engines.cpu.tiles import (
    TILE_ROWS,
    multiply_tile,
    store_tile,
    zero_tile,
)

# This many tokens go through one head before the next, so that its keys stay in cache.
RUN_TOKENS = 264
# A head's first tiles each fetch a part of the next head's keys and values.
PREFETCH_TILES = 8
# A row of unshifted softmax weights whose sum is in this range has lost nothing to overflow or underflow.
MIN_TOTAL, MAX_TOTAL = 1e-18, 1e30


class AttentionScratch(NamedTuple):
    """One thread's working memory. A column is a key, numbered as in `keys_at`."""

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


class QueryTile(NamedTuple):
    """TILE_ROWS of a run's queries that share a key head."""

    token: Token
    """The first of the run."""
    head: int
    first: int
    """Its first query's place in the run."""
    start: int
    end: int
    """The columns that any of its queries attends to, from the start of a page."""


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
        token, length = tokens[start], run_length(tokens[start:end], RUN_TOKENS)
        count = length * group
        for query in range(count + TILE_ROWS):
            offset = min(query // group, length - 1)
            scratch.starts[query], scratch.ends[query] = _visible_columns(token, offset, heads, cache.layer)
        for head in range(heads.key_count):
            for first in range(0, count, TILE_ROWS):
                first_column = scratch.starts[first] // LANES * LANES
                tile = QueryTile(token, head, first, first_column, scratch.ends[first + TILE_ROWS - 1])
                _score(tile, queries, group, cache, scratch)
                for row in range(min(TILE_ROWS, count - first)):
                    scratch.totals[head, first + row] = _softmax(tile, row, scratch)
                _sum_values(tile, cache, scratch)
        for offset in range(length):
            _join_heads(offset * group, group, scratch, operand.scratch)
            write_row(operand.scratch, heads.query_count * heads.size, operand, start + offset)
        start += length


@inline
def _visible_columns(token: Token, offset: int, heads: Heads, layer: int) -> tuple[int, int]:
    """The start and the end of the columns that are visible from `offset` tokens past `token`."""
    prefix_length, own_column = token["prefix_length"], prefix_page_count(token) * LANES
    if not heads.is_causal:
        return 0, own_column + token["length"]
    own_tokens = token["index"] + offset + 1
    position = max(prefix_length + own_tokens - heads.windows[layer], 0)
    start = position if position < prefix_length else own_column + position - prefix_length
    return start, own_column + own_tokens


@inline
def _score(tile: QueryTile, queries: Array, group: int, cache: CacheLayer, scratch: AttentionScratch) -> None:
    first, number = tile.token["row"] * group + tile.first, tile.first // TILE_ROWS
    prefetch(address_of(queries, (tile.head, first + TILE_ROWS, 0)), TILE_ROWS * queries.strides[1])
    for column in range(tile.start, tile.end, LANES):
        keys = keys_at(tile.token, column, cache, tile.head)
        if number < PREFETCH_TILES:
            part = cache.head_size // PREFETCH_TILES
            prefetch(keys + cache.head_size + number * part, part)
        scores = multiply_tile(zero_tile(), queries, (tile.head, first, 0), keys, queries.shape[2])
        store_tile(scratch.scores, (0, column), scores)


@inline
def _softmax(tile: QueryTile, row: int, scratch: AttentionScratch) -> float:
    """Turns a row of scores into weights, in base 2, and returns their sum.

    A softmax subtracts the largest score only to stay in range. Most rows do so without, and save a pass.
    """
    scores, columns = scratch.scores, (tile.start, tile.end)
    _hide(scores, row, tile.start, scratch.starts[tile.first + row])
    _hide(scores, row, tile.token["prefix_length"], prefix_page_count(tile.token) * LANES)
    _hide(scores, row, scratch.ends[tile.first + row], (tile.end + LANES - 1) // LANES * LANES)
    total = _exponentiate(row, columns, 0, scores, scratch.weights)
    if MIN_TOTAL < total < MAX_TOTAL:
        return total
    return _exponentiate(row, columns, _largest_score(row, columns, scratch), scores, scratch.weights)


@inline
def _sum_values(tile: QueryTile, cache: CacheLayer, scratch: AttentionScratch) -> None:
    prefix_length = tile.token["prefix_length"]
    for feature in range(0, scratch.context.shape[2], LANES):
        past_keys = cache.head_size // 2 + feature * LANES * scratch.weights.itemsize
        sums = zero_tile()
        for column in range(tile.start, tile.end, LANES):
            values = keys_at(tile.token, column, cache, tile.head) + past_keys
            # Past a segment's end a page holds stale values, which could be NaN.
            end = prefix_length if column < prefix_length else tile.end
            sums = multiply_tile(sums, scratch.weights, (0, column), values, min(LANES, end - column))
        store_tile(scratch.context, (tile.head, tile.first, feature), sums)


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
def _hide(scores: Array, row: int, start: int, end: int) -> None:
    if start < end:
        for column in range(start // LANES * LANES, end, LANES):
            store(
                scores, (row, column), hide_lanes(load(scores, (row, column)), start - column, end - column)
            )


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
        power = exp2(load(scores, (row, column)) - shift, is_float32(weights))
        store(weights, (row, column), power)
        total = total + power
    return sum_of_lanes(total)
