"""The packed engine: a stock model's own layers, run on a batch as one row of tokens with no padding."""

import contextlib
import threading
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch.nn.functional import linear

from rerankq.engines import attention
from rerankq.engines.architectures import PACKABLE, architecture_of, token_types
from rerankq.engines.attention import AttentionPlan, BatchShape, PackedBatch
from rerankq.engines.batch import Layout, PromptOutput, Segment, UnpaddedEngine
from rerankq.engines.cuda.graphs import CudaGraphs, compile_for_recording, download, upload
from rerankq.engines.parity import disagreement
from rerankq.engines.spec import EngineSpec
from rerankq.logs import log
from rerankq.scheduler.types import Prompt


class PackedEngine(UnpaddedEngine):
    """The packed engine, which threads may share. The model's stock forward pass stops working."""

    def __init__(self, model: Any, spec: EngineSpec) -> None:
        self.model = model
        self.shares_prefixes = spec.kind == "causal"
        self.graphs: CudaGraphs | None = None
        self.has_kernel = attention.has_kernel(model.device, model.base_model.dtype)
        if self.has_kernel:
            import_module("rerankq.engines.cuda.kernels")  # Triton comes only with torch for GPUs.
        self._device: torch.device = model.device
        self._spec = spec
        self._launching = threading.Lock()
        model.base_model.set_attn_implementation(attention.PACKED_ATTENTION)
        self._head = PACKABLE[architecture_of(model)](model)
        if not self.shares_prefixes:
            # In half precision, good candidates' logits would round to the same value.
            self._head.head.float()

    @torch.inference_mode()
    def record_graphs(self, max_tokens: int) -> None:
        compile_for_recording(self._head.layers)
        # Models of one architecture share a limit, which two of them could use up.
        with torch._dynamo.config.patch(recompile_limit=64):
            self.graphs = CudaGraphs(self._forward, self._device, max_tokens)

    def warm_up(self, probes: list[Prompt], batch_tokens: int) -> None:
        """Records CUDA graphs, and keeps them only if they agree with the passes that they replace."""
        if not (self._spec.compile and self.has_kernel):
            return
        log.info("compiling, and recording CUDA graphs", batch_tokens=batch_tokens)

        expected = self.run(probes[:1]) + self.run(probes)
        try:
            self.record_graphs(batch_tokens)
            cause = disagreement(self.run(probes[:1]) + self.run(probes), expected, self._spec.precision)
        except Exception as error:
            cause = repr(error)
        if cause:
            self.graphs = None
            log.error("the CUDA graphs do not work, so slower passes are used", cause=cause)

    @torch.inference_mode()
    def run_layout(self, layout: Layout, token_ids: list[int] | None) -> list[PromptOutput]:
        head: Any = self._head.head
        with self._launch_lock():
            rows = self._rows(layout)
            logits = download(self._logits(rows, token_ids))
            argmax_tokens = None
            if layout.wants_argmax:
                argmax_tokens = download(linear(rows.to(head.weight.dtype), head.weight).argmax(-1))
        if argmax_tokens:
            return list(map(PromptOutput, logits(), argmax_tokens()))
        return list(map(PromptOutput, logits()))

    def _logits(self, rows: torch.Tensor, token_ids: list[int] | None) -> Any:
        """A classifier's labels, or only the wanted tokens of a language model's vocabulary, in fp32."""
        head: Any = self._head.head
        if token_ids is None:
            return head(rows[:, None]).flatten(1)
        return linear(rows, head.weight[upload(np.array(token_ids), self._device)].float())

    def _rows(self, layout: Layout) -> torch.Tensor:
        """What the head reads: a row for each prompt."""
        hidden, plan = (self.graphs and self.graphs.run(layout)) or self._run_eagerly(layout)
        prompts = len(layout.read_rows)
        return self._head.pool(hidden[0, : layout.tokens], plan.read_rows[:prompts]).float()

    def _run_eagerly(self, layout: Layout) -> tuple[torch.Tensor, AttentionPlan]:
        shape = BatchShape.of(layout)
        batch = shape.view(upload(shape.flatten(layout), self._device))
        batch.plan.segments = None if self.has_kernel else list(map(Segment._make, layout.segments.tolist()))
        batch.plan.kv_caches, batch.plan.step_lengths = layout.kv_caches, layout.segments[:, 1].tolist()
        return self._forward(batch), batch.plan

    def _forward(self, batch: PackedBatch) -> Any:
        return self.model.base_model(
            input_ids=batch.input_ids,
            position_ids=batch.positions + self._head.first_position,
            use_cache=False,
            plan=batch.plan,
            **token_types(self.model.config, batch.in_suffix, self._spec.suffix_type),
        ).last_hidden_state

    @contextlib.contextmanager
    def _launch_lock(self) -> Iterator[None]:
        """Lets one thread at a time queue work on a GPU. It waits for the result after releasing this."""
        if self._device.type == "cuda":
            with self._launching, torch.cuda.device(self._device):
                yield
        else:
            yield
