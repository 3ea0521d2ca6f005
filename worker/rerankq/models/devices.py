"""Chooses a device, and the precision and batch size that suit it."""

import torch

from rerankq.config import Precision
from rerankq.errors import ModelError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# A CPU is at its fastest with batches that stay in its caches; a GPU needs large ones to be busy.
BATCH_TOKENS = {"cpu": 1024, "cuda": 16_384}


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


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """By the hardware, not the checkpoint: bf16 is several times slower than fp32 on most CPUs."""
    if precision != "auto":
        return DTYPES[precision]
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
