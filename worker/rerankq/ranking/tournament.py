"""Finds the best few candidates by knockout, for pairwise and setwise ranking."""

from collections.abc import Awaitable, Callable

PickWinners = Callable[[list[list[int]]], Awaitable[list[int]]]


async def best_of(count: int, top_k: int, group_size: int, pick_winners: PickWinners) -> list[int]:
    """The best `top_k` in order, then the rest as they were.

    A round's groups go out together. Once a champion leaves, only the groups that it played in change,
    so only those are played again.
    """
    winners: dict[tuple[int, ...], int] = {}
    field: list[int | None] = list(range(count))
    top: list[int] = []
    while len(top) < min(top_k, count):
        contenders = field
        while len(contenders) > 1:
            brackets = (
                contenders[start : start + group_size] for start in range(0, len(contenders), group_size)
            )
            groups = [
                tuple(candidate for candidate in bracket if candidate is not None) for bracket in brackets
            ]
            unplayed = [group for group in groups if len(group) > 1 and group not in winners]
            winners.update(zip(unplayed, await pick_winners(list(map(list, unplayed))), strict=True))
            contenders = [winners.get(group, group[0]) if group else None for group in groups]
        champion = next(candidate for candidate in contenders if candidate is not None)
        top.append(champion)
        field[champion] = None
    return top + [candidate for candidate in field if candidate is not None]
