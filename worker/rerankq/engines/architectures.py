"""The architectures that run packed: where each keeps its head, and what its last layer may skip."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.functional import pad

from rerankq.engines.attention import AttentionPlan


@dataclass(frozen=True)
class ScoreHead:
    """How a score is read from the body of a model that was prepared for packing."""

    layers: nn.ModuleList
    pool: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    """From the body's output, and the rows that are read, to one row for each prompt."""
    head: nn.Module
    """From [prompts, 1, hidden] to the labels' logits, or the vocabulary's."""
    first_position: int = 0


class _LastEncoderLayer(nn.Module):
    """An encoder's last layer, which computes only the rows that are read."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, hidden: torch.Tensor, *_: object, plan: AttentionPlan, **__: object) -> Any:
        attended = self.layer.attention.self(hidden, plan=plan)[0][:, plan.read_rows]
        return self.layer.feed_forward_chunk(self.layer.attention.output(attended, hidden[:, plan.read_rows]))


class _LastDecoderLayer(nn.Module):
    """A decoder's last layer, which after attention computes only the rows that are read."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer
        self.attention_type = getattr(layer, "attention_type", None)

    def forward(self, hidden: torch.Tensor, *, plan: AttentionPlan, **options: Any) -> Any:
        attended, _weights = self.layer.self_attn(self.layer.input_layernorm(hidden), plan=plan, **options)
        rows = hidden[:, plan.read_rows] + attended[:, plan.read_rows]
        return rows + self.layer.mlp(self.layer.post_attention_layernorm(rows))


def _already_pooled(hidden: torch.Tensor, read_rows: torch.Tensor) -> torch.Tensor:
    return hidden[: len(read_rows)]


def _first_token(hidden: torch.Tensor, read_rows: torch.Tensor) -> torch.Tensor:
    return hidden[read_rows]


def _mean(hidden: torch.Tensor, read_rows: torch.Tensor) -> torch.Tensor:
    bounds = pad(read_rows, (0, 1), value=len(hidden))
    return torch.segment_reduce(hidden.float(), "mean", offsets=bounds, unsafe=True)


def _encoder(model: Any) -> ScoreHead:
    # Only BERT itself has a pooler before its classifier.
    head = nn.Sequential(getattr(model.base_model, "pooler", None) or nn.Identity(), model.classifier)
    layers = model.base_model.encoder.layer
    model.base_model.pooler = None
    layers[-1] = _LastEncoderLayer(layers[-1])
    return ScoreHead(layers, _already_pooled, head, first_position(model.config))


def _modernbert(model: Any) -> ScoreHead:
    pool = _mean if model.config.classifier_pooling == "mean" else _first_token
    return ScoreHead(model.base_model.layers, pool, nn.Sequential(model.head, model.classifier))


def _modular(model: Any) -> ScoreHead:
    return ScoreHead(model.base_model.layers, _mean if model.pooling == "mean" else _first_token, model.head)


def _llama(model: Any) -> ScoreHead:
    layers = model.base_model.layers
    layers[-1] = _LastDecoderLayer(layers[-1])
    return ScoreHead(layers, _already_pooled, model.get_output_embeddings())


def first_position(config: Any) -> int:
    """RoBERTa and its relatives number positions from just past the padding token's id."""
    return config.pad_token_id + 1 if config.model_type in ("roberta", "xlm-roberta", "camembert") else 0


def architecture_of(model: Any) -> str:
    """Its class's name, unless it wraps another model and says so in `architecture`."""
    return str(getattr(model, "architecture", type(model).__name__))


def has_token_types(config: Any, suffix_type: int) -> bool:
    return getattr(config, "type_vocab_size", 0) > suffix_type > 0


def token_types(config: Any, in_suffix: torch.Tensor, suffix_type: int) -> dict[str, torch.Tensor]:
    return {"token_type_ids": in_suffix * suffix_type} if has_token_types(config, suffix_type) else {}


BERT_FAMILY = (
    "BertForSequenceClassification",
    "ElectraForSequenceClassification",
    "RobertaForSequenceClassification",
    "XLMRobertaForSequenceClassification",
)
LLAMA_FAMILY = (
    "GemmaForCausalLM",
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
)

# Each prepares a model in place, after which its stock forward pass no longer works.
PACKABLE: dict[str, Callable[[Any], ScoreHead]] = {
    **dict.fromkeys(BERT_FAMILY, _encoder),
    **dict.fromkeys(LLAMA_FAMILY, _llama),
    "ModernBertForSequenceClassification": _modernbert,
    "ModernBertModel": _modular,
}
