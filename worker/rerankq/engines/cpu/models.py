"""Reads the weights of the BERT and Llama families into the form that `forward` runs."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from rerankq.engines.architectures import BERT_FAMILY, LLAMA_FAMILY, first_position
from rerankq.engines.cpu.forward import Embeddings, Layers, classify
from rerankq.engines.cpu.jit import Array, pad_to_lanes, round_up
from rerankq.engines.cpu.kernels import LOG2_E, Activation, Norms
from rerankq.engines.cpu.kv_cache import Heads
from rerankq.engines.cpu.llvm import HAS_AVX2, LANES
from rerankq.engines.cpu.matmul import (
    OPERAND_TYPES,
    Method,
    empty_linears,
    new_operand,
    new_product,
    pack,
    packed_linear,
)
from rerankq.engines.cpu.team import ALONE

ACTIVATIONS = {
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
    "silu": Activation.SILU,
    "swish": Activation.SILU,
}
NO_WINDOW = 2**30
# What a model lacks is an empty array, not None, so that both families run the same compiled kernel.
EMPTY_2D, EMPTY_3D = np.zeros((0, 0), np.float32), np.zeros((0, 0, 0), np.float32)

Arrange = Callable[[torch.Tensor], torch.Tensor]
"""Pads or reorders the first dimension of a weight."""


class Weights(NamedTuple):
    """The weights of one linear layer, which may stand for several that have the same input."""

    weight: torch.Tensor
    bias: torch.Tensor


class FusedModel(ABC):
    """A model as the fused engine runs it. Building one takes the layers out of the stock model."""

    def __init__(
        self, stock_layers: nn.ModuleList, norms: Norms, heads: Heads, activation: str, method: Method
    ) -> None:
        shapes = [weight.shape for weight, _ in self.weights_of(stock_layers[0])]
        stacks = [empty_linears(len(stock_layers), shape, method) for shape in shapes]
        for number in range(len(stock_layers)):
            # Taken out, so that each stock layer is freed as soon as it is packed.
            for stack, weights in zip(stacks, self.weights_of(stock_layers.pop(0)), strict=True):
                pack(stack, number, *weights)
        qkv, output, up, down = stacks
        self.layers = Layers(qkv, output, up, down, norms, heads, ACTIVATIONS[activation].value)

    @abstractmethod
    def weights_of(self, layer: Any) -> list[Weights]:
        """A stock layer's qkv, output, up and down projections."""

    @abstractmethod
    def embeddings_for(self, tokens: Array) -> Embeddings:
        """Raises `IndexError` for a token that is outside the tables, which the kernels would not notice."""

    @abstractmethod
    def logits(self, rows: Array, token_ids: list[int] | None) -> Array:
        """The head, in fp32. It leaves torch's threads asleep, or they would spin on into the next pass."""


class Encoder(FusedModel):
    """BERT, RoBERTa, XLM-R and ELECTRA, as classifiers."""

    def __init__(self, model: Any, method: Method) -> None:
        config, body = model.config, model.base_model
        stock_layers, size = body.encoder.layer, config.hidden_size // config.num_attention_heads
        self._by_head = _pad_heads(size)
        self._read_embeddings(body, config)
        self._read_head(model)

        norms = [each.LayerNorm for layer in stock_layers for each in (layer.attention.output, layer.output)]
        # Projected embeddings come normalized, and leave the first place unused.
        norms.insert(0, norms[0] if self._projection else body.embeddings.LayerNorm)
        weights, biases = _table(norm.weight for norm in norms), _table(norm.bias for norm in norms)
        last = stock_layers[-1].attention.self
        heads = Heads(
            query_count=config.num_attention_heads,
            key_count=config.num_attention_heads,
            size=round_up(size, LANES),
            scale=LOG2_E * last.scaling,
            is_causal=False,
            windows=np.full(len(stock_layers), NO_WINDOW),
            norms=Norms(EMPTY_2D, EMPTY_2D, 0.0, size, is_layer_norm=False),
            last_weights=_table(self._by_head(each.weight) for each in (last.key, last.value)),
        )
        layer_norms = Norms(
            weights, biases, float(config.layer_norm_eps), config.hidden_size, is_layer_norm=True
        )
        super().__init__(stock_layers, layer_norms, heads, config.hidden_act, method)

    def _read_embeddings(self, body: Any, config: Any) -> None:
        # Copied out of the mapped file, in which each token that is new would wait for the disk.
        self._stock_embeddings = stock = copy.deepcopy(body.embeddings.float())
        self._projection = body.embeddings_project.float() if hasattr(body, "embeddings_project") else None
        tables = stock.word_embeddings, stock.token_type_embeddings, stock.position_embeddings
        words, types, positions = (pad_to_lanes(table.weight).numpy() for table in tables)
        self._embeddings = Embeddings(words, types, positions[first_position(config) :], EMPTY_3D)

    def _read_head(self, model: Any) -> None:
        if model.config.model_type == "bert":
            dense, output = model.base_model.pooler.dense, model.classifier
        else:
            dense, output = model.classifier.dense, model.classifier.out_proj
        self._head = [packed_linear(each.weight, each.bias, Method("fp32")) for each in (dense, output)]
        self._head_activation = Activation.GELU if model.config.model_type == "electra" else Activation.TANH
        self._labels = output.out_features

    def weights_of(self, layer: Any) -> list[Weights]:
        attention, by_head = layer.attention.self, self._by_head
        return [
            _joined((attention.query, by_head), (attention.key, by_head), (attention.value, by_head)),
            _after_heads(layer.attention.output.dense, by_head),
            _joined((layer.intermediate.dense, _pad)),
            _joined((layer.output.dense, _pad)),
        ]

    def embeddings_for(self, tokens: Array) -> Embeddings:
        tables = self._embeddings
        _check_bounds(tokens, id=tables.words, type=tables.types, position=tables.positions)
        if self._projection is None:
            return tables
        # A small ELECTRA widens its embeddings. The stock modules do that, and the batch becomes the table.
        inputs = (torch.tensor(tokens[field][None]) for field in ("id", "type", "position"))
        projected = pad_to_lanes(self._projection(self._stock_embeddings(*inputs))[0]).numpy()
        tokens["id"] = tokens["row"]
        return Embeddings(projected, EMPTY_2D, EMPTY_2D, EMPTY_3D, needs_norm=False)

    def logits(self, rows: Array, token_ids: list[int] | None) -> Array:
        dense, output = self._head
        operand, product = new_operand(len(rows), dense), new_product(len(rows), dense)
        classify(rows, dense, self._head_activation.value, output, operand, product, ALONE)
        return product[: len(rows), : self._labels]


