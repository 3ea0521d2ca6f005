import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rerankq.ranking.listwise import window_starts
from rerankq.ranking.types import ModelError
from tests.support.fakes import PerfectJudge, TableScorer, pipeline_of, rank
from tests.support.helpers import order

MODES = [
    {"mode": "listwise", "window_size": 4},
    {"mode": "listwise", "window_size": 4, "sweeps": 3},
    {"mode": "pairwise"},
    {"mode": "pairwise", "all_pairs": True},
    {"mode": "setwise"},
]
POOLS = st.integers(0, 60).flatmap(lambda count: st.permutations(range(count)))


async def ranked_values(values, stage, judge=None, **options):
    result = await rank(
        pipeline_of({"j": judge or PerfectJudge()}, [{"use": "j", **stage}]), map(str, values), **options
    )
    return [values[index] for index in order(result)], result


@given(
    POOLS,
    st.integers(2, 25).flatmap(lambda size: st.tuples(st.just(size), st.integers(1, size))),
    st.integers(1, 3),
)
async def test_a_sweep_brings_the_best_window_minus_stride_to_the_top_in_order(values, window, sweeps):
    size, stride = window
    found, result = await ranked_values(
        values, {"mode": "listwise", "window_size": size, "stride": stride, "sweeps": sweeps}
    )
    assert found[: size - stride] == sorted(values, reverse=True)[: size - stride]
    assert (sorted(found), result.status, result.stages[0].scored) == (sorted(values), "ok", len(values))


@pytest.mark.parametrize(("count", "starts"), [(100, range(80, -1, -10)), (25, [5, 0]), (20, [0]), (15, [0])])
def test_the_last_window_starts_at_zero(count, starts):
    assert window_starts(count, 20, 10) == list(starts)


async def test_under_a_deadline_a_sweep_starts_where_it_can_still_reach_the_head():
    judge = PerfectJudge(seconds=100)
    found, result = await ranked_values(range(100), {"mode": "listwise"}, judge, seconds=400)
    assert [window[0] for [window] in judge.rounds] == [20, 10, 0]
    assert (found[:10], found[40:]) == (list(range(39, 29, -1)), list(range(40, 100)))
    assert (result.status, result.reason, result.stages[0].scored) == ("partial", "deadline", 40)


async def test_a_failed_window_stays_as_it_was():
    judge = PerfectJudge(fails=lambda group: 5 in group)
    found, result = await ranked_values(range(6), {"mode": "listwise", "window_size": 3, "stride": 3}, judge)
    assert (found, result.status, result.reason) == ([2, 1, 0, 3, 4, 5], "partial", "model_error")


async def test_shuffled_sweeps_outvote_position_bias():
    async def best(sweeps):
        return (
            await ranked_values([0, 5, 1, 2], {"mode": "listwise", "sweeps": sweeps}, PerfectJudge(bias=9))
        )[0][0]

    assert (await best(1), await best(9)) == (0, 5)


@given(
    POOLS,
    st.integers(1, 12),
    st.sampled_from([{"mode": "pairwise"}, *({"mode": "setwise", "set_size": n} for n in (2, 3, 7))]),
)
async def test_top_k_puts_the_best_first_and_leaves_the_rest_in_order(values, top_k, stage):
    top = sorted(values, reverse=True)[:top_k]
    found, _ = await ranked_values(values, stage | {"top_k": top_k})
    assert found == top + [value for value in values if value not in top]


async def test_a_candidate_in_no_decided_game_is_unscored_and_keeps_its_place():
    judge = PerfectJudge(fails=lambda group: max(group) > 2)
    found, result = await ranked_values(range(9), {"mode": "setwise", "set_size": 3}, judge)
    assert (found, result.status, result.stages[0].scored) == ([2, 1, 0, *range(3, 9)], "partial", 3)


async def test_independent_comparisons_go_out_together_and_none_is_repeated():
    judge = PerfectJudge()
    await ranked_values(range(64), {"mode": "setwise", "top_k": 3}, judge)
    groups = [tuple(group) for group in itertools.chain(*judge.rounds)]
    assert [len(together) for together in judge.rounds] == [16, 4, 1] + [1] * 6
    assert len(set(groups)) == len(groups)


