"""The two ways to run a batch: packed, which is fast, and padded, which is the stock forward pass."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from rerankq.models.architectures import PACKABLE
from rerankq.models.attention import PACKED_ATTENTION
from rerankq.models.packing import pack
from rerankq.models.prompts import token_ids
from rerankq.scheduling.jobs import Prompt

# The padded engine starts a new pass rather than pad a prompt by more than this share.
MAX_PADDING = 0.25


@dataclass(frozen=True)
class Network:
    """A stock model, and what an engine must know to feed and read it."""

    model: Any
    tail_type: int
    answer_ids: list[int] | None
    """The tokens for no and for yes, in that order. None for a classifier."""

    @property
    def is_causal(self) -> bool:
        return self.answer_ids is not None

    @property
    def is_packable(self) -> bool:
        return type(self.model).__name__ in PACKABLE

    def token_types(self, in_tail: torch.Tensor) -> dict[str, torch.Tensor]:
        has_types = getattr(self.model.config, "type_vocab_size", 0) > self.tail_type > 0
        return {"token_type_ids": in_tail * self.tail_type} if has_types else {}


def _scores(logits: torch.Tensor) -> list[float]:
    """The one label's logit, or the second's minus the first's."""
    logits = logits.flatten(1).float()
    return (logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]).tolist()


class PackedEngine:
    """Takes the model over: its stock forward pass no longer works afterwards."""

    def __init__(self, network: Network) -> None:
        self.shares_heads = network.is_causal
        self._network = network
        network.model.set_attn_implementation(PACKED_ATTENTION)
        self._readout = PACKABLE[type(network.model).__name__](network.model)
        head = self._readout.head
        # In half precision, good candidates' logits would round to the same value.
        self._head = (_only_rows(head, network.answer_ids) if network.answer_ids else head).float()

    @torch.inference_mode()
    def run(self, prompts: Sequence[Prompt]) -> list[float]:
        model = self._network.model
        batch = pack(prompts, causal=self._network.is_causal, device=model.device)
        hidden = model.base_model(
            input_ids=batch.input_ids,
            position_ids=batch.positions + self._readout.first_position,
            use_cache=False,
            plan=batch.plan,
            **self._network.token_types(batch.in_tail),
        ).last_hidden_state
        return _scores(self._head(self._readout.pool(hidden, batch.plan).float()[:, None]))


def _only_rows(vocabulary_head: Any, token_ids: list[int]) -> nn.Linear:
    head = nn.Linear(vocabulary_head.in_features, len(token_ids), bias=False)
    head.weight = nn.Parameter(vocabulary_head.weight[token_ids].detach(), requires_grad=False)
    return head


class PaddedEngine:
    """Runs any architecture, in passes of prompts of similar length."""

    shares_heads = False

    def __init__(self, network: Network) -> None:
        self._network = network
        self._keeps_some_logits = "logits_to_keep" in inspect.signature(network.model.forward).parameters

    def run(self, prompts: Sequence[Prompt]) -> list[float]:
        lengths = [prompt.head_tokens + prompt.tail_tokens for prompt in prompts]
        groups: list[list[int]] = []
        for index in sorted(range(len(prompts)), key=lambda index: -lengths[index]):
            if not groups or lengths[index] < (1 - MAX_PADDING) * lengths[groups[-1][0]]:
                groups.append([])
            groups[-1].append(index)
        scores: dict[int, float] = {}
        for group in groups:
            scores.update(zip(group, self._forward([prompts[index] for index in group]), strict=True))
        return [scores[index] for index in range(len(prompts))]

    @torch.inference_mode()
    def _forward(self, prompts: list[Prompt]) -> list[float]:
        model = self._network.model
        rows = [torch.tensor(token_ids(prompt), device=model.device) for prompt in prompts]
        input_ids = pad_sequence(rows, batch_first=True, padding_value=model.config.pad_token_id or 0)
        lengths = input_ids.new_tensor([len(row) for row in rows])
        columns = torch.arange(input_ids.shape[1], device=model.device)
        inputs = {"input_ids": input_ids, "attention_mask": (columns < lengths[:, None]).long()}
        if not self._network.is_causal:
            in_tail = columns >= input_ids.new_tensor([prompt.head_tokens for prompt in prompts])[:, None]
            return _scores(model(**inputs, **self._network.token_types(in_tail.long())).logits)

        # Logits for every position would not fit in memory.
        last, each = lengths - 1, torch.arange(len(rows), device=model.device)
        if self._keeps_some_logits:
            inputs["logits_to_keep"], last = last.unique(return_inverse=True)
        return _scores(model(**inputs, use_cache=False).logits[each, last][:, self._network.answer_ids])
