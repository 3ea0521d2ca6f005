"""Pairwise ranking: a judge compares two candidates at a time, in both orders against position bias."""

from collections.abc import Sequence

from rerankq.ranking.panel import Panel, best_first
from rerankq.ranking.pool import probability
from rerankq.ranking.tournament import best_of


async def preferences(panel: Panel, pairs: Sequence[Sequence[int]]) -> list[float | None]:
    """For each pair, from 1 (the first is better) to -1 (the second is). None without both answers."""
    weights = await panel.weigh([order for a, b in pairs for order in ((a, b), (b, a))])
    return [
        probability(forward[0] - forward[1]) - probability(backward[0] - backward[1])
        if forward and backward
        else None
        for forward, backward in zip(weights[::2], weights[1::2], strict=True)
    ]


async def rank_all_pairs(panel: Panel) -> list[int]:
    # In this order, a deadline leaves every pair among the first few candidates compared.
    pairs = [(a, b) for b in range(panel.size) for a in range(b)]
    margins: dict[int, list[float]] = {}
    for (a, b), preference in zip(pairs, await preferences(panel, pairs), strict=True):
        if preference is not None:
            margins.setdefault(a, []).append(preference)
            margins.setdefault(b, []).append(-preference)
    # A candidate that met only a few of the others could come first on one lucky win.
    most = max(map(len, margins.values()), default=0)
    compared = sorted(candidate for candidate, own in margins.items() if 2 * len(own) >= most)
    return best_first(compared, [sum(margins[candidate]) / len(margins[candidate]) for candidate in compared])


async def rank_pairwise_top(panel: Panel, top_k: int) -> list[int]:
    async def pick_winners(pairs: list[list[int]]) -> list[int | None]:
        verdicts = zip(pairs, await preferences(panel, pairs), strict=True)
        return [None if preference is None else b if preference < 0 else a for (a, b), preference in verdicts]

    return await best_of(panel, top_k, 2, pick_winners)
