"""The architectures that run packed: where each keeps its head, and what its last layer may skip."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from rerankq.models.local.modular import ModularClassifier
from rerankq.models.local.packing import Plan


@dataclass(frozen=True)
class Readout:
    """How a score is read from the body of a model that was prepared for packing."""

    pool: Callable[[torch.Tensor, Plan], torch.Tensor]
    """From the body's output to one row for each prompt."""
    head: nn.Module
    """From [prompts, 1, hidden] to the labels' logits, or the vocabulary's."""
    first_position: int = 0


class _LastEncoderLayer(nn.Module):
    """After attention, computes only the rows that are read."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, hidden: torch.Tensor, *_: object, plan: Plan, **__: object) -> Any:
        attended, _weights = self.layer.attention.self(hidden, plan=plan)
        rows = self.layer.attention.output(attended[:, plan.read_rows], hidden[:, plan.read_rows])
        return self.layer.feed_forward_chunk(rows)


class _LastDecoderLayer(nn.Module):
    """After attention, computes only the rows that are read."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer
        self.attention_type = getattr(layer, "attention_type", None)

    def forward(self, hidden: torch.Tensor, *, plan: Plan, **options: Any) -> Any:
        attended, _weights = self.layer.self_attn(self.layer.input_layernorm(hidden), plan=plan, **options)
        rows = hidden[:, plan.read_rows] + attended[:, plan.read_rows]
        return rows + self.layer.mlp(self.layer.post_attention_layernorm(rows))


def _already_pooled(hidden: torch.Tensor, plan: Plan) -> torch.Tensor:
    return hidden[0]


def _first_token(hidden: torch.Tensor, plan: Plan) -> torch.Tensor:
    return hidden[0, plan.read_rows]


def _mean(hidden: torch.Tensor, plan: Plan) -> torch.Tensor:
    return torch.segment_reduce(hidden[0].float(), "mean", offsets=plan.query_bounds_on_device)


def _prune_encoder(model: Any) -> None:
    layers = model.base_model.encoder.layer
    layers[-1] = _LastEncoderLayer(layers[-1])


def _bert(model: Any) -> Readout:
    _prune_encoder(model)
    pooler, model.bert.pooler = model.bert.pooler, None
    return Readout(_already_pooled, nn.Sequential(pooler, model.classifier))


def _electra(model: Any) -> Readout:
    _prune_encoder(model)
    return Readout(_already_pooled, model.classifier)


def _roberta(model: Any) -> Readout:
    _prune_encoder(model)
    return Readout(_already_pooled, model.classifier, first_position(model.config))


def _modernbert(model: Any) -> Readout:
    pool = _mean if model.config.classifier_pooling == "mean" else _first_token
    return Readout(pool, nn.Sequential(model.head, model.classifier))


def _modular(model: Any) -> Readout:
    return Readout(_mean if model.pooling == "mean" else _first_token, model.head)


def _llama(model: Any) -> Readout:
    layers = model.base_model.layers
    layers[-1] = _LastDecoderLayer(layers[-1])
    return Readout(_already_pooled, model.get_output_embeddings())


def first_position(config: Any) -> int:
    """RoBERTa and its heirs number positions from just past the padding token's id."""
    return config.pad_token_id + 1 if config.model_type in ("roberta", "xlm-roberta", "camembert") else 0


def architecture_of(model: Any) -> str:
    return type(model.base_model if isinstance(model, ModularClassifier) else model).__name__


def token_types(config: Any, in_tail: torch.Tensor, tail_type: int) -> dict[str, torch.Tensor]:
    has_types = getattr(config, "type_vocab_size", 0) > tail_type > 0
    return {"token_type_ids": in_tail * tail_type} if has_types else {}


# Each prepares a model in place, after which its stock forward pass no longer works.
PACKABLE: dict[str, Callable[[Any], Readout]] = {
    "BertForSequenceClassification": _bert,
    "ElectraForSequenceClassification": _electra,
    "RobertaForSequenceClassification": _roberta,
    "XLMRobertaForSequenceClassification": _roberta,
    "ModernBertForSequenceClassification": _modernbert,
    "ModernBertModel": _modular,
    "GemmaForCausalLM": _llama,
    "LlamaForCausalLM": _llama,
    "MistralForCausalLM": _llama,
    "Qwen2ForCausalLM": _llama,
    "Qwen3ForCausalLM": _llama,
}
