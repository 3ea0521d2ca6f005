"""Whether two systems differ, going by a paired interval over queries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
# With fewer queries than this, an interval says more about luck than about a system.
MIN_QUERIES = 10
NEGLIGIBLE = 0.01

Verdict = Literal["better", "worse", "same", "too_few_queries"]


@dataclass(frozen=True)
class Difference:
    """The mean of the queries' differences, with Student's t interval. One query has no interval."""

    mean: float
    low: float | None
    high: float | None
    queries: int

    @classmethod
    def of(cls, before: Sequence[float], after: Sequence[float]) -> Self:
        changes = np.subtract(after, before)
        mean, count = float(changes.mean()), len(changes)
        if count < 2:
            return cls(mean, None, None, count)
        reach = float(stats.t.ppf((1 + CONFIDENCE) / 2, count - 1) * changes.std(ddof=1) / count**0.5)
        return cls(mean, mean - reach, mean + reach, count)

    @property
    def verdict(self) -> Verdict:
        """For a metric of which more is better."""
        if self.queries < MIN_QUERIES or self.low is None or self.high is None:
            return "too_few_queries"
        if self.low > 0 or self.high < 0:
            return "better" if self.mean > 0 else "worse"
        return "same" if max(-self.low, self.high) <= NEGLIGIBLE else "too_few_queries"

    def __str__(self) -> str:
        interval = "" if self.low is None else f" [{self.low:+.3f}, {self.high:+.3f}]"
        return f"{self.mean:+.3f}{interval}"


def differences(
    before: Mapping[str, Sequence[float]], after: Mapping[str, Sequence[float]]
) -> dict[str, Difference]:
    return {name: Difference.of(values, after[name]) for name, values in before.items()}
