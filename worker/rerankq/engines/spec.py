"""What every engine is built from. Its interface, `Engine`, is in `scheduler.types`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class EngineSpec:
    """How a model is to be run."""

    kind: str
    """classifier, causal or seq2seq."""
    device: torch.device
    precision: str
    suffix_type: int
    """The token type of a classifier's passage."""
    compile: bool = True


def set_torch_threads(count: int) -> None:
    """Sets the number of torch's threads for the calling thread alone."""
    # torch also makes it the default for new threads, so a temporary thread saves and restores that.
    with ThreadPoolExecutor(1) as other_thread:
        default = other_thread.submit(torch.get_num_threads).result()
        torch.get_num_threads()  # A thread's first use of torch would overwrite what is set here.
        torch.set_num_threads(count)
        other_thread.submit(torch.set_num_threads, default).result()
