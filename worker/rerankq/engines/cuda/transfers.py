"""Moves numbers to and from a device, through pinned memory so that the host does not wait for a GPU."""

from collections.abc import Callable
from typing import Any

import torch

from rerankq.engines.batch import Integers


def upload(numbers: Integers, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(numbers)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def download(tensor: torch.Tensor) -> Callable[[], Any]:
    """Starts the copy. The function waits for it, though not for work queued later, and gives a list."""
    if not tensor.is_cuda:
        return tensor.tolist
    copy, arrival = tensor.to("cpu", non_blocking=True), torch.cuda.Event(blocking=True)
    arrival.record()

    def wait() -> Any:
        arrival.synchronize()
        return copy.tolist()

    return wait
