"""Reads the weights of the BERT and Llama families into the form that `forward` runs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from rerankq.engines.architectures import BERT_FAMILY, LLAMA_FAMILY, classifier_head, first_position
from rerankq.engines.cpu import speeds
from rerankq.engines.cpu.attention import Heads
from rerankq.engines.cpu.buffers import Array, pad_to_lanes, round_up
from rerankq.engines.cpu.forward import Embeddings, Layers
from rerankq.engines.cpu.kernels import LOG2_E, Activation, Norms
from rerankq.engines.cpu.llvm import HAS_AVX2, LANES
from rerankq.engines.cpu.products import OPERAND_TYPES, Linears, empty_linears, pack

ACTIVATIONS = {
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
    "silu": Activation.SILU,
    "swish": Activation.SILU,
}
NO_WINDOW = 2**30
NO_TABLE, NO_TABLES = np.zeros((0, 0), np.float32), np.zeros((0, 0, 0), np.float32)

Arrange = Callable[[torch.Tensor], torch.Tensor]
"""Pads or reorders the first dimension of a weight."""


class Weights(NamedTuple):
    """Of one linear layer, which may stand for several that have the same input."""

    weight: torch.Tensor
    bias: torch.Tensor


class FusedModel(ABC):
    """A model as the fused engine runs it. Building one takes the layers out of the stock model."""

    layers: Layers
    head: Any
    """From [prompts, 1, hidden] to the labels' logits, or the vocabulary's."""

    @abstractmethod
    def embeddings_for(self, tokens: Array) -> Embeddings:
        """Raises `IndexError` for a token that is outside the tables, which the kernels would not notice."""


class Encoder(FusedModel):
    """BERT, RoBERTa, XLM-R and ELECTRA, as classifiers."""

    def __init__(self, model: Any, precision: str) -> None:
        config, body = model.config, model.base_model
        self.head = classifier_head(model).float()
        self._stock_embeddings, self._first_position = body.embeddings.float(), first_position(config)
        self._projection = getattr(body, "embeddings_project", None)
        tables = [
            getattr(body.embeddings, f"{name}_embeddings").weight
            for name in ("word", "token_type", "position")
        ]
        words, types, positions = (pad_to_lanes(table).numpy() for table in tables)
        self._embeddings = Embeddings(words, 1.0, types, positions[self._first_position :], NO_TABLES, True)

        stock_layers, size = body.encoder.layer, config.hidden_size // config.num_attention_heads
        by_head = _pad_heads(size)
        # With a projection, the embeddings come normalized, and the first norm here is not used.
        norms = [stock_layers[0].output.LayerNorm if self._projection else body.embeddings.LayerNorm]
        norms += [each.LayerNorm for layer in stock_layers for each in (layer.attention.output, layer.output)]

        def weights_of(layer: Any) -> list[Weights]:
            attention = layer.attention.self
            return [
                _joined((attention.query, by_head), (attention.key, by_head), (attention.value, by_head)),
                _after_heads(layer.attention.output.dense, by_head),
                _joined((layer.intermediate.dense, _pad)),
                _joined((layer.output.dense, _pad)),
            ]

        heads = Heads(
            query_count=config.num_attention_heads,
            key_count=config.num_attention_heads,
            size=round_up(size, LANES),
            scale=LOG2_E / math.sqrt(size),
            is_causal=False,
            windows=np.full(len(stock_layers), NO_WINDOW),
            norms=NO_TABLES,
            norm_epsilon=0.0,
            norm_width=size,
        )
        weights, biases = _table(norm.weight for norm in norms), _table(norm.bias for norm in norms)
        qkv, output, up, down = _pack_layers(stock_layers, weights_of, precision)
        self.layers = Layers(
            norms=Norms(
                weights, biases, float(config.layer_norm_eps), config.hidden_size, subtracts_mean=True
            ),
            qkv=qkv,
            heads=heads,
            output=output,
            up=up,
            activation=ACTIVATIONS[config.hidden_act].value,
            down=down,
            is_post_norm=True,
        )

    def embeddings_for(self, tokens: Array) -> Embeddings:
        tables = self._embeddings
        _check_bounds(tokens, id=tables.words, type=tables.types, position=tables.positions)
        if self._projection is None:
            return tables
        # A small ELECTRA widens its embeddings. The stock modules do that, and the batch becomes the table.
        ids, types, positions = (torch.tensor(tokens[field][None]) for field in ("id", "type", "position"))
        projected = self._projection.float()(
            self._stock_embeddings(ids, types, positions + self._first_position)
        )
        tokens["id"] = tokens["row"]
        return Embeddings(pad_to_lanes(projected[0]).numpy(), 1.0, NO_TABLE, NO_TABLE, NO_TABLES, False)


class Decoder(FusedModel):
    """Llama, Qwen2, Qwen3, Mistral and Gemma, as language models."""

    def __init__(self, model: Any, precision: str) -> None:
        config, body = model.config, model.base_model
        is_gemma = config.model_type == "gemma"
        self.head, self._rotary = model.get_output_embeddings(), body.rotary_emb
        words = pad_to_lanes(body.embed_tokens.float().weight).numpy()
        word_scale = math.sqrt(config.hidden_size) if is_gemma else 1.0
        self._embeddings = Embeddings(words, word_scale, NO_TABLE, NO_TABLE, NO_TABLES, True)

        stock_layers, size = body.layers, body.layers[0].self_attn.head_dim
        by_head = _pad_heads(size)
        norms = [
            each for layer in stock_layers for each in (layer.input_layernorm, layer.post_attention_layernorm)
        ]

        def in_pairs(weight: torch.Tensor) -> torch.Tensor:
            """RoPE turns each feature of a head's first half with one of its second. They become adjacent."""
            return by_head(weight.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2))

        def weights_of(layer: Any) -> list[Weights]:
            attention, mlp = layer.self_attn, layer.mlp
            return [
                _joined(
                    (attention.q_proj, in_pairs), (attention.k_proj, in_pairs), (attention.v_proj, by_head)
                ),
                _after_heads(attention.o_proj, by_head),
                _joined((mlp.gate_proj, _pad), (mlp.up_proj, _pad)),
                _joined((mlp.down_proj, _pad)),
            ]

        attentions = [layer.self_attn for layer in stock_layers]
        head_norms = NO_TABLES
        if hasattr(attentions[0], "q_norm"):
            head_norms = _table(
                torch.stack([in_pairs(each.q_norm.weight), in_pairs(each.k_norm.weight)])
                for each in attentions
            )
        heads = Heads(
            query_count=config.num_attention_heads,
            key_count=config.num_key_value_heads,
            size=round_up(size, LANES),
            scale=LOG2_E * attentions[0].scaling,
            is_causal=True,
            windows=np.array([_window(config, each) for each in attentions]),
            norms=head_norms,
            norm_epsilon=float(config.rms_norm_eps),
            norm_width=size,
        )
        del attentions  # They would keep the stock weights alive.
        weights = _table(norm.weight.float() + (1 if is_gemma else 0) for norm in [*norms, body.norm])
        qkv, output, up, down = _pack_layers(stock_layers, weights_of, precision)
        self.layers = Layers(
            norms=Norms(
                weights, 0 * weights, float(config.rms_norm_eps), config.hidden_size, subtracts_mean=False
            ),
            qkv=qkv,
            heads=heads,
            output=output,
            up=up,
            activation=ACTIVATIONS[config.hidden_act].value,
            down=down,
            is_post_norm=False,
        )

    def embeddings_for(self, tokens: Array) -> Embeddings:
        last_position = int(tokens["position"].max())
        if last_position >= len(self._embeddings.rotations):
            rotations = self._rotations(round_up(last_position + 1, 512))
            self._embeddings = self._embeddings._replace(rotations=rotations)
        _check_bounds(tokens, id=self._embeddings.words, position=self._embeddings.rotations)
        return self._embeddings

    def _rotations(self, positions: int) -> Array:
        # No further than the model's own context, past which some kinds of RoPE change their frequencies.
        positions = min(positions, self._rotary.config.max_position_embeddings)
        both = self._rotary(torch.zeros(()), torch.arange(positions)[None])
        cosines, sines = (each[0].chunk(2, dim=-1)[0] for each in both)
        pairs = [torch.stack([cosines, cosines], dim=-1), torch.stack([-sines, sines], dim=-1)]
        return pad_to_lanes(torch.stack(pairs, dim=1).flatten(2)).numpy()


