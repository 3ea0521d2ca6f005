"""The fused CPU engine: lays a batch out in memory, and has a team of threads run `forward` on it."""

import functools
import threading
from typing import Any

import numpy as np
import torch

from rerankq.engines.architectures import has_token_types
from rerankq.engines.base import EngineSpec
from rerankq.engines.batch import Layout
from rerankq.engines.cpu import speeds
from rerankq.engines.cpu.arrays import Array
from rerankq.engines.cpu.forward import forward
from rerankq.engines.cpu.kernels import write_rows
from rerankq.engines.cpu.memory import PassMemory
from rerankq.engines.cpu.models import Decoder, fuse
from rerankq.engines.cpu.products import Linears, multiply, new_operand, new_product, packed_linear
from rerankq.engines.cpu.team import Team, TeamThreads
from rerankq.engines.unpadded import Output, UnpaddedEngine


class FusedEngine(UnpaddedEngine):
    """Takes the model over. Its threads share a batch's tokens, so one prompt can keep them all busy."""

    def __init__(self, model: Any, spec: EngineSpec) -> None:
        self._suffix_type = spec.suffix_type if has_token_types(model.config, spec.suffix_type) else 0
        self._method = speeds.fastest_method(spec.precision)
        self._model = fuse(model, self._method)
        self.shares_prefixes = isinstance(self._model, Decoder)
        # A language model's keys have outliers, and lose too much in bf16.
        is_bf16 = spec.precision != "fp32" and not self.shares_prefixes and speeds.is_bf16_attention_faster()
        cores = torch.get_num_threads()
        self._memory = PassMemory(self._model.layers, np.uint16 if is_bf16 else np.float32, cores)
        self._threads = TeamThreads(cores, queues=len(self._model.layers.qkv.panels) + 1)
        self._running = threading.Lock()

    def close(self) -> None:
        self._threads.close()

    def run_layout(self, layout: Layout, token_ids: list[int] | None) -> list[Output]:
        with self._running:
            batch = self._memory.lay_out(layout, self._suffix_type)
            embeddings = self._model.embeddings_for(batch.tokens)

            def run(team: Team) -> None:
                forward(embeddings, self._model.layers, batch, *self._memory.workspaces[team.member], team)

            self._threads.run(run)
            logits = self._model.logits(batch.output, token_ids).tolist()
            if layout.wants_argmax:
                return list(map(Output, logits, self._argmax_tokens(batch.output)))
            return list(map(Output, logits))

    def _argmax_tokens(self, rows: Array) -> list[int]:
        vocabulary, size = self._vocabulary
        operand, logits = new_operand(len(rows), vocabulary), new_product(len(rows), vocabulary)
        write_rows(rows, (0, len(rows)), operand)
        self._threads.run(functools.partial(multiply, operand, len(rows), vocabulary, 0, logits))
        return list(logits[: len(rows), :size].argmax(axis=1).tolist())

    @functools.cached_property
    def _vocabulary(self) -> tuple[Linears, int]:
        """With its size. Packed on first use, since only generation reads the whole of it."""
        assert isinstance(self._model, Decoder)
        return packed_linear(self._model.vocabulary, None, self._method), len(self._model.vocabulary)
