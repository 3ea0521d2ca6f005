"""Every metric that a worker exports, and how a result is counted. No label comes from a request."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import HistogramMetricFamily

from rerankq.config import PipelineConfig
from rerankq.reranker import CompletedRequest, effective_deadline_s
from rerankq_client.messages import Ranked, Reason, StageReport

SECONDS_BUCKETS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.4, 0.6, 1, 2.5, 5, 15, 60, 300)
TOKEN_BUCKETS = [2**power for power in range(6, 18)]
REQUEST_BUCKETS = [2**power for power in range(10)]

ROUTE_LABELS = ("traffic", "pipeline")
STAGE_LABELS = ("pipeline", "stage", "model")
MODEL_LABELS = ("model",)

# Finer at the ends, where a classifier puts most of its scores.
SCORE_BUCKETS = (0.0001, 0.001, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99, 0.999)

TRAFFIC_LABELS = {False: "live", True: "bulk"}
PHASES = ("queue", "rerank", "publish", "total")
OUTCOMES = [
    ("ok", None),
    *(
        (status, reason)
        for status in ("partial", "fallback")
        for reason in get_args(Reason)
        if reason != "timeout"
    ),
]


class Metrics:
    """A worker's metrics, in a registry of their own."""

    def __init__(self) -> None:
        # They would double the number of series.
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter, histogram, gauge = self._counter, self._histogram, self._gauge

        self.results = counter(
            "results", "Results that Kafka acknowledged", (*ROUTE_LABELS, "status", "reason")
        )
        self.latency = histogram(
            "latency_seconds", "Latency of requests, by phase", (*ROUTE_LABELS, "phase"), SECONDS_BUCKETS
        )
        self.deadline_misses = counter(
            "deadline_misses", "Results published after their deadline", ROUTE_LABELS
        )
        self.no_evidence = counter(
            "no_evidence", "Results in which no candidate passed the score threshold", ROUTE_LABELS
        )
        self.returned = counter("returned_documents", "Documents in results", ROUTE_LABELS)
        self.truncated = counter(
            "truncated_documents", "Documents in results that were truncated for a model", ROUTE_LABELS
        )
        self.warnings = counter("warnings", "Warnings in results", (*ROUTE_LABELS, "warning"))

        self.stage_latency = histogram("stage_seconds", "Duration of a stage", STAGE_LABELS, SECONDS_BUCKETS)
        self.candidates = counter("candidates", "Candidates that a stage was asked to score", STAGE_LABELS)
        self.scored = counter("scored_candidates", "Candidates that a stage scored", STAGE_LABELS)
        self.cache_hits = counter(
            "cache_hits", "Scores from the cache or an identical pair in flight", STAGE_LABELS
        )
        self.calls = counter("model_calls", "Inputs that a model ran", STAGE_LABELS)
        self.repaired = counter("repaired_replies", "Model replies that needed repair", STAGE_LABELS)
        self.scores = ScoreHistogram("rerankq_score", "Scores of the documents in live results", STAGE_LABELS)
        self.registry.register(self.scores)

        self.batch_tokens = histogram("batch_tokens", "Tokens in a forward pass", MODEL_LABELS, TOKEN_BUCKETS)
        self.batch_requests = histogram(
            "batch_requests", "Requests in a forward pass", MODEL_LABELS, REQUEST_BUCKETS
        )
        self.device_busy = counter("device_busy_seconds", "Time spent in forward passes", MODEL_LABELS)
        self.batch_splits = counter(
            "batch_splits", "Forward passes that failed and were halved", MODEL_LABELS
        )
        self.batch_token_limit = gauge("batch_token_limit", "The most tokens in a batch, now", MODEL_LABELS)

        self.suspicious_winners = counter(
            "suspicious_winners", "Documents ranked first for very many queries"
        )
        self.ready = gauge("ready", "Whether the worker is in its group and in contact with Kafka")
        self.in_flight = gauge("in_flight", "Records in flight")
        self.lag = gauge("lag", "Unanswered records in this worker's partitions", ("traffic",))

    def _counter(self, name: str, description: str, labels: Sequence[str] = ()) -> Counter:
        return Counter(name, description, labels, "rerankq", registry=self.registry)

    def _gauge(self, name: str, description: str, labels: Sequence[str] = ()) -> Gauge:
        return Gauge(name, description, labels, "rerankq", registry=self.registry)

    def _histogram(
        self, name: str, description: str, labels: Sequence[str], bounds: Sequence[float]
    ) -> Histogram:
        return Histogram(name, description, labels, "rerankq", registry=self.registry, buckets=bounds)


