"""Small tools for concurrent work: task patterns, back-off, a priority semaphore, and the count of cores."""

import asyncio
import contextlib
import heapq
import itertools
import math
import os
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

# Plain Python work on this many documents takes a millisecond or two.
SLICE_ITEMS = 1000

CGROUP_MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroups v2 and v1: the controller's folder, and the files that hold a quota and then its period.
QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[object]], at_once: int) -> None:
    """Runs `work` on the items in order, `at_once` at a time. The first failure cancels the rest."""
    waiting = iter(items)

    async def work_through_items() -> None:
        for item in waiting:
            await work(item)

    tasks = [asyncio.create_task(work_through_items()) for _ in range(at_once)]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def in_slices(items: Sequence[T]) -> AsyncIterator[Sequence[T]]:
    """Slices of the items, with a turn for other tasks after each. A short sequence never waits.

    For Python code this is better than a thread, which would hold the GIL for 5 ms at a time.
    """
    if len(items) <= SLICE_ITEMS:
        yield items
        return
    for start in range(0, len(items), SLICE_ITEMS):
        yield items[start : start + SLICE_ITEMS]
        await asyncio.sleep(0)


async def first_of(*awaitables: Awaitable[T]) -> T:
    """The outcome of whichever ends first. The others are cancelled."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()


def backoff_delays(first_s: float, max_s: float, jitter: float = 0) -> Iterator[float]:
    """Exponential back-off: endless delays that double up to `max_s`, each varied by the share `jitter`."""
    delay_s = first_s
    while True:
        yield min(delay_s * random.uniform(1 - jitter, 1 + jitter), max_s)
        delay_s = min(2 * delay_s, max_s)


class PrioritySemaphore:
    """A semaphore that serves the waiter that is due first."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()

    @contextlib.asynccontextmanager
    async def held(self, due_at: float) -> AsyncIterator[None]:
        granted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (due_at, next(self._arrivals), granted))
        self._grant()
        try:
            await granted
            yield
        finally:
            # Also if the waiter was cancelled just after it was granted.
            if granted.done() and not granted.cancelled():
                self._free += 1
                self._grant()

    def _grant(self) -> None:
        while self._free and self._waiting:
            _, _, granted = heapq.heappop(self._waiting)
            if not granted.cancelled():
                self._free -= 1
                granted.set_result(None)


def usable_cores() -> int:
    """The cores that this process can keep busy: OMP_NUM_THREADS, or else by its affinity and CPU quota."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    if chosen.isdecimal() and int(chosen) > 0:
        return int(chosen)
    if not CGROUP_MEMBERSHIP.exists():
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *map(math.ceil, _quotas())])


def _quotas() -> Iterator[float]:
    """In cores, from the process's cgroup and those above it. A container sees only the top one."""
    for line in CGROUP_MEMBERSHIP.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        for controller in QUOTA_FILES.keys() & controllers.split(","):
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with contextlib.suppress(OSError):
                    files = [CGROUPS / controller / folder / name for name in QUOTA_FILES[controller]]
                    quota, period = " ".join(file.read_text() for file in files).split()
                    if quota.isdecimal():  # No limit is "max" or -1.
                        yield int(quota) / int(period)
