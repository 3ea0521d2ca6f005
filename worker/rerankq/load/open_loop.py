"""Open-loop arrivals: calls start on schedule, however many earlier ones are still unanswered."""

import asyncio
import itertools
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


@dataclass(frozen=True, slots=True)
class Timed(Generic[Outcome]):
    """`started_s` and `ended_s` count from when the call was due, so a stall in the driver hides no wait."""

    outcome: Outcome
    due_s: float
    """From the start of the run."""
    started_s: float
    ended_s: float


async def drive(
    call: Callable[[Item], Awaitable[Outcome]], items: Sequence[Item], rate: float
) -> list[Timed[Outcome]]:
    """Call for each item, `rate` a second, and return the outcomes in the items' order."""
    origin = time.monotonic()

    async def timed(item: Item, due_s: float) -> Timed[Outcome]:
        started_s = time.monotonic() - origin - due_s
        return Timed(await call(item), due_s, started_s, time.monotonic() - origin - due_s)

    calls = []
    async with asyncio.TaskGroup() as tasks:
        for item, due_s in zip(items, arrivals(len(items), rate), strict=True):
            await asyncio.sleep(origin + due_s - time.monotonic())
            calls.append(tasks.create_task(timed(item, due_s)))
    return [each.result() for each in calls]


def arrivals(count: int, rate: float) -> list[float]:
    """Poisson arrivals, scaled so that their mean rate is exact. The same ones on every run."""
    chance = random.Random(0)
    offsets = list(itertools.accumulate(chance.expovariate(1) for _ in range(count)))
    return [offset / offsets[-1] * count / rate for offset in offsets]
