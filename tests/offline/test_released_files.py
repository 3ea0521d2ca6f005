"""Files that release 0.1.0 wrote, for MiniLM on `write_capitals`, still serve."""

from pathlib import Path

import orjson
import pytest

from rerankq.config import DEFAULT_MODEL
from rerankq.ranking.calibration import Calibration
from rerankq.ranking.types import ModelError
from tests.support.helpers import reranker_with
from tests.support.judged import FILES, write_capitals

RELEASED = Path(__file__).parents[1] / "released"
MINILM = {"model": DEFAULT_MODEL, "revision": "233902d25c440f23af6f7d6e94d2946bac0bee0a", "device": "cpu"}


async def best_result(calibration, precision):
    async with reranker_with(MINILM | {"precision": precision}, {"calibration": calibration}) as reranker:
        result = await reranker.rerank("capital of Mali", ["Mali has goats.", "Bamako is Mali's capital."])
    [best] = result.results
    return best


@pytest.mark.parametrize(
    ("fitted", "served"), [("fp32", "auto"), ("fp32", "bf16"), ("bf16", "fp32"), ("int8", "int8")]
)
async def test_a_calibration_serves_in_any_precision_that_only_rounds(fitted, served):
    path = RELEASED / f"calibration-{fitted}.json"
    best = await best_result(path, served)
    assert best.relevance_score == Calibration.read(path).apply(best.scores["model"])


@pytest.mark.parametrize(("fitted", "served"), [("int8", "auto"), ("fp32", "int8")])
async def test_eight_bits_need_a_calibration_of_their_own(fitted, served):
    with pytest.raises(ModelError, match="another fingerprint"):
        await best_result(RELEASED / f"calibration-{fitted}.json", served)


def test_a_baseline_shows_no_drift_under_the_default_precision(rerankq, monkeypatch):
    write_capitals()
    monkeypatch.setenv("RERANKQ_MODELS", orjson.dumps({"default": MINILM}).decode())
    assert "No drift" in rerankq(f"eval {FILES} --probe-queries 4 --baseline {RELEASED / 'baseline.json'}")
