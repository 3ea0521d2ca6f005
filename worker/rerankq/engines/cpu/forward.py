"""A transformer's whole forward pass as one kernel, which every thread of a team runs without the GIL."""

import math
from typing import NamedTuple

from rerankq.engines.cpu.attention import AttentionScratch, attend, attend_to_states
from rerankq.engines.cpu.jit import Array, inline, kernel, subroutine
from rerankq.engines.cpu.kernels import Norms, Operand, activate, add_and_normalize, write_rows
from rerankq.engines.cpu.kv_cache import Heads, cache_layer, store_heads
from rerankq.engines.cpu.llvm import LANES
from rerankq.engines.cpu.matmul import Linears, multiply
from rerankq.engines.cpu.simd import load, store
from rerankq.engines.cpu.team import (
    Team,
    barrier,
    claim,
    increment,
    single_thread,
    thread_range,
    wait_for_count,
)
from rerankq.engines.cpu.tiles import TILE_ROWS

# A layer's weights are read once for each block of rows, and a block's activations should stay in cache.
MAX_BLOCK_ROWS = 264
# With fewer rows than this for each thread, reading the weights takes longer than using them.
MIN_BLOCK_ROWS = 48


class Layers(NamedTuple):
    """A model's layers. Each starts with a norm, which BERT has at the end of the layer before."""

    qkv: Linears
    output: Linears
    up: Linears
    down: Linears
    norms: Norms
    """Two for each layer, and one for the end."""
    heads: Heads
    activation: int


class Embeddings(NamedTuple):
    """The tables that a token's id, type and position are looked up in. Those not in use are empty."""

    words: Array
    types: Array
    positions: Array
    rotations: Array
    word_scale: float = 1.0
    needs_norm: bool = True


class Activations(NamedTuple):
    """A batch's memory, which all threads share."""

    tokens: Array
    hidden: Array
    """The residual stream, in fp32."""
    queries: Array
    cache_like: Array
    read_tokens: Array
    output: Array
    """The final hidden state of each of `read_tokens`."""
    stages_done: Array
    """For each block of rows. Zero at the start."""


class Workspace(NamedTuple):
    """The memory for a block of rows."""

    operand: Operand
    product: Array
    attention: AttentionScratch


@kernel
def forward(
    embeddings: Embeddings, layers: Layers, batch: Activations, own: Workspace, common: Workspace, team: Team
) -> None:
    """Fills `batch.output`.

    Attention is the only step in which a token needs others. So the pass is a series of stages, each from
    one layer's attention to the next one's, whose blocks of rows are independent. The last stage takes only
    the tokens that are read.

    A thread claims whole blocks, and runs them in its `own` workspace. Where there are too few rows for
    that, the team runs each block together, in the `common` one.

    An encoder's block depends only on those that it shares a prompt with, so it waits for no others.
    """
    layer_count = len(layers.qkv.panels)
    for stage in range(layer_count + 1):
        is_last = stage == layer_count
        tokens, hidden = (batch.read_tokens, batch.output) if is_last else (batch.tokens, batch.hidden)
        is_together = len(tokens) < team.size * MIN_BLOCK_ROWS
        block_count, block_rows = _blocks(len(tokens), 1 if is_together else team.size)
        has_barrier = is_together or layers.heads.is_causal or stage >= layer_count - 1
        number = 0 if is_together else claim(team, stage)
        while number < block_count:
            # From the end, where a long causal prompt has its slowest rows.
            place = block_count - 1 - number
            block = slice(place * block_rows, (place + 1) * block_rows)
            if not (layers.heads.is_causal or is_last):
                _wait_for_prompts(tokens[block], stage, batch.stages_done, block_rows, team)
            workspace, block_team = (common, team) if is_together else (own, single_thread(team))
            _run_stage(stage, embeddings, layers, batch, tokens[block], hidden[block], workspace, block_team)
            increment(batch.stages_done, place)
            number = number + 1 if is_together else claim(team, stage)
        if has_barrier:
            barrier(team)


@kernel
def classify(
    rows: Array,
    dense: Linears,
    activation: int,
    output: Linears,
    operand: Operand,
    product: Array,
    team: Team,
) -> None:
    """An encoder's head, on one thread. Leaves the logits in `product`."""
    write_rows(rows, (0, len(rows)), operand)
    multiply(operand, len(rows), dense, 0, product, team)
    activate(product, (0, len(rows)), rows.shape[1], activation, False, operand)
    multiply(operand, len(rows), output, 0, product, team)


