"""Small patterns over asyncio tasks."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[object]], at_once: int) -> None:
    """Starts the items in order. The first failure cancels the rest, and is raised as it is."""
    waiting = iter(items)

    async def take_turns() -> None:
        for item in waiting:
            await work(item)

    turns = [asyncio.create_task(take_turns()) for _ in range(at_once)]
    try:
        await asyncio.gather(*turns)
    finally:
        for turn in turns:
            turn.cancel()


async def first_of(*awaitables: Awaitable[T]) -> T:
    """The outcome of whichever ends first. The others are cancelled."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()
