import asyncio

import numpy as np
import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from rerankq import Reranker, RerankqError
from rerankq.config import DEFAULT_MODEL
from rerankq.offline.calibrate import (
    HeldOutFigures,
    PlattFit,
    ThresholdTarget,
    calibration_error,
    threshold_for,
)
from rerankq.ranking.calibration import Calibration
from rerankq.ranking.types import ModelError
from tests.support.helpers import order, reranker_with
from tests.support.judged import FILES, worths_in, write_capitals, write_worths

MINILM_REVISION = "233902d25c440f23af6f7d6e94d2946bac0bee0a"
MINILM_FINGERPRINT = "e697bcb471ac3ed9a1081ba0b078a9a0688716429a48cf6e211c53901dad5afe"


def test_an_overconfident_model_is_put_right():
    random = np.random.default_rng(0)
    log_odds = random.normal(0, 6, 4000)
    relevant = random.random(4000) < expit(log_odds / 3 - 1)
    assert PlattFit.of(log_odds, relevant) == pytest.approx((1 / 3, -1), abs=0.08)
    held_out = HeldOutFigures.of(
        log_odds, relevant, [str(at // 40) for at in range(4000)], ThresholdTarget("recall", 0.9)
    )
    assert held_out.error_after < 0.03 < 0.15 < held_out.error_before
    assert held_out.recall == pytest.approx(0.9, abs=0.02)


def test_the_error_is_measured_on_queries_that_the_fit_has_not_seen():
    """Each query has one score, so a fit that saw it would come close to it."""
    log_odds, queries = np.repeat([-3.0, -2, -1, 0, 1, 2], 20), np.repeat(list("abcdef"), 20).tolist()
    relevant = np.concatenate([np.arange(20) < count for count in (1, 1, 1, 1, 1, 19)])
    seen = PlattFit.of(log_odds, relevant).apply(log_odds)
    assert HeldOutFigures.of(log_odds, relevant, queries, None).error_after > 1.5 * calibration_error(
        seen, relevant
    )


def test_calibration_error_by_hand():
    scores, relevant = np.array([1.0, 0.9, 0.2, 0.2]), np.array([True, False, False, False])
    assert calibration_error(scores, relevant) == pytest.approx((0.9 + 0.4) / 4)


@given(
    st.lists(st.tuples(st.integers(1, 9), st.booleans()), max_size=12),
    st.sampled_from(["precision", "recall"]),
    st.sampled_from([0.3, 0.75, 1]),
)
def test_the_threshold_is_the_best_that_meets_its_target(labelled, measure, wanted):
    tenths, relevant = map(np.array, zip((5, True), *labelled, strict=True))
    scores = tenths / 10
    kept_by = [scores >= threshold for threshold in set(scores)]
    reached = [relevant[kept].mean() if measure == "precision" else kept[relevant].mean() for kept in kept_by]
    sizes = [kept.sum() for kept, value in zip(kept_by, reached, strict=True) if value >= wanted]
    threshold = threshold_for(ThresholdTarget(measure, wanted), scores, relevant)
    best = (max if measure == "precision" else min)(sizes, default=None)
    assert best == (None if threshold is None else (scores >= threshold).sum())


def test_a_real_model_serves_its_own_calibration_and_refuses_any_other(rerankq, tiny, tmp_path, monkeypatch):
    write_capitals()
    pinned = {"model": DEFAULT_MODEL, "revision": MINILM_REVISION, "precision": "fp32"}
    with monkeypatch.context() as patch:
        patch.setenv("RERANKQ_MODELS", orjson.dumps({"default": pinned}).decode())
        found = rerankq(f"calibrate {FILES} --precision 1 --json")
    assert found["held_out"]["recall"] > 0.9
    # Users' files hold this, so a release that changes it refuses them all.
    assert found["calibration"]["fingerprint"] == MINILM_FINGERPRINT

    async def rank(model, **stage):
        async with reranker_with(model, {"calibration": "calibration.json", **stage}) as reranker:
            return await reranker.rerank(
                "capital of Mali", ["Mali has goats.", "Bamako is the capital of Mali."]
            )

    result = asyncio.run(rank(pinned))
    [best] = result.results
    assert (order(result), result.no_evidence) == ([1], False)
    assert best.relevance_score == Calibration.read(tmp_path / "calibration.json").apply(best.scores["model"])
    with pytest.raises(ModelError, match="another fingerprint"):
        asyncio.run(rank(tiny.settings("bert")))


def test_a_stale_calibration_can_be_fitted_again(rerankq, configure):
    async def load():
        async with Reranker() as reranker:
            return reranker.pipelines["default"].stages[0].calibration.model

    write_worths(6)
    for revision in "12":
        configure(
            {"revision": revision},
            default=[{"calibration": "calibration.json"}, {"name": "list", "mode": "listwise"}],
        )
        with pytest.raises(RerankqError, match=r"calibration\.json"):
            asyncio.run(load())
        assert "The threshold is" in rerankq(f"calibrate {FILES} --recall 0.9")
        assert asyncio.run(load()) == f"judge@{revision}"


@pytest.mark.parametrize(
    ("settings", "options", "scores", "cause"),
    [
        ({"model": {"revision": None}}, "", {}, "needs a 'revision'"),
        ({"default": [{"mode": "listwise"}]}, "", {}, "only a pointwise stage"),
        ({"default": [{"name": "a"}, {}]}, "--stage a --recall 1", {}, "the threshold belongs to the last"),
        ({}, "--limit 3", {}, "too few queries"),
        ({}, "", {0.9: 0.01}, "score no higher"),
        ({}, "--precision 0.9", {0.4: 0.9}, "no threshold gives a precision of 0.9"),
    ],
)
def test_what_cannot_be_fitted_writes_no_file(
    rerankq, configure, server, tmp_path, settings, options, scores, cause
):
    write_worths(6)
    configure(**settings)
    server.script = lambda prompt: str(scores.get(worth := worths_in(prompt)[0], worth))
    with pytest.raises(RerankqError, match=cause):
        rerankq(f"calibrate {FILES} {options}")
    assert not (tmp_path / "calibration.json").exists()
