"""Chooses a device, and the precision and batch size that suit it."""

import torch

from rerankq.config.models import Precision
from rerankq.errors import ModelError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# A GPU needs large batches to be busy. But a live request may have to wait for a whole batch of bulk work,
# so a large model gets smaller ones.
MAX_GPU_BATCH_TOKENS = 16_384
MAX_GPU_BATCH_S = 0.1
# A CPU is near its best with small batches. Weights that outgrow its caches are read once a batch,
# so a language model gets larger ones.
SMALL_BATCH_TOKENS = 1024


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (index and not index.isdecimal()):
        raise ModelError(f"the device {name!r} is none of auto, cpu, cuda and cuda:N")
    if int(index or 0) >= torch.cuda.device_count():
        raise ModelError(f"there is no device {name}: torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", int(index or 0))


def choose_dtype(precision: Precision, device: torch.device, *, overflows_fp16: bool = False) -> torch.dtype:
    """By the hardware, not the checkpoint: bf16 is several times slower than fp32 on most CPUs."""
    if precision != "auto":
        return DTYPES[precision]
    if device.type == "cpu":
        return torch.float32
    if torch.cuda.get_device_capability(device) >= (8, 0):
        return torch.bfloat16
    return torch.float32 if overflows_fp16 else torch.float16


def choose_batch_tokens(device: torch.device, kind: str, seconds_per_token: float) -> int:
    if device.type == "cpu":
        return SMALL_BATCH_TOKENS if kind == "classifier" else 2 * SMALL_BATCH_TOKENS
    return max(min(MAX_GPU_BATCH_TOKENS, int(MAX_GPU_BATCH_S / seconds_per_token)), SMALL_BATCH_TOKENS)
