import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rerankq import Result
from rerankq.ranking.types import sigmoid
from tests.support.fakes import TableScorer, pipeline_of, rank
from tests.support.helpers import order

FAST = {"a": -3, "b": 1, "c": 2, "d": 3}


async def test_a_result_has_every_field():
    documents = ["a", {"id": 4, "text": "d", "url": "u"}]
    result = await rank(pipeline_of({"fast": TableScorer(FAST)}), documents, id="x", metadata=[1], top_n=1)
    sent = orjson.loads(result.to_json())
    assert list(sent) == list(Result.model_fields)
    assert (sent["id"], sent["status"], sent["scored_by"], sent["metadata"]) == ("x", "ok", "fast", [1])
    score = sigmoid(3)
    assert sent["results"] == [
        {
            "index": 1,
            "id": 4,
            "relevance_score": score,
            "scores": {"fast": score},
            "truncated": False,
            "span": None,
        }
    ]


async def test_documents_come_back_as_sent():
    documents = [{"url": "u", "text": "d", "id": None}, "a", None]
    result = await rank(pipeline_of({"fast": TableScorer(FAST)}), documents, return_documents=True)
    assert [ranked["document"] for ranked in orjson.loads(result.to_json())["results"]] == documents


@pytest.mark.parametrize(("top_n", "count"), [(None, 4), (0, 4), (9, 4), (2, 2)])
async def test_top_n(top_n, count):
    assert order(await rank(pipeline_of({"fast": TableScorer(FAST)}), top_n=top_n)) == [3, 2, 1, 0][:count]


async def test_blank_documents_are_not_scored_and_go_last():
    result = await rank(pipeline_of({"fast": TableScorer(FAST)}), ["", "a", None, {"text": " \n"}, "b"])
    assert (result.status, order(result), result.stages[0].candidates) == ("ok", [4, 1, 0, 2, 3], 2)


async def test_an_empty_pool():
    result = await rank(pipeline_of({"fast": TableScorer({})}), [])
    assert (result.status, result.results, result.scored_by, result.no_evidence) == ("ok", [], None, True)


async def test_ties_and_repeats_keep_their_order():
    assert order(await rank(pipeline_of({"fast": TableScorer({"a": 1, "b": 1})}), "abab")) == [0, 1, 2, 3]


async def test_logits_decide_where_probabilities_saturate():
    result = await rank(pipeline_of({"fast": TableScorer({"a": 50, "b": 60, "c": -9000})}), "abc")
    assert order(result) == [1, 0, 2]
    assert [ranked.relevance_score for ranked in result.results] == pytest.approx([1, 1, 0])


async def test_a_later_stage_reorders_the_head_and_the_earlier_breaks_its_ties():
    scorers = {"fast": TableScorer(FAST), "judge": TableScorer({"b": 5, "c": 0, "d": 0})}
    result = await rank(pipeline_of(scorers, [{"use": "fast"}, {"use": "judge", "depth": 3}]))
    assert (order(result), result.status, result.scored_by) == ([1, 3, 2, 0], "ok", "judge")
    assert [ranked.relevance_score for ranked in result.results] == [sigmoid(5), 0.5, 0.5, None]
    assert [list(ranked.scores) for ranked in result.results[2:]] == [["fast", "judge"], ["fast"]]


async def test_when_a_later_stage_fails_the_earlier_order_stands():
    result = await rank(pipeline_of({"fast": TableScorer(FAST), "judge": TableScorer({})}))
    assert (result.status, result.reason, result.scored_by) == ("partial", "model_error", "fast")
    assert order(result) == [3, 2, 1, 0]


async def test_a_stage_that_raises_costs_only_its_own_work():
    result = await rank(pipeline_of({"fast": TableScorer(FAST), "judge": TableScorer(None)}))
    assert (result.status, result.reason, order(result)) == ("partial", "model_error", [3, 2, 1, 0])


async def test_at_the_deadline_the_unscored_keep_their_places():
    result = await rank(pipeline_of({"fast": TableScorer({"a": 0, "c": 1}, hangs=True)}), seconds=0.05)
    assert (result.status, result.reason, order(result)) == ("partial", "deadline", [2, 1, 0, 3])


async def test_an_expired_request_never_reaches_a_model():
    scorer = TableScorer(FAST)
    result = await rank(pipeline_of({"fast": scorer}), seconds=0)
    assert (result.status, result.reason, order(result), scorer.requests) == (
        "fallback",
        "deadline",
        [0, 1, 2, 3],
        [],
    )