@pytest.mark.parametrize("stage", [{"all_pairs": True}, {"top_k": 5}])
async def test_asking_in_both_orders_cancels_position_bias(stage):
    found, _ = await ranked_values([2, 0, 4, 1, 3], {"mode": "pairwise", **stage}, PerfectJudge(bias=6))
    assert found == [4, 3, 2, 1, 0]


async def test_all_pairs_is_one_round_and_a_shortfall_ranks_the_head_that_was_compared():
    judge = PerfectJudge(fails=lambda group: max(group) > 3 and sorted(group) != [0, 4])
    found, result = await ranked_values(range(6), {"mode": "pairwise", "all_pairs": True}, judge)
    assert [len(together) for together in judge.rounds] == [30]
    assert (found, result.status) == ([3, 2, 1, 0, 4, 5], "partial")


@pytest.mark.parametrize("stage", MODES)
class TestEveryMode:
    async def test_scores_are_one_minus_rank_over_count(self, stage):
        _, result = await ranked_values([1, 3, 0, 2], stage)
        assert [ranked.relevance_score for ranked in result.results] == [1, 0.75, 0.5, 0.25]

    async def test_a_single_candidate_needs_no_call(self, stage):
        _, result = await ranked_values([7], stage)
        assert (result.status, result.results[0].relevance_score, result.stages[0].calls) == ("ok", 1, 0)

    async def test_ties_keep_their_order(self, stage):
        _, result = await ranked_values([1] * 4, stage | {"sweeps": 1})
        assert order(result) == [0, 1, 2, 3]

    async def test_with_no_answers_the_order_stands(self, stage):
        found, result = await ranked_values(range(9), stage, PerfectJudge(fails=lambda _: True))
        assert (found, result.status, result.reason) == (list(range(9)), "fallback", "model_error")

    async def test_an_expired_request_asks_nothing(self, stage):
        found, result = await ranked_values(range(9), stage, seconds=0)
        assert (found, result.status, result.reason, result.stages[0].calls) == (
            list(range(9)),
            "fallback",
            "deadline",
            0,
        )

    async def test_the_hint_and_the_instruction_reach_the_judge(self, stage):
        await ranked_values(range(3), stage | {"hint": "One."}, judge := PerfectJudge(), instruction="Two.")
        assert judge.requests[0].query.instruction == "One.\nTwo."


async def test_the_threshold_stays_with_the_last_pointwise_stage():
    models = {"fast": TableScorer({"1": 3, "2": 2, "3": -2}), "judge": PerfectJudge()}
    result = await rank(
        pipeline_of(models, [{"use": "fast"}, {"use": "judge", "mode": "listwise"}]), "123", min_score=0.5
    )
    assert (order(result), result.scored_by, result.no_evidence) == ([1, 0], "judge", False)


async def test_a_threshold_with_no_pointwise_stage_is_an_error():
    _, result = await ranked_values(range(3), {"mode": "listwise"}, min_score=0.5)
    assert result.error.code == "invalid_request"


async def test_a_judge_that_gives_no_answer_fails_its_check():
    [stage] = pipeline_of({"j": PerfectJudge(fails=lambda _: True)}, [{"use": "j", "mode": "setwise"}]).stages
    with pytest.raises(ModelError, match="no usable answer"):
        await stage.methods[0].self_check()


@pytest.mark.parametrize("mode", ["listwise", "setwise"])
async def test_a_judge_that_goes_by_position_is_refused_unless_it_keeps_the_order(mode, caplog):
    class ByPosition(PerfectJudge):
        async def compare(self, request, comparisons, sink):
            for comparison in comparisons:
                comparison.scores = [self._bias, 0]

    def check(bias):
        [stage] = pipeline_of({"j": ByPosition(bias=bias)}, [{"use": "j", "mode": mode}]).stages
        return stage.methods[0].self_check()

    await check(bias=1)
    assert "chose by position" in caplog.text
    with pytest.raises(ModelError, match="chose the last passage shown"):
        await check(bias=-1)
