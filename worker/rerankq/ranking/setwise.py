"""Setwise ranking: a judge picks the best of a few candidates at a time."""

from rerankq.ranking.panel import Panel, best_first
from rerankq.ranking.tournament import best_of


async def rank_setwise(panel: Panel, set_size: int, top_k: int) -> list[int]:
    async def pick_winners(groups: list[list[int]]) -> list[int | None]:
        verdicts = zip(groups, await panel.weigh(groups), strict=True)
        return [best_first(group, weights)[0] if weights else None for group, weights in verdicts]

    return await best_of(panel, top_k, set_size, pick_winners)
