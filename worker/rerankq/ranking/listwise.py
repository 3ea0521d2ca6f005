"""Listwise ranking: a window slides from the back to the front, carrying the best candidates with it."""

import asyncio
import random

from rerankq.ranking.panel import Panel, best_first


def window_starts(count: int, size: int, stride: int) -> list[int]:
    return [*range(count - size, 0, -stride), 0]


async def sweep(panel: Panel, order: list[int], size: int, stride: int) -> tuple[list[int], bool]:
    """Return the candidates that were in a judged window, best first, and whether all windows were judged."""
    order, judged, is_whole = list(order), set(), True
    starts = window_starts(len(order), size, stride)
    while starts:
        # An unfinished sweep does nothing for the top, so skip as far forward as the deadline demands.
        if (rounds := max(panel.rounds_left(order[:size]), 1)) < len(starts):
            starts, is_whole = starts[-int(rounds) :], False
            panel.fall_short()
        window = slice(starts[0], starts.pop(0) + size)
        [weights] = await panel.weigh([order[window]])
        if weights is None:
            is_whole = False
        else:
            order[window] = best_first(order[window], weights)
            judged.update(order[window])
    return [candidate for candidate in order if candidate in judged], is_whole


async def rank_listwise(panel: Panel, size: int, stride: int, sweeps: int) -> list[int]:
    """The first sweep keeps the first-stage order. Any others are shuffled, and the ranks are summed."""
    count = panel.size
    shuffles = [random.Random(seed).sample(range(count), count) for seed in range(1, sweeps)]
    orders = [list(range(count)), *shuffles]
    (ranked, _), *others = await asyncio.gather(*(sweep(panel, order, size, stride) for order in orders))
    # Part of a shuffled sweep is mostly noise, so only whole ones count.
    rankings = [ranked, *(ranking for ranking, is_whole in others if is_whole)]
    ranks = [{candidate: rank for rank, candidate in enumerate(ranking)} for ranking in rankings]
    return sorted(ranked, key=lambda candidate: sum(rank_of[candidate] for rank_of in ranks))
