"""The quality of rankings query by query, from ir-measures, and whether two systems differ."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal, Self

import ir_measures
import numpy as np
from ir_measures import RR, R, Success, nDCG
from scipy import stats

from rerankq.offline.datasets import Collection, document_ids
from rerankq.offline.replay import Cost

CONFIDENCE = 0.95
# With fewer queries than this, an interval says more about luck than about a system.
MIN_QUERIES = 10
NEGLIGIBLE = 0.01

Verdict = Literal["better", "worse", "same", "too_few_queries"]

TOP = 10
NDCG = f"nDCG@{TOP}"
DEFAULT_K = 5

Ranking = Sequence[int]
"""Indexes into a request's documents, best first."""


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
        margin = float(stats.t.ppf((1 + CONFIDENCE) / 2, count - 1) * changes.std(ddof=1) / count**0.5)
        return cls(mean, mean - margin, mean + margin, count)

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


@dataclass(frozen=True)
class Measurement:
    """One system's quality and cost on every query of a collection."""

    rankings: dict[str, list[str]]
    """Document ids, by query id."""
    quality: dict[str, list[float]]
    """Each query's value, by the metric's name."""
    costs: list[Cost] = field(default_factory=list)
    """Empty for the first stage, whose cost is not known here."""

    @property
    def means(self) -> dict[str, float]:
        return {name: fmean(values) for name, values in self.quality.items()}

    @property
    def cost_by_query(self) -> dict[str, list[float]]:
        return {
            "latency_ms": [cost.seconds * 1000 for cost in self.costs],
            "calls": [cost.calls for cost in self.costs],
        }

    @property
    def calls(self) -> float:
        return fmean(self.cost_by_query["calls"])

    @property
    def repair_rate(self) -> float:
        total = sum(self.costs, Cost())
        return total.repaired / (total.replies or 1)

    def latency_ms(self, percentile: int = 50) -> float:
        return float(np.percentile(self.cost_by_query["latency_ms"], percentile))

    def as_json(self) -> dict[str, Any]:
        if not self.costs:
            return self.means
        latency = {f"p{percentile}": self.latency_ms(percentile) for percentile in (50, 95)}
        return self.means | {"latency_ms": latency, "calls": self.calls, "repair_rate": self.repair_rate}

    def change_from(self, before: "Measurement") -> Difference:
        """In nDCG, the metric that verdicts go by."""
        return Difference.of(before.quality[NDCG], self.quality[NDCG])


class Evaluator:
    """Measures rankings against a collection's judgments. `k` is the K of hit@K."""

    def __init__(self, collection: Collection, k: int) -> None:
        self.collection = collection
        self.k = k
        self.pool = max(len(request.documents) for request in collection.requests)
        self.hit, self.recall = f"hit@{k}", f"recall@{self.pool}"
        self._ids = {str(request.id): document_ids(request) for request in collection.requests}
        grade = collection.min_grade
        self._measures = {
            NDCG: nDCG @ TOP,
            "MRR": RR(rel=grade),
            self.hit: Success(rel=grade) @ k,
            self.recall: R(rel=grade) @ self.pool,
        }
        self._ir_evaluator = ir_measures.evaluator(self._measures.values(), collection.qrels)
        self.first_stage = self.measure([range(len(ids)) for ids in self._ids.values()])

    def measure(self, rankings: Sequence[Ranking], costs: Sequence[Cost] = ()) -> Measurement:
        """`rankings` and `costs` have an entry for each of the collection's requests."""
        # An id that is in a pool twice counts once, where it comes first.
        named = {
            query_id: list(dict.fromkeys(ids[index] for index in ranking))
            for (query_id, ids), ranking in zip(self._ids.items(), rankings, strict=True)
        }
        run = {query_id: {id_: float(-at) for at, id_ in enumerate(ids)} for query_id, ids in named.items()}
        found = {(each.measure, each.query_id): each.value for each in self._ir_evaluator.iter_calc(run)}
        quality = {
            name: [float(found[measure, query_id]) for query_id in run]
            for name, measure in self._measures.items()
        }
        pools = map(self.collection.relevance, self.collection.requests)
        hits = quality[self.hit]
        quality["gap"] = [recall - hit for recall, hit in zip(quality[self.recall], hits, strict=True)]
        quality["missed"] = [float(any(pool) and not hit) for pool, hit in zip(pools, hits, strict=True)]
        return Measurement(named, quality, list(costs))
