"""What a student records of its training, so that it is never measured on what it has seen."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

import orjson

from rerankq.config import ModelConfig
from rerankq.errors import ModelError, on_one_line
from rerankq.stored import Stored

CONFIG_KEY = "rerankq"


class Provenance(Stored):
    """Kept in the student's config.json, which goes wherever its weights go."""

    labels: Literal["model-labelled"] = "model-labelled"
    teachers: list[str]
    training_queries: list[str]
    """Their hashes."""


def query_hash(query: str) -> str:
    """Blind to case, spacing and punctuation. Students store it, so it must never change."""
    words = re.findall(r"\w+", unicodedata.normalize("NFKC", query).casefold())
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:16]


def training_queries(models: Iterable[ModelConfig]) -> set[str]:
    """The hashes of the queries that any of these models was distilled on."""
    return {digest for model in models if not model.base_url for digest in _training_queries(model)}


def _training_queries(model: ModelConfig) -> list[str]:
    from rerankq.models.local.checkpoints import Checkpoint  # Loads torch, which servers do not need.

    try:
        record = getattr(Checkpoint.open(model.model, model.revision).config, CONFIG_KEY, None)
        return Provenance.parse(orjson.dumps(record).decode()).training_queries if record else []
    except (ModelError, OSError, ValueError) as error:
        raise ModelError(f"cannot use the model {model.model}: {on_one_line(error)}") from error
