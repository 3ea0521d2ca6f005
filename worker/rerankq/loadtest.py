"""`rerankq load`: sends requests at a fixed rate, and searches for the highest rate that meets a deadline."""

import asyncio
import itertools
import math
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Self, TypeVar

from rerankq.console import Table, print_json, print_lines, print_note, print_table
from rerankq.logs import log
from rerankq.request_files import open_input, read_requests
from rerankq_client.client import RerankClient
from rerankq_client.errors import RerankqError, RerankTimeoutError
from rerankq_client.messages import Request, Result
from rerankq_client.settings import Limits

Item = TypeVar("Item")
Returned = TypeVar("Returned")

STATUSES = ("ok", "partial", "fallback", "error", "timeout")
PERCENTILES = {"p50": 0.5, "p95": 0.95, "p99": 0.99, "max": 1.0}
# A rate holds a deadline if this share of its requests are ranked in full by then.
MIN_ON_TIME_SHARE = 0.99

BISECTION_STOP_RATIO = 1.1

MAX_REQUESTS_READ = 2000
MAX_REQUESTS_A_TRIAL = 1_000_000
NOTABLE_DRIVER_DELAY_MS = 50


@dataclass(frozen=True, slots=True)
class TimedCall(Generic[Returned]):
    """A call's outcome and times. They count from when it was due, so a stall in the sender hides no wait."""

    outcome: Returned
    due_s: float
    """From the start of the run."""
    started_s: float
    ended_s: float


async def run_open_loop(
    call: Callable[[Item], Awaitable[Returned]], items: Sequence[Item], rate: float
) -> list[TimedCall[Returned]]:
    """Calls for each item at `rate` a second, however many calls are unanswered. Outcomes are in order."""
    origin = time.monotonic()

    async def timed(item: Item, due_s: float) -> TimedCall[Returned]:
        started_s = time.monotonic() - origin - due_s
        return TimedCall(await call(item), due_s, started_s, time.monotonic() - origin - due_s)

    calls = []
    async with asyncio.TaskGroup() as tasks:
        for item, due_s in zip(items, arrivals(len(items), rate), strict=True):
            await asyncio.sleep(origin + due_s - time.monotonic())
            calls.append(tasks.create_task(timed(item, due_s)))
    return [each.result() for each in calls]


def arrivals(count: int, rate: float) -> list[float]:
    """Poisson arrivals, scaled so that their mean rate is exact. The same ones on every run."""
    rng = random.Random(0)
    offsets = list(itertools.accumulate(rng.expovariate(1) for _ in range(count)))
    return [offset / offsets[-1] * count / rate for offset in offsets]


class ResultSummary(NamedTuple):
    """What is kept of a result. With whole results, garbage collection would add to the latency."""

    status: str
    scored: int = 0
    cached: int = 0

    @classmethod
    def of(cls, result: Result) -> Self:
        return cls(
            "timeout" if result.reason == "timeout" else result.status,
            sum(stage.scored for stage in result.stages),
            sum(stage.cached for stage in result.stages),
        )


@dataclass(frozen=True)
class Trial:
    """The figures of one run at one rate."""

    rate: float
    requests: int
    results_per_second: float
    scores_per_second: float
    cached_share: float
    statuses: dict[str, float]
    latency_ms: dict[str, float]
    driver_delay_ms: float
    """How late this program sent its requests, at the 99th percentile."""
    holds: bool | None
    """Null with no deadline."""

    @classmethod
    def of(cls, calls: list[TimedCall[ResultSummary]], rate: float, deadline_ms: float | None) -> Self:
        statuses = Counter(call.outcome.status for call in calls)
        scored = sum(call.outcome.scored for call in calls)
        seconds = max(call.due_s + call.ended_s for call in calls)
        latencies_ms = sorted(call.ended_s * 1000 for call in calls)
        return cls(
            rate=rate,
            requests=len(calls),
            results_per_second=(len(calls) - statuses["timeout"]) / seconds,
            scores_per_second=scored / seconds,
            cached_share=sum(call.outcome.cached for call in calls) / max(scored, 1),
            statuses={status: statuses[status] / len(calls) for status in STATUSES},
            latency_ms={name: _percentile(latencies_ms, share) for name, share in PERCENTILES.items()},
            driver_delay_ms=_percentile(sorted(call.started_s * 1000 for call in calls), 0.99),
            holds=None if deadline_ms is None else _holds(calls, deadline_ms),
        )


def _holds(calls: list[TimedCall[ResultSummary]], deadline_ms: float) -> bool:
    good = sum(call.outcome.status == "ok" and call.ended_s * 1000 <= deadline_ms for call in calls)
    return good / len(calls) >= MIN_ON_TIME_SHARE


def _percentile(ascending: list[float], share: float) -> float:
    return ascending[math.ceil(share * len(ascending)) - 1]


