"""The fast engine: a batch runs as one row of tokens, with no padding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import linear

from rerankq.models.local.architectures import PACKABLE, architecture_of, token_types
from rerankq.models.local.attention import PACKED_ATTENTION
from rerankq.models.local.packing import Packed, pack_continuations, pack_whole, pack_with_shared_heads
from rerankq.scheduling.jobs import Prompt


class PackedEngine:
    """Takes the model over: its stock forward pass no longer works afterwards."""

    def __init__(self, model: Any, kind: str, tail_type: int) -> None:
        self.model = model
        self.shares_heads = kind == "causal"
        self._tail_type = tail_type
        model.base_model.set_attn_implementation(PACKED_ATTENTION)
        self._readout = PACKABLE[architecture_of(model)](model)
        if not self.shares_heads:
            # In half precision, good candidates' logits would round to the same value.
            self._readout.head.float()

    @torch.inference_mode()
    def run(self, prompts: Sequence[Prompt]) -> list[list[float]]:
        device = self.model.device
        if not self.shares_heads:
            logits: list[list[float]] = (
                self._readout.head(self._rows(pack_whole(prompts, device))[:, None]).flatten(1).tolist()
            )
            return logits
        single = [prompt for prompt in prompts if prompt.memory is None]
        steps = [prompt for prompt in prompts if prompt.memory is not None]
        of_single = iter(
            self._answers(self._rows(pack_with_shared_heads(single, device)), single) if single else ()
        )
        of_steps = iter(self._continue(steps) if steps else ())
        return [next(of_single if prompt.memory is None else of_steps) for prompt in prompts]

    def _rows(self, batch: Packed) -> torch.Tensor:
        hidden = self.model.base_model(
            input_ids=batch.input_ids,
            position_ids=batch.positions + self._readout.first_position,
            use_cache=False,
            plan=batch.plan,
            **token_types(self.model.config, batch.in_tail, self._tail_type),
        ).last_hidden_state
        return self._readout.pool(hidden, batch.plan).float()

    def _answers(self, rows: torch.Tensor, prompts: Sequence[Prompt]) -> list[list[float]]:
        """Computes only the answer tokens' logits, in fp32."""
        wanted = sorted({id_ for prompt in prompts for id_ in prompt.reading.answer_ids})
        vocabulary: Any = self._readout.head.weight
        logits = [
            dict(zip(wanted, row, strict=True)) for row in linear(rows, vocabulary[wanted].float()).tolist()
        ]
        return [
            [row[id_] for id_ in prompt.reading.answer_ids]
            for row, prompt in zip(logits, prompts, strict=True)
        ]

    def _continue(self, steps: Sequence[Prompt]) -> list[list[float]]:
        rows = self._rows(pack_continuations(steps, self.model.device))
        favourites = self._readout.head(rows.to(self.model.dtype)).argmax(-1).tolist()
        answers = self._answers(rows, steps)
        # Last, so that a pass that fails can be run again.
        for step, favourite in zip(steps, favourites, strict=True):
            if step.memory:
                step.memory.advance(step, favourite)
        return answers