class Decoder(FusedModel):
    """Llama, Qwen2, Qwen3, Mistral and Gemma, as language models."""

    def __init__(self, model: Any, method: Method) -> None:
        config, body = model.config, model.base_model
        is_gemma, epsilon = config.model_type == "gemma", float(config.rms_norm_eps)
        words = pad_to_lanes(body.embed_tokens.float().weight).numpy()
        word_scale = math.sqrt(config.hidden_size) if is_gemma else 1.0
        self._embeddings = Embeddings(words, EMPTY_2D, EMPTY_2D, EMPTY_3D, word_scale)
        self._rotary = body.rotary_emb
        self.vocabulary: torch.Tensor = model.get_output_embeddings().weight

        self._size = body.layers[0].self_attn.head_dim
        self._by_head = _pad_heads(self._size)
        heads = Heads(
            query_count=config.num_attention_heads,
            key_count=config.num_key_value_heads,
            size=round_up(self._size, LANES),
            scale=LOG2_E * body.layers[0].self_attn.scaling,
            is_causal=True,
            windows=np.array([_window(config, layer.self_attn) for layer in body.layers]),
            norms=Norms(self._head_norms(body.layers), EMPTY_2D, epsilon, self._size, is_layer_norm=False),
            last_weights=EMPTY_3D,
        )
        norms = [
            each for layer in body.layers for each in (layer.input_layernorm, layer.post_attention_layernorm)
        ]
        weights = _table(norm.weight.float() + (1 if is_gemma else 0) for norm in [*norms, body.norm])
        rms_norms = Norms(weights, np.zeros_like(weights), epsilon, config.hidden_size, is_layer_norm=False)
        super().__init__(body.layers, rms_norms, heads, config.hidden_act, method)

    def _head_norms(self, stock_layers: Any) -> Array:
        if not hasattr(stock_layers[0].self_attn, "q_norm"):
            return EMPTY_2D
        norms = [each for layer in stock_layers for each in (layer.self_attn.q_norm, layer.self_attn.k_norm)]
        return _table(self._for_rope(norm.weight) for norm in norms)

    def _for_rope(self, weight: torch.Tensor) -> torch.Tensor:
        """RoPE turns each feature of a head's first half with one of its second. They become adjacent."""
        return self._by_head(weight.unflatten(0, (-1, 2, self._size // 2)).transpose(1, 2).flatten(0, 2))

    def weights_of(self, layer: Any) -> list[Weights]:
        attention, mlp, for_rope = layer.self_attn, layer.mlp, self._for_rope
        return [
            _joined(
                (attention.q_proj, for_rope), (attention.k_proj, for_rope), (attention.v_proj, self._by_head)
            ),
            _after_heads(attention.o_proj, self._by_head),
            _joined((mlp.gate_proj, _pad), (mlp.up_proj, _pad)),
            _joined((mlp.down_proj, _pad)),
        ]

    def embeddings_for(self, tokens: Array) -> Embeddings:
        needed = int(tokens["position"].max()) + 1
        if needed > len(self._embeddings.rotations):
            self._embeddings = self._embeddings._replace(rotations=self._rotations(2 * needed))
        _check_bounds(tokens, id=self._embeddings.words, position=self._embeddings.rotations)
        return self._embeddings

    def _rotations(self, positions: int) -> Array:
        # No further than the model's own context, past which some kinds of RoPE change their frequencies.
        positions = min(positions, self._rotary.config.max_position_embeddings)
        both = self._rotary(torch.zeros(()), torch.arange(positions)[None])
        cosines, sines = (each[0].chunk(2, dim=-1)[0] for each in both)
        pairs = [torch.stack([cosines, cosines], dim=-1), torch.stack([-sines, sines], dim=-1)]
        return pad_to_lanes(torch.stack(pairs, dim=1).flatten(2)).numpy()

    def logits(self, rows: Array, token_ids: list[int] | None) -> Array:
        wanted = pad_to_lanes(self.vocabulary[token_ids or []]).numpy()
        logits: Array = np.einsum("pw,tw->pt", rows, wanted)
        return logits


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


def fuse(model: Any, method: Method) -> FusedModel:
    return Encoder(model, method) if type(model).__name__ in BERT_FAMILY else Decoder(model, method)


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
