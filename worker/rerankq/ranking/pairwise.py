"""Pairwise and setwise ranking, and the tournament sort by which both find the top few candidates."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from rerankq.concurrency import in_slices
from rerankq.config import PairwiseConfig, SetwiseConfig
from rerankq.ranking.comparator import Comparator, ComparisonMethod, best_first

PickWinners = Callable[[list[list[int]]], Awaitable[list[int | None]]]
"""Gives each group's winner, or None if that could not be decided."""


@dataclass(frozen=True)
class Pairwise(ComparisonMethod):
    """The pairwise ranking method: a judge compares two candidates at a time."""

    config: PairwiseConfig

    async def order(self, comparator: Comparator) -> list[int]:
        if self.config.all_pairs:
            return await _rank_all_pairs(comparator)

        async def pick_winners(pairs: list[list[int]]) -> list[int | None]:
            winners: list[int | None] = []
            for (first, second), preference in zip(pairs, await comparator.preferences(pairs), strict=True):
                if preference is None:
                    winners.append(None)
                else:
                    winners.append(first if preference >= 0 else second)
            return winners

        return await _tournament(comparator, self.config.top_k, 2, pick_winners)

    def comparisons_needed(self, candidate_count: int) -> float:
        if self.config.all_pairs:
            return candidate_count * (candidate_count - 1)
        return 2 * _tournament_comparisons(candidate_count, self.config.top_k, 2)


@dataclass(frozen=True)
class Setwise(ComparisonMethod):
    """The setwise ranking method: a judge picks the best of a few candidates at a time."""

    config: SetwiseConfig

    async def order(self, comparator: Comparator) -> list[int]:
        async def pick_winners(groups: list[list[int]]) -> list[int | None]:
            answers = list(zip(groups, await comparator.compare(groups), strict=True))
            return [
                best_first(group, scores)[0] if scores else None
                async for some in in_slices(answers)
                for group, scores in some
            ]

        return await _tournament(comparator, self.config.top_k, self.config.set_size, pick_winners)

    def comparisons_needed(self, candidate_count: int) -> float:
        return _tournament_comparisons(candidate_count, self.config.top_k, self.config.set_size)


async def _rank_all_pairs(comparator: Comparator) -> list[int]:
    """Ranks by each candidate's mean margin over the others."""
    # In this order, a deadline leaves every pair among the first few candidates compared.
    pairs = [(a, b) for b in range(comparator.candidate_count) for a in range(b)]
    margins: dict[int, list[float]] = {}
    for (a, b), preference in zip(pairs, await comparator.preferences(pairs), strict=True):
        if preference is not None:
            margins.setdefault(a, []).append(preference)
            margins.setdefault(b, []).append(-preference)
    # A candidate with few comparisons could come first by chance.
    most_comparisons = max(map(len, margins.values()), default=0)
    compared = sorted(candidate for candidate, own in margins.items() if 2 * len(own) >= most_comparisons)
    return best_first(compared, [sum(margins[candidate]) / len(margins[candidate]) for candidate in compared])


async def _tournament(
    comparator: Comparator, top_k: int, group_size: int, pick_winners: PickWinners
) -> list[int]:
    """Tournament sort. Returns the best `top_k`, then the other compared candidates as they were.

    A round's comparisons are sent together. When a winner is removed, only its own groups are compared again.
    """
    rounds: list[list[int | None]] = [list(range(comparator.candidate_count))]
    compared: set[int] = set()

    async def run_round(candidates: list[int | None], group_numbers: Sequence[int]) -> list[int | None]:
        groups = [
            [each for each in candidates[number * group_size : (number + 1) * group_size] if each is not None]
            async for numbers in in_slices(group_numbers)
            for number in numbers
        ]
        winners = iter(await pick_winners([group for group in groups if len(group) > 1]))
        advancing: list[int | None] = []
        for group in groups:
            winner = next(winners) if len(group) > 1 else None
            if winner is None:
                # With no decision, the earlier order stands.
                advancing.append(group[0] if group else None)
            else:
                advancing.append(winner)
                compared.update(group)
        return advancing

    while len(rounds[-1]) > 1:
        rounds.append(await run_round(rounds[-1], range(math.ceil(len(rounds[-1]) / group_size))))
    top: list[int] = []
    while (winner := rounds[-1][0]) is not None:
        top.append(winner)
        rounds[0][winner] = None
        if len(top) == top_k:
            break
        if comparator.is_out_of_time:
            comparator.mark_incomplete()
            break
        for number in range(1, len(rounds)):
            group_number = winner // group_size**number
            [rounds[number][group_number]] = await run_round(rounds[number - 1], [group_number])
    return [candidate for candidate in top if candidate in compared] + sorted(compared.difference(top))


def _tournament_comparisons(candidate_count: int, top_k: int, group_size: int) -> float:
    return candidate_count / (group_size - 1) + top_k * math.log(max(candidate_count, 1), group_size)
