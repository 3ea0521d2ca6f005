"""The fused CPU engine: lays a batch out in reused memory, and has a team of threads run `forward` on it."""

import functools
import math
import threading
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from rerankq.engines.architectures import has_token_types
from rerankq.engines.batch import Layout, PromptOutput, UnpaddedEngine, count_within
from rerankq.engines.cpu.attention import RUN_TOKENS, AttentionScratch
from rerankq.engines.cpu.forward import MAX_BLOCK_ROWS, Activations, Layers, Workspace, forward
from rerankq.engines.cpu.jit import Array, row_width, zeros
from rerankq.engines.cpu.kernels import write_rows
from rerankq.engines.cpu.kv_cache import TOKEN
from rerankq.engines.cpu.llvm import LANES
from rerankq.engines.cpu.matmul import (
    Linears,
    fastest_method,
    is_bf16_attention_faster,
    multiply,
    new_operand,
    new_product,
    packed_linear,
)
from rerankq.engines.cpu.models import Decoder, fuse
from rerankq.engines.cpu.team import Team, TeamThreads
from rerankq.engines.cpu.tiles import TILE_ROWS
from rerankq.engines.spec import EngineSpec


class FusedEngine(UnpaddedEngine):
    """The fused engine. Its threads share a batch's tokens, so one prompt can keep them all busy."""

    def __init__(self, model: Any, spec: EngineSpec) -> None:
        self._suffix_type = spec.suffix_type if has_token_types(model.config, spec.suffix_type) else 0
        self._method = fastest_method(spec.precision)
        self._model = fuse(model, self._method)
        self.shares_prefixes = isinstance(self._model, Decoder)
        # A language model's keys have outliers, and lose too much in bf16.
        is_bf16 = spec.precision != "fp32" and not self.shares_prefixes and is_bf16_attention_faster()
        cores = torch.get_num_threads()
        self._memory = PassMemory(self._model.layers, np.uint16 if is_bf16 else np.float32, cores)
        self._threads = TeamThreads(cores, queues=len(self._model.layers.qkv.panels) + 1)
        self._running = threading.Lock()

    def close(self) -> None:
        self._threads.close()

    def run_layout(self, layout: Layout, token_ids: list[int] | None) -> list[PromptOutput]:
        with self._running:
            batch = self._memory.lay_out(layout, self._suffix_type)
            embeddings = self._model.embeddings_for(batch.tokens)

            def run(team: Team) -> None:
                forward(embeddings, self._model.layers, batch, *self._memory.workspaces[team.member], team)

            self._threads.run(run)
            logits = self._model.logits(batch.output, token_ids).tolist()
            if layout.wants_argmax:
                return list(map(PromptOutput, logits, self._argmax_tokens(batch.output)))
            return list(map(PromptOutput, logits))

    def _argmax_tokens(self, rows: Array) -> list[int]:
        vocabulary, size = self._vocabulary
        operand, logits = new_operand(len(rows), vocabulary), new_product(len(rows), vocabulary)
        write_rows(rows, (0, len(rows)), operand)
        self._threads.run(functools.partial(multiply, operand, len(rows), vocabulary, 0, logits))
        return list(logits[: len(rows), :size].argmax(axis=1).tolist())

    @functools.cached_property
    def _vocabulary(self) -> tuple[Linears, int]:
        """The packed output embeddings, and their number. Only generation needs them."""
        assert isinstance(self._model, Decoder)
        return packed_linear(self._model.vocabulary, None, self._method), len(self._model.vocabulary)


