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
from rerankq.engines.base import EngineSpec
from rerankq.engines.batch import Layout, Segment
from rerankq.engines.cuda.graphs import Graphs, compile_for_recording
from rerankq.engines.cuda.transfers import download, upload
from rerankq.engines.parity import disagreement
from rerankq.engines.plans import Packed, Plan, Shape
from rerankq.engines.unpadded import Output, UnpaddedEngine
from rerankq.logs import log
from rerankq.scheduling.engine import Prompt


class PackedEngine(UnpaddedEngine):
    """Takes the model over: its stock forward pass no longer works afterwards. Threads may share it."""

    def __init__(self, model: Any, spec: EngineSpec) -> None:
        self.model = model
        self.shares_prefixes = spec.kind == "causal"
        self.graphs: Graphs | None = None
        self.has_kernel = attention.has_kernel(model.device, model.base_model.dtype)
        if self.has_kernel:
            import_module("rerankq.engines.cuda.kernels")  # Triton comes only with torch for GPUs.
        self._device: torch.device = model.device
        self._spec = spec
        self._launching = threading.Lock()
        model.base_model.set_attn_implementation(attention.PACKED_ATTENTION)
        self._readout = PACKABLE[architecture_of(model)](model)
        if not self.shares_prefixes:
            # In half precision, good candidates' logits would round to the same value.
            self._readout.head.float()

    @torch.inference_mode()
    def record_graphs(self, max_tokens: int) -> None:
        compile_for_recording(self._readout.layers)
        # Models of one architecture share a limit, which two of them could use up.
        with torch._dynamo.config.patch(recompile_limit=64):
            self.graphs = Graphs(self._forward, self._device, max_tokens)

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
    def run_layout(self, layout: Layout, token_ids: list[int] | None) -> list[Output]:
        head: Any = self._readout.head
        with self._turn():
            rows = self._rows(layout)
            logits = download(self._logits(rows, token_ids))
            argmax_tokens = None
            if layout.wants_argmax:
                argmax_tokens = download(linear(rows.to(head.weight.dtype), head.weight).argmax(-1))
        return list(map(Output, logits(), argmax_tokens()) if argmax_tokens else map(Output, logits()))

    def _logits(self, rows: torch.Tensor, token_ids: list[int] | None) -> Any:
        """A classifier's labels, or only the wanted tokens of a language model's vocabulary, in fp32."""
        head: Any = self._readout.head
        if token_ids is None:
            return head(rows[:, None]).flatten(1)
        return linear(rows, head.weight[upload(np.array(token_ids), self._device)].float())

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
            **token_types(self.model.config, batch.in_suffix, self._spec.suffix_type),
        ).last_hidden_state

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """One thread at a time queues work on a GPU. It waits for the result after its turn."""
        if self._device.type == "cuda":
            with self._launching, torch.cuda.device(self._device):
                yield
        else:
            yield
