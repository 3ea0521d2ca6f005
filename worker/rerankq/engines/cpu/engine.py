"""The fused CPU engine: lays a batch out in memory, and has a team of threads run `forward` on it."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from rerankq.engines.architectures import has_token_types
from rerankq.engines.base import EngineSpec
from rerankq.engines.batch import Layout, count_within
from rerankq.engines.cpu import speeds
from rerankq.engines.cpu.attention import RUN_TOKENS, TOKEN, AttentionScratch
from rerankq.engines.cpu.buffers import Array, Buffers, row_width, zeros
from rerankq.engines.cpu.forward import MAX_BLOCK_ROWS, Activations, Workspace, forward
from rerankq.engines.cpu.kernels import write_rows
from rerankq.engines.cpu.llvm import LANES
from rerankq.engines.cpu.models import fuse
from rerankq.engines.cpu.products import Linears, empty_linears, multiply, new_operand, new_product, pack
from rerankq.engines.cpu.streams import CpuStreams
from rerankq.engines.cpu.team import CLAIMS, IS_ABANDONED, Team
from rerankq.engines.cpu.tiles import TILE_ROWS
from rerankq.engines.unpadded import Output, UnpaddedEngine, head_logits

T = TypeVar("T")


class FusedEngine(UnpaddedEngine):
    """Takes the model over. Its threads share a batch's tokens, so one prompt can keep them all busy."""

    def __init__(self, model: Any, spec: EngineSpec) -> None:
        self._precision = spec.precision
        self._suffix_type = spec.suffix_type if has_token_types(model.config, spec.suffix_type) else 0
        self._model = fuse(model, spec.precision)
        self._heads = self._model.layers.heads
        self.shares_prefixes = self._heads.is_causal
        # A language model's keys have outliers, and lose too much in bf16.
        is_bf16 = spec.precision != "fp32" and not self.shares_prefixes and speeds.is_bf16_attention_faster()
        self._cache_type = np.uint16 if is_bf16 else np.float32
        self._streams = CpuStreams()
        self._buffers = Buffers()
        self._workspaces = [self._new_workspace() for _ in range(self._streams.count)]
        self._running = threading.Lock()

    def close(self) -> None:
        self._streams.close()

    @torch.inference_mode()
    def run_layout(self, layout: Layout, token_ids: list[int] | None) -> list[Output]:
        with self._running:
            batch = self._lay_out(layout)
            embeddings = self._model.embeddings_for(batch.tokens)
            self._make_room_for_keys(int(batch.tokens["position"].max(initial=0)) + 1)
            output = batch.output[:, : self._model.layers.norms.width]

            @torch.inference_mode()
            def run(team: Team) -> Any:
                own, first = self._workspaces[team.member], self._workspaces[0]
                shared_operand = first.operand._replace(scratch=own.operand.scratch)
                common = Workspace(shared_operand, first.product, own.attention)
                forward(embeddings, self._model.layers, batch, own, common, team)
                # On a stream, since torch's other threads would spin on into the next pass.
                if team.member == 0:
                    return head_logits(torch.from_numpy(output), self._model.head, token_ids).tolist()
                return None

            logits = self._run_as_team(run)[0]
            if layout.wants_argmax:
                return list(map(Output, logits, self._argmax_tokens(batch.output)))
            return list(map(Output, logits))

    def _run_as_team(self, work: Callable[[Team], T]) -> list[T]:
        counters = np.zeros(CLAIMS + len(self._heads.windows) + 1, np.int64)

        def run_or_abandon(member: int) -> T:
            try:
                return work(Team(member, self._streams.count, counters))
            except BaseException:
                counters[IS_ABANDONED] = True
                raise

        try:
            return self._streams.map(run_or_abandon, range(self._streams.count))
        finally:
            counters[IS_ABANDONED] = True  # So that no member waits for one that was never started.

    def _lay_out(self, layout: Layout) -> Activations:
        heads, width = self._heads, self._model.layers.norms.weights.shape[1]
        tokens = np.zeros(layout.tokens, TOKEN)
        tokens["id"], tokens["position"] = layout.input_ids, layout.positions
        tokens["type"] = layout.in_suffix * self._suffix_type
        tokens["row"] = np.arange(layout.tokens)
        cache_like = (self._place_in_kv_caches if layout.kv_caches else self._place_in_buffer)(layout, tokens)
        query_rows = layout.tokens * (heads.query_count // heads.key_count) + TILE_ROWS
        return Activations(
            tokens=tokens,
            hidden=self._buffers.array("hidden", (layout.tokens, width)),
            queries=self._buffers.array(
                "queries", (heads.key_count, query_rows, heads.size), self._cache_type
            ),
            cache_like=cache_like,
            read_tokens=tokens[layout.read_rows],
            output=self._buffers.array("output", (len(layout.read_rows), width)),
        )

    def _place_in_buffer(self, layout: Layout, tokens: Array) -> Array:
        """Pages that last for one pass. Two layers take turns: a stage reads one, and writes the next."""
        starts, lengths, prefix_starts, prefix_lengths, _ = layout.segments.T
        page_counts = -(-lengths // LANES)
        pages = self._buffers.array("pages", self._cache_shape(page_counts.sum(), 2), self._cache_type)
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
                shape = self._cache_shape(-(-kv_cache.capacity // LANES), len(self._heads.windows))
                kv_cache.state["pages"] = zeros(shape, self._cache_type)
            caches.append(kv_cache.state["pages"])
        tokens["index"] = layout.positions
        tokens["length"] = (cached_lengths + lengths).repeat(lengths)
        tokens["pages"] = np.repeat([pages.ctypes.data for pages in caches], lengths)
        return caches[0]

    def _cache_shape(self, pages: int, layers: int) -> tuple[int, ...]:
        return pages, layers, self._heads.key_count, 2, self._heads.size * LANES

    def _new_workspace(self) -> Workspace:
        layers, heads = self._model.layers, self._heads
        linears = layers.qkv, layers.output, layers.up, layers.down
        queries = RUN_TOKENS * (heads.query_count // heads.key_count) + TILE_ROWS
        attention = AttentionScratch(
            starts=zeros((queries,), np.int64),
            ends=zeros((queries,), np.int64),
            context=zeros((heads.key_count, queries, heads.size)),
            totals=zeros((heads.key_count, queries)),
            scores=zeros((TILE_ROWS, 0)),
            weights=zeros((TILE_ROWS, 0), self._cache_type),
        )
        return Workspace(
            new_operand(
                MAX_BLOCK_ROWS, max(each.panels.shape[2] // LANES for each in linears), self._precision
            ),
            new_product(MAX_BLOCK_ROWS, max(each.biases.shape[1] for each in linears)),
            attention,
        )

    def _make_room_for_keys(self, count: int) -> None:
        # A prefix and a suffix may each end in a page that is not full.
        columns = row_width(count + 2 * LANES, self._cache_type)
        for member, workspace in enumerate(self._workspaces):
            if workspace.attention.weights.shape[1] < columns:
                attention = workspace.attention._replace(
                    scores=zeros((TILE_ROWS, row_width(columns, np.float32))),
                    weights=zeros((TILE_ROWS, columns), self._cache_type),
                )
                self._workspaces[member] = workspace._replace(attention=attention)

    def _argmax_tokens(self, rows: Array) -> list[int]:
        vocabulary, size = self._vocabulary, len(self._model.head.weight)
        operand = new_operand(len(rows), rows.shape[1], self._precision)
        logits = new_product(len(rows), vocabulary.biases.shape[1])
        write_rows(rows, (0, len(rows)), operand)
        self._run_as_team(functools.partial(multiply, operand, len(rows), vocabulary, 0, logits))
        return list(logits[: len(rows), :size].argmax(axis=1).tolist())

    @functools.cached_property
    def _vocabulary(self) -> Linears:
        """Packed on first use, since only generation reads the whole of it."""
        weight = self._model.head.weight
        linears = empty_linears(1, weight.shape, self._precision, self._model.layers.qkv.onednn)
        pack(linears, 0, weight)
        return linears