class PassMemory:
    """The memory of one forward pass at a time. It is reused, so it stops growing at the largest batch.

    `cache_type` is the type of the queries, the keys and the values.
    """

    def __init__(self, layers: Layers, cache_type: npt.DTypeLike, threads: int) -> None:
        self._layers, self._heads = layers, layers.heads
        self._group = layers.heads.query_count // layers.heads.key_count
        self._cache_type = cache_type
        self._threads = threads
        self._buffers: dict[str, Array] = {}
        self._max_keys = 0
        self.workspaces: list[tuple[Workspace, Workspace]] = []
        """For each thread: its own, and its view of the one that the team has in common."""

    def lay_out(self, layout: Layout, suffix_type: int) -> Activations:
        tokens = np.zeros(layout.tokens, TOKEN)
        tokens["id"], tokens["position"] = layout.input_ids, layout.positions
        tokens["type"] = layout.in_suffix * suffix_type
        tokens["row"] = np.arange(layout.tokens)
        if layout.kv_caches:
            cache_like = self._place_in_kv_caches(layout, tokens)
        else:
            cache_like = self._place_in_buffer(layout, tokens)
        self._make_workspaces(keys=int(layout.positions.max()) + 1)

        width, query_rows = self._layers.norms.weights.shape[1], layout.tokens * self._group + TILE_ROWS
        queries_shape = self._heads.key_count, query_rows, self._heads.size
        return Activations(
            tokens=tokens,
            hidden=self._buffer("hidden", (layout.tokens, width), np.float32),
            queries=self._buffer("queries", queries_shape, self._cache_type),
            cache_like=cache_like,
            read_tokens=tokens[layout.read_rows],
            output=self._buffer("output", (len(layout.read_rows), width), np.float32),
            stages_done=np.zeros(math.ceil(layout.tokens / TILE_ROWS), np.int64),
        )

    def _place_in_buffer(self, layout: Layout, tokens: Array) -> Array:
        """Pages that last for one pass. Two layers take turns: a stage reads one, and writes the next."""
        starts, lengths, prefix_starts, prefix_lengths, _ = layout.segments.T
        page_counts = (lengths + LANES - 1) // LANES
        pages = self._buffer("pages", self._cache_shape(int(page_counts.sum()), layers=2), self._cache_type)
        addresses = pages.ctypes.data + (page_counts.cumsum() - page_counts) * pages.strides[0]
        tokens["index"] = count_within(lengths)
        tokens["length"] = lengths.repeat(lengths)
        tokens["pages"] = addresses.repeat(lengths)
        tokens["prefix_length"] = prefix_lengths.repeat(lengths)
        tokens["prefix_pages"] = addresses[starts.searchsorted(prefix_starts)].repeat(lengths)
        return pages

    def _place_in_kv_caches(self, layout: Layout, tokens: Array) -> Array:
        """Each reply that is being generated keeps its own pages, for every layer."""
        _, lengths, _, cached_lengths, _ = layout.segments.T
        caches: list[Array] = []
        for kv_cache, length in zip(layout.kv_caches, lengths, strict=True):
            if kv_cache.tokens + length > kv_cache.capacity:
                raise IndexError("a reply has outgrown its KV cache")
            if "pages" not in kv_cache.state:
                shape = self._cache_shape(math.ceil(kv_cache.capacity / LANES), len(self._layers.qkv.panels))
                kv_cache.state["pages"] = zeros(shape, self._cache_type)
            caches.append(kv_cache.state["pages"])
        tokens["index"] = layout.positions
        tokens["length"] = (cached_lengths + lengths).repeat(lengths)
        tokens["pages"] = np.repeat([pages.ctypes.data for pages in caches], lengths)
        return caches[0]

    def _cache_shape(self, pages: int, layers: int) -> tuple[int, ...]:
        return pages, layers, self._heads.key_count, 2, self._heads.size * LANES

    def _buffer(self, name: str, shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
        """Its content is whatever was left there."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if name not in self._buffers or len(self._buffers[name]) < size:
            # With room to spare, so that it seldom grows again. Memory that is never touched costs nothing.
            self._buffers[name] = zeros((2 * size,), np.uint8)
        return np.ndarray(shape, dtype, self._buffers[name])

    def _make_workspaces(self, keys: int) -> None:
        """Allocates larger workspaces, if those that exist cannot attend to so many keys."""
        if keys <= self._max_keys:
            return
        self._max_keys = 2 * keys
        own = [self._new_workspace() for _ in range(self._threads)]
        operand, product, _ = own[0]
        self.workspaces = [
            (each, Workspace(operand._replace(scratch=each.operand.scratch), product, each.attention))
            for each in own
        ]

    def _new_workspace(self) -> Workspace:
        layers, heads = self._layers, self._heads
        queries = RUN_TOKENS * self._group + TILE_ROWS
        # A prefix and a suffix may each end in a page that is not full.
        columns = self._max_keys + 2 * LANES
        attention = AttentionScratch(
            starts=zeros((queries,), np.int64),
            ends=zeros((queries,), np.int64),
            context=zeros((heads.key_count, queries, heads.size)),
            totals=zeros((heads.key_count, queries)),
            scores=zeros((TILE_ROWS, row_width(columns, np.float32))),
            weights=zeros((TILE_ROWS, row_width(columns, self._cache_type)), self._cache_type),
            state=zeros((layers.norms.weights.shape[1],)),
        )
        linears = layers.qkv, layers.output, layers.up, layers.down
        return Workspace(
            new_operand(MAX_BLOCK_ROWS, *linears), new_product(MAX_BLOCK_ROWS, *linears), attention
        )