async def test_a_slow_first_stage_leaves_time_for_the_last():
    scorers = {"fast": TableScorer({"a": 0}, hangs=True), "judge": TableScorer(FAST, seconds=10)}
    result = await rank(pipeline_of(scorers), seconds=1)
    assert (result.status, result.scored_by, order(result)) == ("partial", "judge", [3, 2, 1, 0])


@pytest.mark.parametrize(("judge_seconds", "reserved"), [(1, 2), (1000, 50)])
async def test_the_last_stage_is_kept_what_it_needs_up_to_an_equal_share(judge_seconds, reserved):
    fast, judge = TableScorer(FAST), TableScorer(FAST, seconds=judge_seconds)
    await rank(pipeline_of({"fast": fast, "judge": judge}), seconds=100)
    assert judge.requests[0].priority.deadline - fast.requests[0].priority.deadline == pytest.approx(
        reserved, rel=0.05
    )


async def test_the_instruction_is_added_to_the_hint():
    scorer = TableScorer(FAST)
    result = await rank(
        pipeline_of({"m": scorer}, [{"use": "m", "hint": ["One.", "Two."]}]), instruction="Three."
    )
    assert (scorer.requests[0].query.instruction, result.warnings) == ("One.\nTwo.\nThree.", [])


async def test_a_model_that_takes_no_instruction_says_so():
    scorer = TableScorer(FAST, takes_instruction=False)
    assert (await rank(pipeline_of({"m": scorer}), instruction="x")).warnings == ["instruction_ignored"]


LOGITS = st.dictionaries(st.sampled_from("abcdef"), st.integers(-3, 3))


@given(LOGITS, LOGITS, st.integers(1, 8), st.text("abcdef ", max_size=8))
async def test_any_cascade_returns_each_candidate_once_with_descending_scores(
    first, second, depth, documents
):
    scorers = {"one": TableScorer(first), "two": TableScorer(second)}
    result = await rank(pipeline_of(scorers, [{"use": "one"}, {"use": "two", "depth": depth}]), documents)
    scores = [ranked.relevance_score for ranked in result.results if ranked.relevance_score is not None]
    assert sorted(order(result)) == list(range(len(documents)))
    assert scores == sorted(scores, reverse=True)


class TestScoreThreshold:
    @pytest.mark.parametrize(
        ("threshold", "kept", "no_evidence"),
        [
            ({}, [3, 2, 1, 0], None),
            ({"min_score": 0.5}, [3, 2, 1], False),
            ({"min_score": 0.99}, [], True),
            ({"min_score_ratio": 0.9}, [3, 2], False),
            ({"min_score": 0.9, "min_score_ratio": 0.1}, [3], False),
        ],
    )
    async def test_on_a_request_or_a_pipeline(self, threshold, kept, no_evidence):
        scorers = {"fast": TableScorer(FAST)}
        for result in (
            await rank(pipeline_of(scorers), **threshold),
            await rank(pipeline_of(scorers, **threshold)),
        ):
            assert (order(result), result.no_evidence) == (kept, no_evidence)

    async def test_a_request_overrides_its_pipeline(self):
        assert (
            len((await rank(pipeline_of({"fast": TableScorer(FAST)}, min_score=0.99), min_score=0)).results)
            == 4
        )

    async def test_top_n_never_refills_from_what_the_last_stage_did_not_see(self):
        scorers = {"fast": TableScorer(FAST), "judge": TableScorer({"d": -5, "c": 5})}
        pipeline = pipeline_of(scorers, [{"use": "fast"}, {"use": "judge", "depth": 2}])
        assert order(await rank(pipeline, min_score=0.5, top_n=3)) == [2]

    @pytest.mark.parametrize(
        ("judged", "kept", "no_evidence"),
        [({}, [3, 2, 1, 0], None), ({"d": -5}, [2, 1, 0], None), ({"d": -5, "c": 5}, [2, 1, 0], False)],
    )
    async def test_an_unfinished_stage_drops_only_what_it_rejected(self, judged, kept, no_evidence):
        result = await rank(
            pipeline_of({"fast": TableScorer(FAST), "judge": TableScorer(judged)}), min_score=0.5
        )
        assert (order(result), result.no_evidence) == (kept, no_evidence)
