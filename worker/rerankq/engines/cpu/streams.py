"""CPU streams: parts of a batch that run side by side, each on a core of its own.

Threads that share every operation wait for each other hundreds of times a pass. Streams seldom wait.
"""

import ctypes
import platform
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import chain

import torch

from rerankq.engines.batch import batch_tokens
from rerankq.engines.spec import set_torch_threads
from rerankq.scheduler.types import Engine, Prompt

# Below this, a stream spends its time reading the weights, which every stream does for itself.
MIN_STREAM_TOKENS = 128
# Streams are about this much more efficient than threads that share every operation.
STREAM_GAIN = 1.15

# mallopt's parameters, from glibc's malloc.h.
TRIM_THRESHOLD, TOP_PAD, MMAP_THRESHOLD = -1, -2, -3
MEBIBYTE = 2**20


def split_evenly(prompts: Sequence[Prompt], streams: int, *, shares_prefixes: bool) -> list[list[int]]:
    """The prompts' places in a group for each stream, or in one group where streams would be slower."""

    def tokens(places: Sequence[int]) -> int:
        return batch_tokens([prompts[place] for place in places], shares_prefixes=shares_prefixes)

    everything = list(range(len(prompts)))
    groups: list[list[int]] = [[] for _ in range(streams)]
    loads = [0] * streams
    for place in sorted(everything, key=lambda place: -prompts[place].tokens):
        lightest = loads.index(min(loads))
        groups[lightest].append(place)
        loads[lightest] += prompts[place].suffix_tokens if shares_prefixes else prompts[place].tokens
    share = tokens(everything) / streams
    is_worth_it = share >= MIN_STREAM_TOKENS and max(map(tokens, groups)) <= STREAM_GAIN * share
    # A step of a reply must not be run again because another stream failed.
    if not is_worth_it or any(prompt.kv_cache for prompt in prompts):
        return [everything]
    return [group for group in groups if group]


class StreamedEngine(Engine):
    """Spreads the prompts of a batch over streams, for an engine that runs a stock model's own layers."""

    def __init__(self, inner: Engine) -> None:
        self.inner = inner
        self.shares_prefixes = inner.shares_prefixes
        cores = torch.get_num_threads()
        self._streams = [ThreadPoolExecutor(1, "stream") for _ in range(cores)]
        for stream in self._streams:
            stream.submit(set_torch_threads, 1).result()

    def run(self, prompts: Sequence[Prompt]) -> list[list[float]]:
        groups = split_evenly(prompts, len(self._streams), shares_prefixes=self.shares_prefixes)
        if len(groups) == 1:
            return self.inner.run(prompts)  # On this thread, torch has all the cores.
        running = [
            stream.submit(self.inner.run, [prompts[place] for place in group])
            for stream, group in zip(self._streams, groups, strict=False)
        ]
        wait(running)  # If one fails, the others must end before the batch is retried.
        outputs = [each.result() for each in running]
        logits = dict(zip(chain(*groups), chain(*outputs), strict=True))
        return [logits[place] for place in range(len(prompts))]

    def tune_process(self) -> None:
        """Makes glibc keep freed memory, since faulting each layer's activations in anew is slow."""
        if platform.libc_ver()[0] == "glibc":
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(TRIM_THRESHOLD, 256 * MEBIBYTE)
            mallopt(TOP_PAD, 64 * MEBIBYTE)
            mallopt(MMAP_THRESHOLD, 32 * MEBIBYTE)

    def close(self) -> None:
        for stream in self._streams:
            stream.shutdown(wait=False)