def can_fuse(model: Any, precision: str) -> bool:
    config = model.config
    if precision not in OPERAND_TYPES or (precision == "int8" and not HAS_AVX2):
        return False
    if type(model).__name__ in BERT_FAMILY:
        has_usual_mask = not getattr(config, "is_decoder", False)
    elif type(model).__name__ in LLAMA_FAMILY:
        has_usual_mask = not getattr(config, "use_bidirectional_attention", False)
    else:
        return False
    return has_usual_mask and config.hidden_act in ACTIVATIONS


def fuse(model: Any, precision: str) -> FusedModel:
    return (Encoder if type(model).__name__ in BERT_FAMILY else Decoder)(model, precision)


def _pack_layers(
    stock_layers: nn.ModuleList, weights_of: Callable[[Any], list[Weights]], precision: str
) -> list[Linears]:
    count, onednn = len(stock_layers), speeds.microkernel(precision)
    stacks = [
        empty_linears(count, weight.shape, precision, onednn) for weight, _ in weights_of(stock_layers[0])
    ]
    for number in range(count):
        # Taken out, so that each stock layer is freed as soon as it is packed.
        for stack, weights in zip(stacks, weights_of(stock_layers.pop(0)), strict=True):
            pack(stack, number, *weights)
    return stacks


def _joined(*parts: tuple[nn.Linear, Arrange]) -> Weights:
    weight = torch.cat([arrange(stock.weight) for stock, arrange in parts])
    return Weights(weight, torch.cat([arrange(_bias_of(stock)) for stock, arrange in parts]))


def _after_heads(stock: nn.Linear, by_head: Arrange) -> Weights:
    return Weights(by_head(stock.weight.T).T, _bias_of(stock))


def _bias_of(stock: nn.Linear) -> torch.Tensor:
    return torch.zeros(stock.out_features) if stock.bias is None else stock.bias


def _pad(weight: torch.Tensor) -> torch.Tensor:
    return pad_to_lanes(weight, dim=0)


def _pad_heads(size: int) -> Arrange:
    if size % LANES == 0:
        return lambda weight: weight
    return lambda weight: pad_to_lanes(weight.unflatten(0, (-1, size)), dim=1).flatten(0, 1)


def _table(rows: Iterable[torch.Tensor]) -> Array:
    return pad_to_lanes(torch.stack(list(rows))).numpy()


def _window(config: Any, attention: Any) -> int:
    # Mistral has one window for all layers, and Qwen one for each.
    owner = config if config.model_type == "mistral" else attention
    return getattr(owner, "sliding_window", None) or NO_WINDOW


def _check_bounds(tokens: Array, **tables: Array) -> None:
    for field, table in tables.items():
        if tokens[field].min() < 0 or tokens[field].max() >= len(table):
            raise IndexError(f"a token's {field} is outside the model's table of {len(table)}")
