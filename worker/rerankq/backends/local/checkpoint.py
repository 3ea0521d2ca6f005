"""Reads a checkpoint's folder as a stock model. None of its code is run, not even from a pickle."""

import contextlib
import copy
import functools
import hashlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import orjson
import torch
import yaml
from huggingface_hub import metadata_load
from torch import nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)
from transformers.modeling_utils import load_state_dict
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL_TYPES
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as MASKED_TYPES
from transformers.utils import logging as transformers_logging

from rerankq.backends.local.diagnosis import diagnosing, explain_missing_weights
from rerankq.backends.local.legacy_weights import is_legacy, read_legacy
from rerankq.backends.model_files import ModelFiles, find_checkpoint, weights_file
from rerankq.engines.architectures import LLAMA_FAMILY, first_position
from rerankq.ranking.types import ModelError

MODEL_FILES = {".safetensors", ".json", ".jinja", ".txt", ".model"}
LOCAL_ONLY = {"local_files_only": True, "trust_remote_code": False}
SEQ2SEQ_CONTEXT_TOKENS = 512
CLASSIFIER = "ForSequenceClassification"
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


@dataclass(frozen=True)
class Checkpoint:
    """A model's files at one revision, with its configuration and tokenizer read."""

    files: ModelFiles
    revision: str
    """The hub's commit, or a digest of a folder's files."""
    config: Any
    tokenizer: Any

    @classmethod
    def open(cls, name: str, revision: str | None) -> Self:
        return cls.read(find_checkpoint(name, revision))

    @classmethod
    def read(cls, files: ModelFiles) -> Self:
        with diagnosing(files, "config.json"), _quietly():
            config = AutoConfig.from_pretrained(files.folder, **LOCAL_ONLY)
        with diagnosing(files, "tokenizer"), _quietly():
            tokenizer = AutoTokenizer.from_pretrained(files.folder, **LOCAL_ONLY)
            _check_tokenizer(tokenizer, config)
            revision = files.commit or _digest(files.folder)
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
        return cls(files, revision, config, tokenizer)

    def on_card(self, key: str) -> list[str]:
        """The values of a key of its model card. A model works without one, so a broken one is skipped."""
        try:
            declared = (metadata_load(self.files.folder / "README.md") or {}).get(key, [])
        except (OSError, ValueError, yaml.YAMLError):
            return []
        # To YAML, the code of Norwegian is a boolean.
        values = declared if isinstance(declared, list) else [declared]
        return ["no" if value is False else str(value) for value in values if value is not None]

    def read_json(self, name: str) -> Any:
        """Empty if there is no such file."""
        path = self.files.folder / name
        return orjson.loads(path.read_bytes()) if path.exists() else {}

    @property
    def declared_languages(self) -> list[str]:
        return self.on_card("language")

    @functools.cached_property
    def modules(self) -> list[dict[str, str]]:
        """Its sentence-transformers modules."""
        with diagnosing(self.files, "modules.json"):
            return [{"type": each["type"], "path": each["path"]} for each in self.read_json("modules.json")]

    @property
    def has_modular_head(self) -> bool:
        """Whether it is a plain encoder with a head of sentence-transformers modules."""
        is_plain = "".join(self.config.architectures or ()).endswith("Model")
        return is_plain and list(map(module_kind, self.modules[:2])) == ["Transformer", "Pooling"]

    @property
    def is_causal_classifier(self) -> bool:
        """Whether it is a causal language model with a classifier's head."""
        model_type = self.config.get_text_config().model_type
        # Encoders such as BERT have a causal variant too.
        is_causal = model_type in CAUSAL_TYPES and model_type not in MASKED_TYPES
        return is_causal and not self.config.is_encoder_decoder and self.architecture.endswith(CLASSIFIER)

    def label_ids(self, last_token: int | None) -> tuple[int, ...]:
        """The labels of yes and no, if it can run as a causal model on prompts that end in this token.

        The fast engines then serve it. A stock classifier reads the last token that is not padding.
        """
        config = self.config
        is_llama = self.architecture.replace(CLASSIFIER, "ForCausalLM") in LLAMA_FAMILY
        looks_ahead = getattr(config, "use_bidirectional_attention", False) or not getattr(
            config, "is_causal", True
        )
        if not (self.is_causal_classifier and is_llama) or looks_ahead:
            return ()
        return () if last_token in (None, config.pad_token_id) else (1, 0)[-config.num_labels :]

    @property
    def architecture(self) -> str:
        architecture = str((self.config.architectures or [self.config.model_type])[0])
        return architecture + CLASSIFIER if self.has_modular_head else architecture

    def context_tokens(self, wanted: int | None) -> int:
        """Never more than the model has positions for. T5's are relative, and so have no end."""
        if (positions := getattr(self.config, "max_position_embeddings", None)) is None:
            return wanted or SEQ2SEQ_CONTEXT_TOKENS
        return int(min(positions - first_position(self.config), wanted or self.tokenizer.model_max_length))

    def load_model(self, kind: str, device: torch.device, dtype: torch.dtype) -> Any:
        runs_as_causal = kind == "causal" and self.is_causal_classifier
        kind = "classifier" if runs_as_causal else kind
        if not self.has_modular_head and kind == "classifier" and self.config.num_labels > 2:
            raise ModelError(
                f"it has {self.config.num_labels} labels, and a reranker has one or two; choose another model"
            )
        with diagnosing(self.files, "weights"), _quietly():
            model = self._load(AutoModel if self.has_modular_head else LOADERS[kind], dtype)
            if self.has_modular_head:
                model = ModularClassifier(model, self.modules, self.files.folder)
            elif runs_as_causal:
                model = _as_causal(model)
        return model.to(device).eval().requires_grad_(False)

    def _load(self, loader: Any, dtype: torch.dtype) -> Any:
        # A .bin file is a pickle. With weights_only, torch reads its tensors and refuses anything else.
        options: dict[str, Any] = {
            "weights_only": True,
            "ignore_mismatched_sizes": True,
            "output_loading_info": True,
        }
        if is_legacy(weights := _weights_in(self.files.folder)):
            config = copy.deepcopy(self.config)
            with torch.device("meta"):
                model_class = type(loader.from_config(config, trust_remote_code=False))
            options |= {"config": config, "state_dict": read_legacy(weights)}
            model, report = model_class.from_pretrained(None, dtype=dtype, **options)
        else:
            model, report = loader.from_pretrained(self.files.folder, dtype=dtype, **options, **LOCAL_ONLY)
        if missing := sorted(report["missing_keys"]):
            raise ModelError(explain_missing_weights(missing, self.config))
        if mismatched := sorted(name for name, *_ in report["mismatched_keys"]):
            raise ModelError(
                f"{mismatched[0]} has another shape than config.json says; use the config of these weights"
            )
        return model