class ScoreCounts:
    """The buckets of one series of a `ScoreHistogram`."""

    def __init__(self) -> None:
        self.by_bucket = [0] * (len(SCORE_BUCKETS) + 1)
        self.sum = 0.0

    def observe(self, scores: list[float]) -> None:
        by_bucket = self.by_bucket
        for score in scores:
            by_bucket[bisect_left(SCORE_BUCKETS, score)] += 1
        self.sum += sum(scores)


class ScoreHistogram:
    """A histogram without locks, for one thread. prometheus_client's is too slow for every score."""

    def __init__(self, name: str, description: str, labels: Sequence[str]) -> None:
        self._name, self._description, self._labels = name, description, labels
        self._children: dict[tuple[str, ...], ScoreCounts] = defaultdict(ScoreCounts)

    def labels(self, *values: str) -> ScoreCounts:
        return self._children[values]

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._description, labels=self._labels)
        for values, counts in self._children.items():
            buckets = zip([*map(str, SCORE_BUCKETS), "+Inf"], accumulate(counts.by_bucket), strict=True)
            family.add_metric(values, list(buckets), counts.sum)
        yield family


class PipelineMeter:
    """Counts one pipeline's live or bulk results. Its counters start at 0, so that a first rise shows.

    Labels are bound once, since looking them up costs more than counting.
    """

    def __init__(self, metrics: Metrics, traffic: str, name: str, pipeline: PipelineConfig) -> None:
        self._metrics = metrics
        self._name = name
        self._route = route = traffic, name
        self._pipeline = pipeline
        self._results = {
            (status, reason): metrics.results.labels(*route, status, reason or "")
            for status, reason in OUTCOMES
        }
        self._phases = [metrics.latency.labels(*route, phase) for phase in PHASES]
        self._deadline_misses = metrics.deadline_misses.labels(*route)
        self._no_evidence = metrics.no_evidence.labels(*route)
        self._returned = metrics.returned.labels(*route)
        self._truncated = metrics.truncated.labels(*route)
        self._stages: dict[tuple[str, str], StageMeter] = {}

    def count(self, completed: CompletedRequest) -> None:
        result = completed.result
        self._results[result.status, result.reason].inc()
        self._count_time(completed)
        self._returned.inc(len(result.results))
        if truncated := sum([ranked.truncated for ranked in result.results]):
            self._truncated.inc(truncated)
        if result.no_evidence:
            self._no_evidence.inc()
        for warning in result.warnings:
            self._metrics.warnings.labels(*self._route, warning).inc()
        for report in result.stages:
            stage = self._stage(report)
            stage.count(report)
            # A batch job would look like drift, and other modes' scores are only ranks.
            if not completed.bulk and report.mode == "pointwise":
                stage.count_scores(result.results)

    def _count_time(self, completed: CompletedRequest) -> None:
        latency = completed.result.latency_ms
        total_ms = max((time.time() - completed.sent_at) * 1000, latency.total)
        phases_ms = latency.queue, latency.rerank, total_ms - latency.total, total_ms
        for phase, ms in zip(self._phases, phases_ms, strict=True):
            phase.observe(ms / 1000)
        if not completed.request:
            return
        allowed_s = effective_deadline_s(
            completed.request, self._pipeline, completed.sent_at, bulk=completed.bulk
        )
        if allowed_s is not None and total_ms > allowed_s * 1000:
            self._deadline_misses.inc()

    def _stage(self, report: StageReport) -> "StageMeter":
        key = report.name, report.model
        if key not in self._stages:
            self._stages[key] = StageMeter(self._metrics, self._name, *key)
        return self._stages[key]


class StageMeter:
    """Counts the work of one stage and model."""

    def __init__(self, metrics: Metrics, pipeline: str, name: str, model: str) -> None:
        labels = pipeline, name, model
        self._name = name
        self._latency = metrics.stage_latency.labels(*labels)
        self._candidates = metrics.candidates.labels(*labels)
        self._scored = metrics.scored.labels(*labels)
        self._cache_hits = metrics.cache_hits.labels(*labels)
        self._calls = metrics.calls.labels(*labels)
        self._repaired = metrics.repaired.labels(*labels)
        self._scores = metrics.scores.labels(*labels)

    def count(self, report: StageReport) -> None:
        self._latency.observe(report.ms / 1000)
        self._candidates.inc(report.candidates)
        self._scored.inc(report.scored)
        self._cache_hits.inc(report.cached)
        self._calls.inc(report.calls)
        self._repaired.inc(report.repaired)

    def count_scores(self, results: list[Ranked]) -> None:
        name = self._name
        self._scores.observe([score for ranked in results if (score := ranked.scores.get(name)) is not None])
