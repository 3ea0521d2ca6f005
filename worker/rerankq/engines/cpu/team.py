"""A team of threads, as in OpenMP: how they divide one kernel's work, and synchronize without the GIL."""

from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np
from numba import types

from rerankq.engines.cpu import llvm
from rerankq.engines.cpu.jit import Array, inline
from rerankq.engines.cpu.llvm import intrinsic

# The places in a team's counters.
ARRIVALS, IS_ABANDONED, CLAIMS = 0, 1, 2
# A wait is mostly over in microseconds. After about a millisecond the core is given up, since a member that
# has lost its own to another process could use it.
YIELDS_BEFORE_SLEEP, SLEEP_US = 2000, 50

sched_yield = types.ExternalFunction("sched_yield", types.intc())
usleep = types.ExternalFunction("usleep", types.intc(types.intc))


class Team(NamedTuple):
    """One thread's view of the threads that run a kernel together."""

    member: int
    size: int
    counters: Array
    """Shared by all members, and zero at the start of a call."""


ALONE = Team(0, 1, np.zeros(0, np.int64))


class TeamThreads:
    """Runs a kernel on `size` threads at once, of which the caller's is the first."""

    def __init__(self, size: int, queues: int) -> None:
        # A pool each, since a pool of several might give two members one thread.
        self._others = [futures.ThreadPoolExecutor(1, "team") for _ in range(size - 1)]
        self._size, self._queues = size, queues

    def run(self, work: Callable[[Team], None]) -> None:
        counters = np.zeros(CLAIMS + self._queues, np.int64)
        first, *others = (Team(member, self._size, counters) for member in range(self._size))
        running = []
        try:
            for thread, team in zip(self._others, others, strict=True):
                running.append(thread.submit(_work_or_abandon, work, team))
            work(first)
        except BaseException:
            counters[IS_ABANDONED] = True
            raise
        finally:
            futures.wait(running)
        for member in running:
            member.result()

    def close(self) -> None:
        for thread in self._others:
            thread.shutdown(wait=False)


def _work_or_abandon(work: Callable[[Team], None], team: Team) -> None:
    try:
        work(team)
    except BaseException:
        team.counters[IS_ABANDONED] = True  # Or the others would wait for this member for ever.
        raise


@inline
def single_thread(team: Team) -> Team:
    return Team(0, 1, team.counters)


@inline
def thread_range(team: Team, count: int) -> tuple[int, int]:
    """The start and the end of this member's part of `count` things."""
    return count * team.member // team.size, count * (team.member + 1) // team.size


@inline
def claim(team: Team, queue: int) -> int:
    """0 for the first member that asks of this queue, then 1, and so on."""
    return increment(team.counters, CLAIMS + queue)


@inline
def barrier(team: Team) -> None:
    """Returns once all members have called it, or the call has been abandoned."""
    if team.size == 1:
        return
    all_arrived = (increment(team.counters, ARRIVALS) // team.size + 1) * team.size
    wait_for_count(team, team.counters, ARRIVALS, all_arrived)


@inline
def increment(counters: Array, place: int) -> int:
    """Adds 1 atomically, and returns the count before."""
    return _fetch_and_add(counters, place, 1)


@inline
def wait_for_count(team: Team, counters: Array, place: int, count: int) -> None:
    """Returns once a counter has reached `count`, or the call has been abandoned."""
    yields = 0
    while _fetch_and_add(counters, place, 0) < count and not team.counters[IS_ABANDONED]:
        yields += 1
        if yields < YIELDS_BEFORE_SLEEP:
            sched_yield()
        else:
            usleep(SLEEP_US)


@intrinsic
def _fetch_and_add(_: Any, counters: Any, place: Any, amount: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = llvm.element(context, builder, counters, *values[:2])
        return builder.atomic_rmw("add", address, values[2], "seq_cst")

    return types.int64(counters, types.intp, types.int64), build
