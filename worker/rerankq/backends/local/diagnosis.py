"""Turns a failure to load a model into one line, with its cause and its remedy.

Libraries' messages seldom name the file at fault, and suggest options that rerankq does not have. So after a
failure, the folder is examined.
"""

import contextlib
import errno
import json
import os
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from sentencepiece import SentencePieceProcessor
from transformers import CONFIG_MAPPING

from rerankq.backends.local.legacy_weights import is_legacy, read_legacy
from rerankq.backends.model_files import MODULE_FOLDERS, ModelFiles, explain_os_error
from rerankq.ranking.types import ModelError
from rerankq_client.errors import RerankqError, on_one_line

LFS_POINTER = b"version https://git-lfs"
NEEDS_CODE = "it needs its own code, which is never run; choose another model, or serve it and set 'base_url'"
# The files that are read for each part of a checkpoint.
FILES_OF = {
    "config.json": ["config.json"],
    "modules.json": ["modules.json"],
    "declared prompt": ["config_sentence_*.json", "sentence_*.json", f"{MODULE_FOLDERS}/config.json"],
    "tokenizer": ["tokenizer*", "*tokens*.json", "vocab*", "merges.txt", "*.model"],
    "weights": ["*.index.json", "model*.safetensors", "pytorch_model*.bin", f"{MODULE_FOLDERS}/*"],
    "model": [],
}


@contextlib.contextmanager
def diagnosing(files: ModelFiles, part: str) -> Iterator[None]:
    """Raises any failure to load this part of a checkpoint, one of `FILES_OF`, as a `ModelError`."""
    try:
        yield
    except RerankqError:
        raise
    except Exception as error:
        raise ModelError(_explain_machine(error) or _explain_files(files, part, error)) from error


def explain_missing_weights(missing: list[str], config: Any) -> str:
    if getattr(config, "auto_map", None):
        return NEEDS_CODE
    return (
        f"it lacks weights, which would be random: {', '.join(missing[:2])};"
        " choose a model that was trained to rerank, or another 'profile'"
    )


def _explain_machine(error: Exception) -> str | None:
    # A failed allocation or mapping on a CPU has no class of its own.
    no_memory = os.strerror(errno.ENOMEM) in str(error) or "can't allocate memory" in str(error)
    if no_memory or isinstance(error, MemoryError | torch.OutOfMemoryError):
        return "there is not enough memory; free some, lower 'batch_tokens', or choose a smaller model"
    return explain_os_error(error)


def _explain_files(files: ModelFiles, part: str, error: Exception) -> str:
    # Snapshots are links into their repository's folder, so the whole of that has to go.
    again = f"delete {files.folder.parent.parent} to download it again" if files.commit else "copy it again"
    try:
        for path in (path for pattern in FILES_OF[part] for path in sorted(files.folder.glob(pattern))):
            if path.is_file() and (problem := _fault_of(path, again)):
                return f"{path.relative_to(files.folder)} {problem}"
        if problem := _explain_config(files.folder, part, error):
            return problem
    except OSError as unreadable:
        return explain_os_error(unreadable) or f"{on_one_line(unreadable)}; {again}"
    has_vocabulary = any(any(files.folder.glob(each)) for each in ("tokenizer.json", "vocab*", "*.model"))
    if part == "tokenizer" and not has_vocabulary:
        return "it has no vocabulary; add the tokenizer.json of its base model"
    # Only the first sentence, since the rest is advice to the library's callers.
    cause = f"{type(error).__name__}: " + re.split(r"(?<=[a-z)`'])\. ", on_one_line(error))[0][:200]
    if part == "model":
        return f"it fails to run ({cause}); check its 'profile', or choose another model"
    if part == "declared prompt":
        return f"its {part} cannot be read ({cause}); {again}, or set 'profile'"
    return f"its {part} cannot be read ({cause}); {again}, or choose another model"


def _fault_of(path: Path, again: str) -> str | None:
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            return "is only a Git LFS pointer; install git-lfs, and run `git lfs pull` in its folder"
    try:
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
            shards = content.get("weight_map", {}).values() if isinstance(content, dict) else ()
            if absent := [shard for shard in shards if not (path.parent / shard).exists()]:
                return f"lists {absent[0]}, which is missing; {again}"
        elif path.suffix == ".safetensors":
            safe_open(path, framework="pt")
        elif path.suffix == ".model" and not path.with_name("tokenizer.json").exists():
            SentencePieceProcessor(model_file=str(path))
        elif is_legacy(path):
            read_legacy(path)
        elif path.suffix == ".bin":
            torch.load(path, map_location="meta", weights_only=True)
    except pickle.UnpicklingError as error:
        if "GLOBAL" in str(error):
            return "holds more than tensors, and could run code; get its weights as safetensors"
        return f"is cut off or damaged; {again}"
    except (SafetensorError, ValueError, RuntimeError, EOFError, LookupError, OSError):
        return f"is cut off or damaged; {again}"
    return None


def _explain_config(folder: Path, part: str, error: Exception) -> str | None:
    if "trust_remote_code" in str(error):
        return NEEDS_CODE
    config = json.loads((folder / "config.json").read_bytes())
    if not isinstance(config, dict) or not isinstance(kind := config.get("model_type"), str):
        return "config.json has no model_type; use the one that transformers saved with these weights"
    if kind not in CONFIG_MAPPING:
        return f"transformers does not know its model_type, {kind!r}; upgrade it, or choose another model"
    if part == "weights" and config.get("quantization_config"):
        return "its weights are quantized for another library; name the original model, and set 'precision'"
    if "Unrecognized configuration class" in str(error):
        return f"a {kind} model cannot be run as its profile says; name another 'profile'"
    return None
