"""A plain encoder followed by sentence-transformers modules, as in the ettin rerankers."""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import orjson
import torch
from safetensors.torch import load_file
from torch import nn

from rerankq.errors import ModelError

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "Identity": nn.Identity,
    "GELU": nn.GELU,
    "ReLU": nn.ReLU,
    "Tanh": nn.Tanh,
}

Fetch = Callable[[str], Path]


class ModularClassifier(nn.Module):
    """Looks to the engines like any other classifier."""

    def __init__(self, encoder: Any, modules: list[dict[str, str]], fetch: Fetch) -> None:
        super().__init__()
        self.base_model, self.config = encoder, encoder.config
        pooling, *layers = modules[1:]
        self.pooling = _pooling_mode(_settings(pooling, fetch))
        self.head = nn.Sequential(*(_layer(module, fetch) for module in layers))
        widths = [layer.out_features for layer in self.head.modules() if isinstance(layer, nn.Linear)]
        if widths[-1:] != [1]:
            raise ModelError("its modules give an embedding, not a score: it is not a reranker")

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, attention_mask: torch.Tensor, **inputs: torch.Tensor) -> SimpleNamespace:
        hidden = self.base_model(attention_mask=attention_mask, **inputs).last_hidden_state.float()
        mask = attention_mask[..., None]
        pooled = hidden[:, 0] if self.pooling == "cls" else (hidden * mask).sum(1) / mask.sum(1)
        return SimpleNamespace(logits=self.head(pooled))


def kind_of(module: dict[str, str]) -> str:
    return module["type"].rpartition(".")[2]


def _settings(module: dict[str, str], fetch: Fetch) -> Any:
    return orjson.loads(fetch(f"{module['path']}/config.json").read_bytes())


def _pooling_mode(settings: dict[str, Any]) -> str:
    flags = [name for name, is_on in settings.items() if name.startswith("pooling_mode_") and is_on]
    mode = settings.get("pooling_mode") or "+".join(
        flag.split("_", 2)[2].rpartition("_")[0] for flag in flags
    )
    if mode not in ("cls", "mean"):
        raise ModelError(f"it pools by {mode}, and only cls and mean are supported")
    return str(mode)


def _layer(module: dict[str, str], fetch: Fetch) -> nn.Module:
    kind = kind_of(module)
    if kind not in ("Dense", "LayerNorm"):
        raise ModelError(f"its {kind} module is not supported")
    settings, weights = _settings(module, fetch), load_file(fetch(f"{module['path']}/model.safetensors"))
    layer = nn.Sequential()
    if kind == "LayerNorm":
        layer.add_module("norm", nn.LayerNorm(settings["dimension"]))
    else:
        activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
        if activation not in ACTIVATIONS or settings.get("use_residual"):
            raise ModelError(f"its Dense module in {module['path']} is of a kind that is not supported")
        layer.add_module(
            "linear", nn.Linear(settings["in_features"], settings["out_features"], settings["bias"])
        )
        layer.add_module("activation", ACTIVATIONS[activation]())
    layer.load_state_dict(weights)
    return layer
