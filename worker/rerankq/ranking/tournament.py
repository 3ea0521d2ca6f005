"""Finds the best few candidates by knockout, for pairwise and setwise ranking."""

from collections.abc import Awaitable, Callable, Iterable

from rerankq.ranking.panel import Panel

PickWinners = Callable[[list[list[int]]], Awaitable[list[int | None]]]
"""Each group's winner, or None where that could not be decided."""


async def best_of(panel: Panel, top_k: int, group_size: int, pick_winners: PickWinners) -> list[int]:
    """The best `top_k` in order, then the others who played a decided game, as they were.

    A round's groups go out together. Once a champion leaves, only the games that it played are replayed.
    """
    rounds: list[list[int | None]] = [list(range(panel.size))]
    played: set[int] = set()

    async def play(entrants: list[int | None], games: Iterable[int]) -> list[int | None]:
        brackets = (entrants[game * group_size : (game + 1) * group_size] for game in games)
        groups = [[entrant for entrant in bracket if entrant is not None] for bracket in brackets]
        winners = iter(await pick_winners([group for group in groups if len(group) > 1]))
        advancing: list[int | None] = []
        for group in groups:
            winner = next(winners) if len(group) > 1 else None
            played.update(() if winner is None else group)
            # In an undecided game, the earlier order stands.
            advancing.append(next(iter(group), None) if winner is None else winner)
        return advancing

    while len(rounds[-1]) > 1:
        rounds.append(await play(rounds[-1], range(-(-len(rounds[-1]) // group_size))))
    top: dict[int, None] = {}
    while (champion := rounds[-1][0]) is not None:
        top[champion] = rounds[0][champion] = None
        if len(top) == top_k:
            break
        if panel.is_out_of_time:
            panel.fall_short()
            break
        for number in range(1, len(rounds)):
            game = champion // group_size**number
            [rounds[number][game]] = await play(rounds[number - 1], [game])
    return [candidate for candidate in (*top, *sorted(played - top.keys())) if candidate in played]
