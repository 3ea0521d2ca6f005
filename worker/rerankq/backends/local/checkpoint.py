"""Reads a checkpoint from the hub or a folder, as a stock model. No remote code and no pickles are run."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import orjson
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)
from transformers.utils.hub import cached_file

from rerankq.engines.architectures import first_position
from rerankq.ranking.types import ModelError

MODEL_FILES = {".safetensors", ".json", ".jinja", ".txt", ".model"}
SEQ2SEQ_CONTEXT_TOKENS = 512
LOADERS = {
    "classifier": AutoModelForSequenceClassification,
    "causal": AutoModelForCausalLM,
    "seq2seq": AutoModelForSeq2SeqLM,
}

DENSE_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "Identity": nn.Identity,
    "GELU": nn.GELU,
    "ReLU": nn.ReLU,
    "Tanh": nn.Tanh,
}

Fetch = Callable[[str], Path]


@dataclass(frozen=True)
class Checkpoint:
    """A model's files at one revision, with its configuration and tokenizer read."""

    name: str
    revision: str
    """The hub's commit, or a digest of a folder's files."""
    config: Any
    tokenizer: Any

    @classmethod
    def open(cls, name: str, revision: str | None) -> Self:
        if Path(name).is_dir():
            revision = _digest(Path(name))
        elif Path(name).is_absolute() or name.startswith((".", "~")):
            raise ModelError("there is no such folder")
        else:
            # Pinned first, so that the weights and the tokenizer come from one commit.
            revision = Path(str(cached_file(name, "config.json", revision=revision))).parent.name
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ModelError("its tokenizer has no version for the tokenizers library")
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
        return cls(name, revision, config, tokenizer)

    @property
    def architecture(self) -> str:
        architecture = str((self.config.architectures or [self.config.model_type])[0])
        return f"{architecture}ForSequenceClassification" if self._head_modules else architecture

    def context_tokens(self, wanted: int | None) -> int:
        """Never more than the model has positions for. T5's are relative, and so have no end."""
        if (positions := getattr(self.config, "max_position_embeddings", None)) is None:
            return wanted or SEQ2SEQ_CONTEXT_TOKENS
        return int(min(positions - first_position(self.config), wanted or self.tokenizer.model_max_length))

    def load_model(self, kind: str, device: torch.device, dtype: torch.dtype) -> Any:
        if self._head_modules:
            encoder = self._load(AutoModel, dtype)
            return (
                ModularClassifier(encoder, self._head_modules, self._fetch)
                .to(device)
                .eval()
                .requires_grad_(False)
            )
        if kind == "classifier" and self.config.num_labels > 2:
            raise ModelError(f"it has {self.config.num_labels} labels, and a reranker has one or two")
        return self._load(LOADERS[kind], dtype).to(device).eval().requires_grad_(False)

    def _load(self, loader: Any, dtype: torch.dtype) -> Any:
        model, report = loader.from_pretrained(
            self.name,
            revision=self.revision,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if missing := sorted(report["missing_keys"]):
            raise ModelError(f"it lacks weights, which would be random: {', '.join(missing[:4])}")
        return model

    @functools.cached_property
    def _head_modules(self) -> list[dict[str, str]]:
        """The sentence-transformers modules of a plain encoder that has a head of them."""
        if not "".join(self.config.architectures or ()).endswith("Model"):
            return []
        try:
            modules: list[dict[str, str]] = orjson.loads(self._fetch("modules.json").read_bytes())
        except OSError:
            return []
        return modules if [_kind_of(module) for module in modules[:2]] == ["Transformer", "Pooling"] else []

    def _fetch(self, filename: str) -> Path:
        return Path(str(cached_file(self.name, filename, revision=self.revision)))


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted([*folder.glob("*"), *folder.glob("[0-9]_*/*")]):
        if path.suffix in MODEL_FILES:
            with path.open("rb") as file:
                digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]


# Heads made of sentence-transformers modules


class ModularClassifier(nn.Module):
    """A plain encoder followed by sentence-transformers modules, as in the ettin rerankers."""

    def __init__(self, encoder: Any, modules: list[dict[str, str]], fetch: Fetch) -> None:
        super().__init__()
        self.base_model, self.config = encoder, encoder.config
        self.architecture = type(encoder).__name__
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


def _kind_of(module: dict[str, str]) -> str:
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
    kind = _kind_of(module)
    if kind not in ("Dense", "LayerNorm"):
        raise ModelError(f"its {kind} module is not supported")
    settings, weights = _settings(module, fetch), load_file(fetch(f"{module['path']}/model.safetensors"))
    layer = nn.Sequential()
    if kind == "LayerNorm":
        layer.add_module("norm", nn.LayerNorm(settings["dimension"]))
    else:
        activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
        if activation not in DENSE_ACTIVATIONS or settings.get("use_residual"):
            raise ModelError(f"its Dense module in {module['path']} is of a kind that is not supported")
        layer.add_module(
            "linear", nn.Linear(settings["in_features"], settings["out_features"], settings["bias"])
        )
        layer.add_module("activation", DENSE_ACTIVATIONS[activation]())
    layer.load_state_dict(weights)
    return layer
