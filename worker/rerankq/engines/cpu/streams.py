"""Runs the two halves of a batch side by side, each on half of a CPU's threads.

Threads that share every operation wait for each other hundreds of times a pass. Halves wait once.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import torch

from rerankq.scheduling.engine import Engine, Prompt

# Past this, the larger half takes longer than the whole would.
MAX_SHARE = 0.54
# Below this, a pass is spent reading the weights, which each half would do again.
MIN_TOKENS = 256


class Halves:
    def __init__(self, whole: Engine) -> None:
        self.whole = whole
        self.shares_prefixes = whole.shares_prefixes
        self._threads = [ThreadPoolExecutor(1, "half") for _ in range(2)]
        count = torch.get_num_threads()
        for thread in self._threads:
            thread.submit(_use_threads, max(count // 2, 1)).result()
        # The last call anywhere also sets the number that new threads start with.
        torch.set_num_threads(count)

    def run(self, prompts: Sequence[Prompt]) -> list[list[float]]:
        places = _balanced(
            [prompt.suffix_tokens if self.shares_prefixes else prompt.tokens for prompt in prompts]
        )
        halves = [[prompts[place] for place in half] for half in places]
        tokens = self._tokens(prompts)
        is_worth_it = tokens >= MIN_TOKENS and max(map(self._tokens, halves)) <= MAX_SHARE * tokens
        # A step of a reply must not be run again because the other half failed.
        if not is_worth_it or any(prompt.kv_cache for prompt in prompts):
            return self.whole.run(prompts)
        running = [
            thread.submit(self.whole.run, half) for thread, half in zip(self._threads, halves, strict=True)
        ]
        wait(running)
        logits = dict(zip(places[0] + places[1], running[0].result() + running[1].result(), strict=True))
        return [logits[place] for place in range(len(prompts))]

    def _tokens(self, prompts: Sequence[Prompt]) -> int:
        heads = {prompt.prefix: prompt for prompt in prompts}.values() if self.shares_prefixes else prompts
        return sum(prompt.prefix_tokens for prompt in heads) + sum(prompt.suffix_tokens for prompt in prompts)


def _balanced(sizes: list[int]) -> tuple[list[int], list[int]]:
    """The places of the sizes, in two groups with the most even sums that there are."""
    # Bit n of reachable[i] says that some of the first i sizes add up to n.
    reachable = [1]
    for size in sizes:
        reachable.append(reachable[-1] | reachable[-1] << size)
    left = (reachable[-1] & ((2 << sum(sizes) // 2) - 1)).bit_length() - 1
    halves: tuple[list[int], list[int]] = [], []
    for place in reversed(range(len(sizes))):
        is_needed = not reachable[place] >> left & 1
        halves[is_needed].append(place)
        left -= sizes[place] * is_needed
    return halves


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # A thread's first use of torch would otherwise undo the next line.
    torch.set_num_threads(count)