def _as_causal(classifier: Any) -> Any:
    """The same weights as a language model, whose vocabulary at the output is the classifier's labels."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(classifier.config))
    model.model, model.lm_head, model.config = classifier.model, classifier.score, classifier.config
    return model


def _weights_in(folder: Path) -> Path:
    return folder / (weights_file([path.name for path in folder.iterdir()]) or "model.safetensors")


def _check_tokenizer(tokenizer: Any, config: Any) -> None:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelError("its tokenizer has no version for the tokenizers library; add a tokenizer.json")
    # With no vocabulary file, transformers makes a tokenizer to which every word is unknown.
    if tokenizer.vocab_size <= len(tokenizer.all_special_tokens) + 1:
        raise ValueError("its vocabulary is empty")
    if tokenizer.vocab_size > (embedded := getattr(config, "vocab_size", tokenizer.vocab_size)):
        raise ModelError(
            f"its tokenizer has {tokenizer.vocab_size} tokens and the model only {embedded};"
            " use the tokenizer that it was trained with"
        )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """transformers logs tables and advice about the same faults that are reported here in one line."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity(logging.CRITICAL)
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted([*folder.glob("*"), *folder.glob("[0-9]_*/*")]):
        # Beside safetensors, .bin files are not read, and stored calibrations hold a digest without them.
        is_read = path.suffix == ".bin" and ".bin" in _weights_in(path.parent).suffixes
        if path.suffix in MODEL_FILES or is_read:
            with path.open("rb") as file:
                digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]


# Heads made of sentence-transformers modules


class ModularClassifier(nn.Module):
    """A plain encoder followed by sentence-transformers modules, as in the ettin rerankers."""

    def __init__(self, encoder: Any, modules: list[dict[str, str]], folder: Path) -> None:
        super().__init__()
        self.base_model, self.config = encoder, encoder.config
        self.architecture = type(encoder).__name__
        pooling, *layers = modules[1:]
        self.pooling = _pooling_mode(_settings(pooling, folder))
        self.head = nn.Sequential(*(_layer(module, folder) for module in layers))
        widths = [layer.out_features for layer in self.head.modules() if isinstance(layer, nn.Linear)]
        if widths[-1:] != [1]:
            raise ModelError("its modules give an embedding, not a score: it is not a reranker; choose one")

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, attention_mask: torch.Tensor, **inputs: torch.Tensor) -> SimpleNamespace:
        hidden = self.base_model(attention_mask=attention_mask, **inputs).last_hidden_state.float()
        mask = attention_mask[..., None]
        pooled = hidden[:, 0] if self.pooling == "cls" else (hidden * mask).sum(1) / mask.sum(1)
        return SimpleNamespace(logits=self.head(pooled))


def module_kind(module: dict[str, str]) -> str:
    return module["type"].rpartition(".")[2]


def _settings(module: dict[str, str], folder: Path) -> Any:
    return orjson.loads((folder / module["path"] / "config.json").read_bytes())


def _pooling_mode(settings: dict[str, Any]) -> str:
    flags = [name for name, is_on in settings.items() if name.startswith("pooling_mode_") and is_on]
    mode = settings.get("pooling_mode") or "+".join(
        flag.split("_", 2)[2].rpartition("_")[0] for flag in flags
    )
    if mode not in ("cls", "mean"):
        raise ModelError(f"it pools by {mode}, and only cls and mean are supported; choose another model")
    return str(mode)


def _layer(module: dict[str, str], folder: Path) -> nn.Module:
    kind = module_kind(module)
    if kind not in ("Dense", "LayerNorm"):
        raise ModelError(f"its {kind} module is not supported; choose another model")
    settings = _settings(module, folder)
    weights = load_state_dict(_weights_in(folder / module["path"]), weights_only=True)
    layer = nn.Sequential()
    if kind == "LayerNorm":
        layer.add_module("norm", nn.LayerNorm(settings["dimension"]))
    else:
        activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
        if activation not in DENSE_ACTIVATIONS or settings.get("use_residual"):
            raise ModelError(f"its Dense module in {module['path']} is not supported; choose another model")
        layer.add_module(
            "linear", nn.Linear(settings["in_features"], settings["out_features"], settings["bias"])
        )
        layer.add_module("activation", DENSE_ACTIVATIONS[activation]())
    layer.load_state_dict(weights)
    return layer
