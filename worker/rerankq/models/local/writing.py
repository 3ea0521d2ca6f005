"""Has a local model write a ranking such as [2] > [1], asking it only where it has a choice.

The brackets, and the last label, are written for it, several tokens to a step. A model whose own greedy
reply is a permutation gives exactly that reply. Any other gets its likeliest label among those left.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

AFTER_LABEL = "] > ["

Choose = Callable[[list[int], list[int]], Awaitable[int | None]]
"""Given the tokens written since the last call, and those allowed next: the model's pick, or None to stop."""


async def write_ranking(spellings: Sequence[tuple[int, ...]], choose: Choose) -> AsyncIterator[int]:
    """Yield the labels' places, best first. Each spelling is a label and then AFTER_LABEL."""
    left = list(range(len(spellings)))
    unseen: list[int] = []
    while left:
        possible, depth = left, 0
        while len(possible) > 1:
            allowed = sorted({spellings[place][depth] for place in possible})
            token: int | None = allowed[0]
            if len(allowed) > 1:
                token, unseen = await choose(unseen, allowed), []
            if token is None:
                return
            unseen.append(token)
            possible = [place for place in possible if spellings[place][depth] == token]
            depth += 1
        [chosen] = possible
        unseen += spellings[chosen][depth:]
        left = [place for place in left if place != chosen]
        yield chosen
