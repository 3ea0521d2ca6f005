"""Reads a checkpoint from the hub or a folder. No remote code and no pickles are run."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils.hub import cached_file

from rerankq.errors import ModelError
from rerankq.models.architectures import first_position
from rerankq.models.profiles import Profile

MODEL_FILES = {".safetensors", ".json", ".jinja", ".txt", ".model"}
DEFAULT_CONTEXT_TOKENS = 512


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
        return str((self.config.architectures or [self.config.model_type])[0])

    @property
    def context_tokens(self) -> int:
        positions = getattr(self.config, "max_position_embeddings", DEFAULT_CONTEXT_TOKENS)
        return int(min(positions - first_position(self.config), self.tokenizer.model_max_length))

    def load_model(self, profile: Profile, device: torch.device, dtype: torch.dtype) -> Any:
        is_classifier = profile.kind == "classifier"
        if is_classifier and self.config.num_labels > 2:
            raise ModelError(f"it has {self.config.num_labels} labels, and a reranker has one or two")
        loader: Any = AutoModelForSequenceClassification if is_classifier else AutoModelForCausalLM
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
        return model.to(device).eval()


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.suffix in MODEL_FILES:
            with path.open("rb") as file:
                digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]
