"""The fast engine: a batch runs as one row of tokens, with no padding."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch.nn.functional import linear

from rerankq.engines import attention
from rerankq.engines.architectures import PACKABLE, architecture_of, token_types
from rerankq.engines.batch import (
    Layout,
    Segment,
    pack_continuations,
    pack_whole,
    pack_with_shared_prefixes,
)
from rerankq.engines.cuda.graphs import Graphs, compile_for_recording
from rerankq.engines.cuda.transfers import download, upload
from rerankq.engines.plans import Packed, Plan, Shape
from rerankq.scheduling.engine import Prompt


class PackedEngine:
    """Takes the model over: its stock forward pass no longer works afterwards. Threads may share it."""

    def __init__(self, model: Any, kind: str, suffix_type: int) -> None:
        self.model = model
        self.shares_prefixes = kind == "causal"
        self.graphs: Graphs | None = None
        self.has_kernel = attention.has_kernel(model.device, model.base_model.dtype)
        if self.has_kernel:
            import_module("rerankq.engines.cuda.kernels")  # Triton comes only with torch for GPUs.
        self._device: torch.device = model.device
        self._suffix_type = suffix_type
        self._launching = threading.Lock()
        model.base_model.set_attn_implementation(attention.PACKED_ATTENTION)
        self._readout = PACKABLE[architecture_of(model)](model)
        self.layers = self._readout.layers
        if not self.shares_prefixes:
            # In half precision, good candidates' logits would round to the same value.
            self._readout.head.float()

    @torch.inference_mode()
    def record_graphs(self, max_tokens: int) -> None:
        compile_for_recording(self.layers)
        # Models of one architecture share a limit, which two of them could use up.
        with torch._dynamo.config.patch(recompile_limit=64):
            self.graphs = Graphs(self._forward, self._device, max_tokens)

    @torch.inference_mode()
    def run(self, prompts: Sequence[Prompt]) -> list[list[float]]:
        if not self.shares_prefixes:
            return self._labels(pack_whole(prompts))
        single = [prompt for prompt in prompts if prompt.kv_cache is None]
        steps = [prompt for prompt in prompts if prompt.kv_cache is not None]
        of_single = iter(self._answers(pack_with_shared_prefixes(single), single) if single else ())
        of_steps = iter(self._answers(pack_continuations(steps), steps) if steps else ())
        return [next(of_single if prompt.kv_cache is None else of_steps) for prompt in prompts]

    def _labels(self, layout: Layout) -> list[list[float]]:
        with self._turn():
            logits = download(self._readout.head(self._rows(layout)[:, None]).flatten(1))
        return list(logits())

    def _answers(self, layout: Layout, prompts: Sequence[Prompt]) -> list[list[float]]:
        """Computes only the answer tokens' logits, in fp32."""
        wanted = sorted({id_ for prompt in prompts for id_ in prompt.reading.answer_ids})
        vocabulary: Any = self._readout.head.weight
        with self._turn():
            rows = self._rows(layout)
            logits = download(linear(rows, vocabulary[upload(np.array(wanted), self._device)].float()))
            if layout.kv_caches:
                argmax_tokens = download(linear(rows.to(vocabulary.dtype), vocabulary).argmax(-1))
        by_id = [dict(zip(wanted, row, strict=True)) for row in logits()]
        if layout.kv_caches:
            # Last, so that a pass that fails can be run again.
            for kv_cache, step, argmax_token in zip(layout.kv_caches, prompts, argmax_tokens(), strict=True):
                kv_cache.advance(step, argmax_token)
        return [
            [row[id_] for id_ in prompt.reading.answer_ids]
            for row, prompt in zip(by_id, prompts, strict=True)
        ]

    def _rows(self, layout: Layout) -> torch.Tensor:
        """What the head reads: a row for each prompt."""
        hidden, plan = (self.graphs and self.graphs.run(layout)) or self._run_eagerly(layout)
        prompts = len(layout.read_rows)
        return self._readout.pool(hidden[0, : layout.tokens], plan.read_rows[:prompts]).float()

    def _run_eagerly(self, layout: Layout) -> tuple[torch.Tensor, Plan]:
        shape = Shape.of(layout)
        batch = shape.view(upload(shape.flatten(layout), self._device))
        batch.plan.segments = None if self.has_kernel else list(map(Segment._make, layout.segments.tolist()))
        batch.plan.kv_caches, batch.plan.step_lengths = layout.kv_caches, layout.segments[:, 1].tolist()
        return self._forward(batch), batch.plan

    def _forward(self, batch: Packed) -> Any:
        return self.model.base_model(
            input_ids=batch.input_ids,
            position_ids=batch.positions + self._readout.first_position,
            use_cache=False,
            plan=batch.plan,
            **token_types(self.model.config, batch.in_suffix, self._suffix_type),
        ).last_hidden_state

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """One thread at a time queues work on a GPU. It waits for the result after its turn."""
        if self._device.type == "cuda":
            with self._launching, torch.cuda.device(self._device):
                yield
        else:
            yield
