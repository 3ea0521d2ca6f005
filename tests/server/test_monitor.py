import logging
import time
from unittest.mock import Mock

import pytest

from rerankq import Config, Request, Result
from rerankq.reranker import CompletedRequest
from rerankq.scheduler.types import BatchReport
from rerankq.server.monitor import Monitor
from tests.support.fakes import PerfectJudge, TableScorer, pipeline_of, rank

STAGE = {"pipeline": "default", "stage": "m", "model": "table@1"}
LIVE = {"traffic": "live", "pipeline": "default"}
TABLE = pipeline_of({"m": TableScorer({"a": -12, "b": 0, "c": 4})})
BATCH = BatchReport("m", tokens=900, prompts=10, requests=3, seconds=0.25, splits=2, token_limit=450)


def monitor_with(deadline_ms=None, **monitoring):
    pipelines = {"default": {"stages": [{"use": "default"}], "deadline_ms": deadline_ms}}
    return Monitor(Config(pipelines=pipelines, monitoring=monitoring))


async def answer(monitor, documents="abc", *, pipeline=TABLE, bulk=False, age_s=0, query="q", **fields):
    result = await rank(pipeline, documents, **fields)
    request = Request(query=query, documents=list(documents), **fields)
    monitor.on_completed(CompletedRequest(request, result, [], bulk, time.time() - age_s))


def value(monitor, name, **labels):
    return monitor.metrics.registry.get_sample_value(f"rerankq_{name}", labels)


def series(monitor):
    families = monitor.metrics.registry.collect()
    return {(sample.name, *sample.labels.values()) for family in families for sample in family.samples}


async def test_results_are_counted_by_status_and_stage():
    monitor = monitor_with()
    await answer(monitor)
    await answer(monitor, "abx")
    await answer(monitor, "a", min_score=0.5, instruction="brief")
    assert value(monitor, "results_total", **LIVE, status="ok", reason="") == 2
    assert value(monitor, "results_total", **LIVE, status="partial", reason="model_error") == 1
    assert value(monitor, "results_total", **LIVE, status="fallback", reason="deadline") == 0
    assert value(monitor, "no_evidence_total", **LIVE) == 1
    names = "candidates_total", "scored_candidates_total", "model_calls_total", "stage_seconds_count"
    assert [value(monitor, name, **STAGE) for name in names] == [7, 6, 6, 3]


async def test_cache_hits_repairs_truncation_and_warnings_are_counted():
    result = await rank(TABLE, "abc")
    result.stages[0].cached, result.stages[0].repaired, result.results[0].truncated = 2, 1, True
    result.warnings = ["query_truncated"]
    monitor = monitor_with()
    monitor.on_completed(
        CompletedRequest(Request(query="q", documents=list("abc")), result, [], False, time.time())
    )
    assert [value(monitor, f"{name}_total", **STAGE) for name in ("cache_hits", "repaired_replies")] == [2, 1]
    assert [value(monitor, f"{kind}_documents_total", **LIVE) for kind in ("truncated", "returned")] == [1, 3]
    assert value(monitor, "warnings_total", **LIVE, warning="query_truncated") == 1


async def test_the_score_distribution_is_of_live_pointwise_scores():
    monitor = monitor_with()
    await answer(monitor)
    await answer(monitor, bulk=True)
    await answer(
        monitor, "123", pipeline=pipeline_of({"m": PerfectJudge()}, [{"use": "m", "mode": "listwise"}])
    )
    buckets = {bound: value(monitor, "score_bucket", **STAGE, le=bound) for bound in ("0.25", "0.5", "+Inf")}
    assert buckets == {"0.25": 1, "0.5": 2, "+Inf": 3}
    assert value(monitor, "score_sum", **STAGE) == pytest.approx(1.482, abs=1e-3)


@pytest.mark.parametrize(
    ("default_ms", "options", "misses"),
    [
        (None, {}, 0),
        (None, {"deadline_ms": 50_000}, 1),
        (50_000, {}, 1),
        (50_000, {"deadline_ms": 500_000}, 0),
        (50_000, {"bulk": True}, 0),
    ],
)
async def test_a_result_after_100_s_misses_only_an_earlier_deadline(default_ms, options, misses):
    monitor = monitor_with(default_ms)
    await answer(monitor, age_s=100, **options)
    route = LIVE | ({"traffic": "bulk"} if "bulk" in options else {})
    assert value(monitor, "deadline_misses_total", **route) == misses
    assert value(monitor, "latency_seconds_sum", **route, phase="total") >= 100


def test_forward_passes_are_counted():
    monitor = monitor_with()
    monitor.on_batch(BATCH)
    names = "batch_tokens_sum", "batch_requests_sum", "device_busy_seconds_total"
    assert [value(monitor, name, model="m") for name in names] == [900, 3, 0.25]
    assert [value(monitor, name, model="m") for name in ("batch_splits_total", "batch_token_limit")] == [
        2,
        450,
    ]


def test_a_request_cannot_add_a_series():
    monitor = monitor_with()
    before = series(monitor)
    for number in range(20):
        request = Request(id=number, query="q", documents=[], pipeline=f"mine-{number}")
        monitor.on_completed(
            CompletedRequest(request, Result.refusing(request, "unknown_pipeline", ""), [], False, 0)
        )
    assert series(monitor) == before
    labels = {"traffic": "live", "pipeline": "", "status": "error", "reason": "unknown_pipeline"}
    assert value(monitor, "results_total", **labels) == 20


async def test_results_are_logged_up_to_a_rate_and_ok_ones_crowd_out_no_others(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "rerankq")
    monkeypatch.setattr("rerankq.server.monitor.monotonic", lambda: second)
    monitor = monitor_with(result_logs_per_second=2)
    for id, (second, documents) in enumerate([(1, "a")] * 4 + [(1, "x"), (2, "a")]):  # noqa: B007
        await answer(monitor, documents, id=id)
    assert [(line.request_id, line.skipped) for line in caplog.records] == [(0, 0), (1, 0), (4, 0), (5, 2)]


async def test_a_suspicious_winner_is_logged_once_by_its_id(caplog):
    monitor = monitor_with(suspicious_wins=3)
    for query in "pqrst":
        await answer(monitor, ["a", {"id": "kb-9", "text": "c"}], query=query, id=query)
    assert [(line.document_id, line.request_id, line.index) for line in caplog.records] == [("kb-9", "r", 1)]
    assert value(monitor, "suspicious_winners_total") == 1


async def test_a_bug_in_monitoring_is_logged_once_and_goes_no_further(caplog):
    monitor, bug = monitor_with(), Mock(side_effect=KeyError("a user's text"))
    monitor.metrics.batch_tokens.labels = monitor._winners.has_new_suspect = bug
    monitor._tracer = Mock(trace=bug)
    for _ in range(2):
        await answer(monitor)
        monitor.on_batch(BATCH)
    assert value(monitor, "results_total", **LIVE, status="ok", reason="") == 2
    assert [line.step for line in caplog.records] == ["result", "trace", "batch"]
    assert all(line.error.endswith("KeyError") and "user's" not in line.error for line in caplog.records)