@subroutine
def _run_stage(
    stage: int,
    embeddings: Embeddings,
    layers: Layers,
    batch: Activations,
    tokens: Array,
    hidden: Array,
    workspace: Workspace,
    team: Team,
) -> None:
    """The rest of the layer before `stage`, from its attention on, and then the start of layer `stage`."""
    operand, product, scratch = workspace
    count, rows, last_stage = len(tokens), thread_range(team, len(tokens)), len(layers.qkv.panels)
    # BERT's norms apply to the residual stream itself, and Llama's only to what reads it.
    is_encoder = not layers.heads.is_causal

    if stage == 0:
        _embed(embeddings, tokens, rows, hidden, product)
    else:
        layer = stage - 1
        if stage == last_stage:
            _gather(batch.hidden, tokens, rows, hidden)
        if stage == last_stage and is_encoder:
            write_rows(hidden, rows, operand)
            _linear(operand, count, layers.qkv, layer, product, team)
            value_bias = layers.qkv.biases[layer, -layers.heads.key_count * layers.heads.size :]
            attend_to_states(product, tokens, rows, batch.hidden, layers.heads, value_bias, scratch, operand)
        else:
            cache = cache_layer(batch.cache_like, layer)
            attend(batch.queries, tokens, rows, layers.heads, cache, scratch, operand)
        _linear(operand, count, layers.output, layer, product, team)
        add_and_normalize(hidden, product, rows, layers.norms, 2 * layer + 1, is_encoder, operand)
        _linear(operand, count, layers.up, layer, product, team)
        width = layers.down.panels.shape[2] // LANES
        activate(product, rows, width, layers.activation, not is_encoder, operand)
        _linear(operand, count, layers.down, layer, product, team)

    if stage > 0 or embeddings.needs_norm:
        add_and_normalize(
            hidden, product, rows, layers.norms, 2 * stage, is_encoder or stage == last_stage, operand
        )
    else:
        write_rows(hidden, rows, operand)
    if stage < (last_stage - 1 if is_encoder else last_stage):
        _linear(operand, count, layers.qkv, stage, product, team)
        cache = cache_layer(batch.cache_like, stage)
        store_heads(product, tokens, rows, layers.heads, embeddings.rotations, batch.queries, cache)
    barrier(team)


@inline
def _wait_for_prompts(tokens: Array, stage: int, stages_done: Array, block_rows: int, team: Team) -> None:
    """Returns once the stages before `stage` are done for the whole of every prompt that `tokens` are in."""
    first_row = tokens[0]["row"] - tokens[0]["index"]
    last_row = tokens[-1]["row"] - tokens[-1]["index"] + tokens[-1]["length"] - 1
    for place in range(first_row // block_rows, last_row // block_rows + 1):
        wait_for_count(team, stages_done, place, stage)


@inline
def _linear(operand: Operand, rows: int, linears: Linears, layer: int, product: Array, team: Team) -> None:
    """A team shares the other steps by rows, and this one by columns."""
    barrier(team)
    multiply(operand, rows, linears, layer, product, team)
    barrier(team)


@inline
def _embed(
    embeddings: Embeddings, tokens: Array, rows: tuple[int, int], hidden: Array, update: Array
) -> None:
    for row in range(*rows):
        token = tokens[row]
        for column in range(0, hidden.shape[1], LANES):
            x = load(embeddings.words, (token["id"], column)) * embeddings.word_scale
            if len(embeddings.positions):
                x = x + load(embeddings.types, (token["type"], column))
                x = x + load(embeddings.positions, (token["position"], column))
            store(hidden, (row, column), x)
            store(update, (row, column), 0)


@inline
def _gather(source: Array, tokens: Array, rows: tuple[int, int], hidden: Array) -> None:
    for row in range(*rows):
        for column in range(0, hidden.shape[1], LANES):
            store(hidden, (row, column), load(source, (tokens[row]["row"], column)))


@inline
def _blocks(rows: int, threads: int) -> tuple[int, int]:
    """How many blocks there are, and their rows: whole tiles, and about as many for each thread."""
    count = threads * math.ceil(rows / (threads * MAX_BLOCK_ROWS))
    block_rows = TILE_ROWS * math.ceil(rows / (count * TILE_ROWS))
    return math.ceil(rows / block_rows), block_rows
