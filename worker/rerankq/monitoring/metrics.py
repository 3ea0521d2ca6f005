"""Every metric that a worker exports. No label takes its values from a request."""

from collections.abc import Sequence

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

from rerankq.monitoring.scores import ScoreHistogram

SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.4, 0.6, 1, 2.5, 5, 15, 60, 300)
TOKENS = [2**power for power in range(6, 18)]
REQUESTS = [2**power for power in range(10)]

ROUTE = ("traffic", "pipeline")
STAGE = ("pipeline", "stage", "model")
MODEL = ("model",)


class Metrics:
    def __init__(self) -> None:
        # They would double the number of series.
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter, histogram, gauge = self._counter, self._histogram, self._gauge

        self.results = counter("results", "Results published", (*ROUTE, "status", "reason"))
        self.latency = histogram("latency_seconds", "Time taken, by phase", (*ROUTE, "phase"), SECONDS)
        self.deadline_misses = counter("deadline_misses", "Results published after their deadline", ROUTE)
        self.no_evidence = counter("no_evidence", "Results in which nothing passed the floor", ROUTE)
        self.returned = counter("returned_documents", "Documents in results", ROUTE)
        self.truncated = counter("truncated_documents", "Documents in results that were read in part", ROUTE)
        self.warnings = counter("warnings", "Warnings in results", (*ROUTE, "warning"))

        self.stage_latency = histogram("stage_seconds", "Time taken by a stage", STAGE, SECONDS)
        self.candidates = counter("candidates", "Candidates that a stage was asked to score", STAGE)
        self.scored = counter("scored_candidates", "Candidates that a stage scored", STAGE)
        self.cache_hits = counter("cache_hits", "Scores from the cache, or from a twin in flight", STAGE)
        self.calls = counter("model_calls", "Inputs that a model ran", STAGE)
        self.repaired = counter("repaired_replies", "Model replies that needed repair", STAGE)
        self.scores = ScoreHistogram("rerankq_score", "Scores of the documents in live results", STAGE)
        self.registry.register(self.scores)

        self.batch_tokens = histogram("batch_tokens", "Tokens in a forward pass", MODEL, TOKENS)
        self.batch_requests = histogram("batch_requests", "Requests in a forward pass", MODEL, REQUESTS)
        self.device_busy = counter("device_busy_seconds", "Time spent in forward passes", MODEL)

        self.suspicious_winners = counter("suspicious_winners", "Documents that won for very many queries")
        self.ready = gauge("ready", "Whether the worker is in its group and in contact with Kafka")
        self.in_flight = gauge("in_flight", "Records being answered")
        self.lag = gauge("lag", "Unanswered records in this worker's partitions", ("traffic",))

    def _counter(self, name: str, meaning: str, labels: Sequence[str] = ()) -> Counter:
        return Counter(name, meaning, labels, "rerankq", registry=self.registry)

    def _gauge(self, name: str, meaning: str, labels: Sequence[str] = ()) -> Gauge:
        return Gauge(name, meaning, labels, "rerankq", registry=self.registry)

    def _histogram(
        self, name: str, meaning: str, labels: Sequence[str], bounds: Sequence[float]
    ) -> Histogram:
        return Histogram(name, meaning, labels, "rerankq", registry=self.registry, buckets=bounds)
