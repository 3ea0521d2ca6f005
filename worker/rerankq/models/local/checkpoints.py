"""Reads a checkpoint from the hub or a folder. No remote code and no pickles are run."""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import orjson
import torch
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
from rerankq.engines.modular import ModularClassifier, kind_of
from rerankq.errors import ModelError

MODEL_FILES = {".safetensors", ".json", ".jinja", ".txt", ".model"}
DEFAULT_CONTEXT_TOKENS = 512
LOADERS = {
    "classifier": AutoModelForSequenceClassification,
    "causal": AutoModelForCausalLM,
    "seq2seq": AutoModelForSeq2SeqLM,
}


@dataclass(frozen=True)
class Checkpoint:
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
            return wanted or DEFAULT_CONTEXT_TOKENS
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
        return modules if [kind_of(module) for module in modules[:2]] == ["Transformer", "Pooling"] else []

    def _fetch(self, filename: str) -> Path:
        return Path(str(cached_file(self.name, filename, revision=self.revision)))


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted([*folder.glob("*"), *folder.glob("[0-9]_*/*")]):
        if path.suffix in MODEL_FILES:
            with path.open("rb") as file:
                digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]
