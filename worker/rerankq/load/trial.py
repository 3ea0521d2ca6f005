"""The figures of one run at one rate."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, Self

from rerankq.load.open_loop import Timed
from rerankq.messages import Result

STATUSES = ("ok", "partial", "fallback", "error", "timeout")
PERCENTILES = {"p50": 0.5, "p95": 0.95, "p99": 0.99, "max": 1.0}
# A rate holds a deadline if this share of its requests are ranked in full by then.
HOLDING_SHARE = 0.99


class Reply(NamedTuple):
    """What is kept of a result. Keeping them whole would make the collector's pauses look like latency."""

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
    def of(cls, calls: list[Timed[Reply]], rate: float, deadline_ms: float | None) -> Self:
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


def _holds(calls: list[Timed[Reply]], deadline_ms: float) -> bool:
    good = sum(call.outcome.status == "ok" and call.ended_s * 1000 <= deadline_ms for call in calls)
    return good / len(calls) >= HOLDING_SHARE


def _percentile(ascending: list[float], share: float) -> float:
    return ascending[math.ceil(share * len(ascending)) - 1]
