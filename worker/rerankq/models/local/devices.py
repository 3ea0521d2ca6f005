"""Chooses a device, and the precision that suits it."""

import sys

import torch

from rerankq.config.models import Precision
from rerankq.engines.cpu.allocator import keep_freed_memory
from rerankq.errors import ModelError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

DTYPES |= {"int8": torch.float32, "fp8": torch.bfloat16}  # For all that is not quantized.
# Python's own 5 ms is how long a GPU could stand idle, for each call to it, while the event loop is busy.
GPU_SWITCH_INTERVAL_S = 0.0002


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
    if precision == "int8" and device.type != "cpu":
        raise ModelError("int8 is for a CPU; a recent GPU has fp8")
    if precision == "fp8" and (device.type == "cpu" or torch.cuda.get_device_capability(device) < (8, 9)):
        raise ModelError("fp8 needs a GPU of the Ada or Hopper generation, or later")
    if precision != "auto":
        return DTYPES[precision]
    if device.type == "cpu":
        return torch.float32
    if torch.cuda.get_device_capability(device) >= (8, 0):
        return torch.bfloat16
    return torch.float32 if overflows_fp16 else torch.float16


def prepare(device: torch.device) -> None:
    """Changes settings of the whole process."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        sys.setswitchinterval(GPU_SWITCH_INTERVAL_S)
    else:
        keep_freed_memory()
