"""Chooses a device, and the precision that suits it."""

import sys

import torch

from rerankq.config.models import Precision
from rerankq.cores import usable_cores
from rerankq.errors import ModelError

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


def choose_precisions(
    precision: Precision, device: torch.device, *, overflows_fp16: bool = False
) -> list[str]:
    """Those to try, fastest first. `auto` goes by the hardware, not by the checkpoint."""
    if precision == "int8" and device.type != "cpu":
        raise ModelError("int8 is for a CPU; a recent GPU has fp8")
    if precision == "fp8" and (device.type == "cpu" or torch.cuda.get_device_capability(device) < (8, 9)):
        raise ModelError("fp8 needs a GPU of the Ada or Hopper generation, or later")
    if precision != "auto":
        return [precision]
    if device.type == "cpu":
        from rerankq.engines.cpu.speeds import is_bf16_faster  # Loads numba, which a GPU does without.

        return ["bf16", "fp32"] if is_bf16_faster() else ["fp32"]
    if torch.cuda.get_device_capability(device) >= (8, 0):
        return ["bf16"]
    return ["fp32" if overflows_fp16 else "fp16"]


def prepare(device: torch.device) -> None:
    """Changes settings of the whole process."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        sys.setswitchinterval(GPU_SWITCH_INTERVAL_S)
    elif (cores := usable_cores()) < torch.get_num_threads():
        torch.set_num_threads(cores)  # torch counts physical cores, and knows nothing of a cgroup's quota.
