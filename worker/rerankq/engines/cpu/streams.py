"""Streams: threads that each run a part of a batch on one core.

Threads that share every operation wait for each other hundreds of times a pass. Streams seldom wait.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import chain

import torch

from rerankq.engines.base import LocalEngine
from rerankq.engines.batch import batch_tokens
from rerankq.engines.cpu.allocator import keep_freed_memory
from rerankq.scheduling.engine import Prompt

# Below this, a stream spends its time reading the weights, which every stream does for itself.
MIN_STREAM_TOKENS = 128
# Streams are about this much more efficient than threads that share every operation.
STREAM_GAIN = 1.15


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


class StreamedEngine(LocalEngine):
    """Spreads the prompts of a batch over streams, for an engine that runs a stock model's own layers."""

    def __init__(self, inner: LocalEngine) -> None:
        self.inner = inner
        self.shares_prefixes = inner.shares_prefixes
        cores = torch.get_num_threads()
        self._streams = [ThreadPoolExecutor(1, "stream") for _ in range(cores)]
        for stream in self._streams:
            stream.submit(_use_one_core).result()
        # The last call anywhere also sets the number that new threads start with.
        torch.set_num_threads(cores)
        keep_freed_memory()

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

    def close(self) -> None:
        for stream in self._streams:
            stream.shutdown(wait=False)


def _use_one_core() -> None:
    torch.get_num_threads()  # A thread's first use of torch would otherwise undo the next line.
    torch.set_num_threads(1)