async def search_rates(run: Callable[[float], Awaitable[Trial]], rate: float, max_trials: int) -> list[Trial]:
    """Doubles or halves the rate until one meets the deadline and one does not, and then bisects.

    With no deadline there is no limit to find, so there is one trial.
    """
    highest_passing, lowest_failing = 0.0, math.inf
    trials: list[Trial] = []
    while len(trials) < max_trials:
        trials.append(trial := await run(rate))
        if trial.holds:
            highest_passing = rate
        else:
            lowest_failing = rate
        # One request alone cannot be made any lighter.
        fails_with_one_request = not trial.holds and trial.requests == 1
        if (
            trial.holds is None
            or fails_with_one_request
            or lowest_failing <= BISECTION_STOP_RATIO * highest_passing
        ):
            break
        rate = 2 * highest_passing if lowest_failing == math.inf else (highest_passing + lowest_failing) / 2
    return trials


def read_sample(file: str, limits: Limits) -> list[Request]:
    requests = []
    for item in itertools.islice(read_requests(open_input(file), limits), MAX_REQUESTS_READ):
        if isinstance(item, Request):
            requests.append(item)
        elif item.error:
            raise RerankqError(item.error.message)
    if not requests:
        raise RerankqError(f"there are no requests in {file}")
    return requests


@dataclass(frozen=True)
class LoadTest:
    """Sends a file's requests to running workers, over and over."""

    client: RerankClient
    requests: list[Request]
    seconds: float
    deadline_ms: float | None
    may_hit_cache: bool

    async def run(self, rate: float, max_trials: int) -> list[Trial]:
        async with self.client:
            return await search_rates(self._run_trial, rate, max_trials)

    async def _run_trial(self, rate: float) -> Trial:
        if rate * self.seconds > MAX_REQUESTS_A_TRIAL:
            raise RerankqError(f"--rate times --seconds may be {MAX_REQUESTS_A_TRIAL:,} requests at most")
        print_note(f"sending {rate:.4g} requests/s for {self.seconds:g} s")
        await self._warm_up()
        requests = list(itertools.islice(itertools.cycle(self.requests), math.ceil(rate * self.seconds)))
        trial = Trial.of(await run_open_loop(self._send, requests, rate), rate, self.deadline_ms)
        if trial.driver_delay_ms > NOTABLE_DRIVER_DELAY_MS:
            log.warning(
                "requests were sent late, so this program may be the bottleneck",
                ms=round(trial.driver_delay_ms),
            )
        return trial

    async def _warm_up(self) -> None:
        """Waits for one result with no deadline. Raises if there is no worker, or it refuses the request."""
        no_deadline = self.requests[0].model_copy(update={"deadline_ms": None, "deadline_at": None})
        if error := (await self.client.submit(no_deadline)).error:
            raise RerankqError(f"the first request was refused: {error.message}")

    async def _send(self, request: Request) -> ResultSummary:
        changes: dict[str, Any] = {}
        if self.deadline_ms is not None:
            changes |= {"deadline_ms": self.deadline_ms, "deadline_at": None}
        if not self.may_hit_cache:
            changes["query"] = f"{request.query} {random.randrange(10**6)}"
        try:
            return ResultSummary.of(await self.client.submit(request.model_copy(update=changes)))
        except RerankTimeoutError:
            return ResultSummary("timeout")


# The report


def print_trials(trials: list[Trial], deadline_ms: float | None, *, as_json: bool) -> None:
    if as_json:
        print_json({"deadline_ms": deadline_ms, "highest_rate": _highest_rate(trials), "trials": trials})
        return
    columns = [_figures(trial) for trial in sorted(trials, key=lambda trial: trial.rate)]
    header, *rows = ([heading, *(column[heading] for column in columns)] for heading in columns[0])
    print_table(Table("Load test", header, rows, "Latency counts from when a request was due."))
    if deadline_ms is not None:
        print_lines(_verdict(trials, deadline_ms))


def _figures(trial: Trial) -> dict[str, str]:
    return {
        "sent/s": f"{trial.rate:.4g}",
        "results/s": f"{trial.results_per_second:.1f}",
        "scores/s": f"{trial.scores_per_second:.0f}",
        "cached": f"{trial.cached_share:.1%}",
        **{f"{name} ms": f"{ms:.0f}" for name, ms in trial.latency_ms.items()},
        **{status: f"{share:.1%}" for status, share in trial.statuses.items()},
        **({} if trial.holds is None else {"holds": "yes" if trial.holds else "no"}),
    }


def _verdict(trials: list[Trial], deadline_ms: float) -> str:
    goal = f"{MIN_ON_TIME_SHARE:.0%} ok within {deadline_ms:g} ms"
    if (rate := _highest_rate(trials)) is None:
        return f"No rate that was tried had {goal}."
    caveat = " No higher one was tried." if all(trial.holds for trial in trials) else ""
    return f"The highest rate with {goal} is {rate:.4g} requests/s.{caveat}"


def _highest_rate(trials: list[Trial]) -> float | None:
    return max((trial.rate for trial in trials if trial.holds), default=None)
