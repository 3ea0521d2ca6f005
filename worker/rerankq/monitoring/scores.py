"""A histogram of scores. prometheus_client's own would take longer over them than the rest of a result."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily

# Finer at the ends, where a classifier puts most of its scores.
BOUNDS = (0.0001, 0.001, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99, 0.999)


class ScoreCounts:
    def __init__(self) -> None:
        self.by_bucket = [0] * (len(BOUNDS) + 1)
        self.sum = 0.0

    def observe(self, scores: list[float]) -> None:
        by_bucket = self.by_bucket
        for score in scores:
            by_bucket[bisect_left(BOUNDS, score)] += 1
        self.sum += sum(scores)


class ScoreHistogram:
    """Takes no locks, so it is observed and collected on one thread."""

    def __init__(self, name: str, meaning: str, labels: Sequence[str]) -> None:
        self._name, self._meaning, self._labels = name, meaning, labels
        self._children: dict[tuple[str, ...], ScoreCounts] = defaultdict(ScoreCounts)

    def labels(self, *values: str) -> ScoreCounts:
        return self._children[values]

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._meaning, labels=self._labels)
        for values, counts in self._children.items():
            buckets = zip([*map(str, BOUNDS), "+Inf"], accumulate(counts.by_bucket), strict=True)
            family.add_metric(values, list(buckets), counts.sum)
        yield family
