"""Counts results into the metrics. Labels are bound once, since looking them up costs more than counting."""

import time
from typing import get_args

from rerankq.config import PipelineConfig
from rerankq.kafka.responder import Answered
from rerankq.messages import Ranked, Reason, StageReport
from rerankq.monitoring.metrics import Metrics

PHASES = ("queue", "rerank", "publish", "total")
OUTCOMES = [
    ("ok", None),
    *((status, why) for status in ("partial", "fallback") for why in get_args(Reason) if why != "timeout"),
]


class PipelineMeter:
    """For one pipeline's live or bulk results. Its counters start at 0, so that a first rise shows."""

    def __init__(self, metrics: Metrics, traffic: str, name: str, pipeline: PipelineConfig) -> None:
        self._metrics = metrics
        self._name = name
        self._route = route = traffic, name
        self._default_deadline_ms = pipeline.deadline_ms if traffic == "live" else None
        self._results = {
            (status, why): metrics.results.labels(*route, status, why or "") for status, why in OUTCOMES
        }
        self._phases = [metrics.latency.labels(*route, phase) for phase in PHASES]
        self._deadline_misses = metrics.deadline_misses.labels(*route)
        self._no_evidence = metrics.no_evidence.labels(*route)
        self._returned = metrics.returned.labels(*route)
        self._truncated = metrics.truncated.labels(*route)
        self._stages: dict[tuple[str, str], StageMeter] = {}

    def count(self, answered: Answered) -> None:
        result = answered.result
        self._results[result.status, result.reason].inc()
        self._count_time(answered)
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
            # A batch job would look like drift, and an ordering stage's scores are only places.
            if not answered.bulk and report.mode == "pointwise":
                stage.count_scores(result.results)

    def _count_time(self, answered: Answered) -> None:
        latency = answered.result.latency_ms
        total_ms = max((time.time() - answered.sent_at) * 1000, latency.total)
        phases_ms = latency.queue, latency.rerank, total_ms - latency.total, total_ms
        for phase, ms in zip(self._phases, phases_ms, strict=True):
            phase.observe(ms / 1000)
        own_s = answered.request.seconds_allowed(answered.sent_at) if answered.request else None
        allowed_ms = self._default_deadline_ms if own_s is None else own_s * 1000
        if allowed_ms is not None and total_ms > allowed_ms:
            self._deadline_misses.inc()

    def _stage(self, report: StageReport) -> "StageMeter":
        key = report.name, report.model
        if key not in self._stages:
            self._stages[key] = StageMeter(self._metrics, self._name, *key)
        return self._stages[key]


class StageMeter:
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
