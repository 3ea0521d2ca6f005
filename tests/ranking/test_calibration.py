import pytest
from pydantic import ValidationError

from rerankq import RerankqError
from rerankq.config import PipelineConfig, PointwiseConfig
from rerankq.ranking.calibration import Calibration, calibration_fingerprints, load_calibration
from rerankq.ranking.types import ModelError, sigmoid
from tests.support.fakes import PerfectJudge, TableScorer, pipeline_of, rank
from tests.support.helpers import order

LOGITS = {"a": -2, "b": 6, "c": 2, "d": 4}
VERSION_1 = """{"version": 1, "model": "m@1", "fingerprint": "f", "slope": 0.5, "intercept": -2,
    "min_score": 0.4, "added_later": true}"""


def calibrated(pipeline, **changes):
    calibration = Calibration.parse(VERSION_1).model_copy(update=changes)
    pipeline.stages[0].calibration = calibration
    return pipeline


async def test_relevance_is_calibrated_and_the_stages_own_scores_are_not():
    result = await rank(calibrated(pipeline_of({"fast": TableScorer(LOGITS)}), min_score=None))
    assert [each.relevance_score for each in result.results] == pytest.approx(
        [sigmoid(logit) for logit in (1, 0, -1, -3)]
    )
    assert result.results[0].scores == {"fast": sigmoid(6)}
    assert result.no_evidence is None


@pytest.mark.parametrize(
    ("settings", "fields", "kept"),
    [({}, {}, [1, 3]), ({"min_score": 0.6}, {}, [1]), ({"min_score": 0.6}, {"min_score": 0.0}, [1, 3, 2, 0])],
)
async def test_the_threshold_is_the_requests_then_the_pipelines_then_the_files(settings, fields, kept):
    pipeline = calibrated(pipeline_of({"fast": TableScorer(LOGITS)}, **settings))
    assert order(await rank(pipeline, **fields)) == kept


async def test_a_later_stages_scores_are_left_alone():
    models = {"fast": TableScorer({"1": 6, "2": 5, "3": 0}), "judge": PerfectJudge()}
    pipeline = calibrated(pipeline_of(models, [{"use": "fast"}, {"use": "judge", "mode": "listwise"}]))
    result = await rank(pipeline, "123")
    assert [(each.index, each.relevance_score) for each in result.results] == [(1, 1 - 1 / 3), (0, 1 - 2 / 3)]


def test_a_file_is_refused_for_another_fingerprint(tmp_path):
    (path := tmp_path / "c.json").write_text(VERSION_1)
    assert load_calibration(path, ["e", "f"]).slope == 0.5
    with pytest.raises(ModelError, match="another fingerprint"):
        load_calibration(path, ["g"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (VERSION_1.replace('"version": 1', '"version": 99'), "version is unknown"),
        (VERSION_1.replace("0.5", "-1"), "slope"),
        ("{", "Invalid JSON"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, cause):
    (path := tmp_path / "c.json").write_text(text)
    with pytest.raises(RerankqError, match=cause):
        load_calibration(path, ["e", "f"])


def test_the_fingerprint_covers_what_shapes_a_score_and_nothing_else():
    def of(model="m", **settings):
        return calibration_fingerprints(PointwiseConfig(use="x", **settings), [model] if model else [])[0]

    assert len({of(), of("n"), of(hint="h"), of(max_document_tokens=64), of(max_chunks_per_doc=2)}) == 5
    assert of() == of(depth=3, name="y")
    with pytest.raises(ModelError, match="revision"):
        of(None)


@pytest.mark.parametrize("settings", [{"mode": "listwise"}, {"other_languages": "y"}])
def test_only_a_pointwise_stage_of_one_model_takes_a_calibration(settings):
    with pytest.raises(ValidationError, match="does not apply"):
        PipelineConfig(stages=[{"use": "x", "calibration": "c.json", **settings}])
