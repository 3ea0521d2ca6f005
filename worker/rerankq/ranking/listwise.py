"""Listwise ranking: a sliding window moves from the back to the front, so the best candidates move up."""

import asyncio
import random
from dataclasses import dataclass

from rerankq.concurrency import in_slices
from rerankq.config import ListwiseConfig
from rerankq.ranking.comparator import Comparator, ComparisonMethod, best_first


def window_starts(count: int, size: int, stride: int) -> list[int]:
    return [*range(count - size, 0, -stride), 0]


async def slide_window(
    comparator: Comparator, order: list[int], size: int, stride: int
) -> tuple[list[int], bool]:
    """One sweep. Returns the candidates of ranked windows, best first, and whether all were ranked."""
    order, ranked, is_complete = list(order), set(), True
    starts = window_starts(len(order), size, stride)
    while starts:
        # Only the last window orders the top results, so if time is short the deepest windows are skipped.
        rounds_left = max(comparator.rounds_left(order[:size]), 1)
        if rounds_left < len(starts):
            starts, is_complete = starts[-int(rounds_left) :], False
            comparator.mark_incomplete()
        start = starts.pop(0)
        window = order[start : start + size]
        [scores] = await comparator.compare([window])
        if scores is None:
            is_complete = False
        else:
            order[start : start + size] = best_first(window, scores)
            ranked.update(window)
    return [candidate for candidate in order if candidate in ranked], is_complete


@dataclass(frozen=True)
class Listwise(ComparisonMethod):
    """The listwise ranking method. Sweeps after the first are shuffled, and their ranks are summed."""

    config: ListwiseConfig

    async def order(self, comparator: Comparator) -> list[int]:
        config, count = self.config, comparator.candidate_count
        shuffled = [random.Random(seed).sample(range(count), count) for seed in range(1, config.sweeps)]
        sweeps = [
            slide_window(comparator, order, config.window_size, config.stride)
            for order in (list(range(count)), *shuffled)
        ]
        (first, _), *others = await asyncio.gather(*sweeps)
        # Part of a shuffled sweep is mostly noise, so only complete ones count.
        rankings = [first, *(ranking for ranking, is_complete in others if is_complete)]
        ranks = [{candidate: rank for rank, candidate in enumerate(ranking)} for ranking in rankings]
        rank_sums = {
            candidate: sum(rank_of[candidate] for rank_of in ranks)
            async for some in in_slices(first)
            for candidate in some
        }
        return sorted(first, key=rank_sums.__getitem__)

    def comparisons_needed(self, candidate_count: int) -> float:
        config = self.config
        return config.sweeps * len(window_starts(candidate_count, config.window_size, config.stride))
