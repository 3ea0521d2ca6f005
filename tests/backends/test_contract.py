"""What every back end promises to the ranking methods."""

import asyncio

import pytest

from benchmarks.servers import passages_in
from benchmarks.texts import LONG, PASSAGES, QUERY, RELEVANT, TOO_LONG
from rerankq import Config, Reranker
from rerankq.ranking.types import Comparison, Passage, ScoreSink
from tests.support.helpers import eventually, make_query, score_request
from tests.support.tiny_models import MINILM

# Text past 64 characters a token is dropped before it is tokenized, so it is cut with few tokens.
PADDED = f"Turtles{' ' * 40_000}live long."


def by_length(prompt):
    lengths = list(map(len, passages_in(prompt)))
    if len(lengths) == 1:
        return {"Yes": -1 / (1 + lengths[0]), "No": -1}
    return {letter: -1 / (1 + length) for letter, length in zip("ABCD", lengths, strict=False)}


@pytest.fixture(params=["local", "chat"])
async def models(request, tiny, server):
    """One model of the back end, as a scorer and as a judge."""
    server.script, server.gives_logprobs = by_length, True
    settings = {"local": tiny.settings("llama"), "chat": server.settings(revision="1", tokenizer=MINILM)}
    stages = [{"use": "model"}, {"use": "model", "name": "judge", "mode": "setwise"}]
    config = Config(
        models={"model": settings[request.param] | {"context_tokens": 1024}},
        pipelines={"default": {"stages": stages}},
        cache={"enabled": False},
    )
    async with Reranker(config) as reranker:
        yield [stage.methods[0].model for stage in reranker.pipelines["default"].stages]


async def scores_of(scorer, request):
    await scorer.score(request, sink := ScoreSink())
    assert sink.failure is None
    return sink


async def test_a_scorer_scores_exactly_the_positions_that_it_is_asked_for(models):
    scorer, request = models[0], score_request(PASSAGES, make_query(QUERY))
    whole, part = await scores_of(scorer, request), await scores_of(scorer, request.only([2, 4]))
    assert (sorted(whole.scores), whole.stats.calls) == (list(range(len(PASSAGES))), len(PASSAGES))
    assert len({score.value for score in whole.scores.values()}) > 1
    assert {at: score.value for at, score in part.scores.items()} == pytest.approx(
        {at: whole.scores[at].value for at in (2, 4)}, abs=1e-4
    )


async def test_a_judge_weighs_each_passage_of_each_comparison(models):
    comparisons, sink = [Comparison([0, 2, 3]), Comparison([4, 2])], ScoreSink()
    await models[1].compare(score_request(PASSAGES, make_query(QUERY)), comparisons, sink)
    assert [len(set(each.scores)) for each in comparisons] == [3, 2]
    assert (sink.failure, sink.stats.calls) == (None, 2)


@pytest.mark.parametrize(
    ("query", "instruction", "is_query_cut"),
    [(QUERY, "", False), (TOO_LONG, "", True), (PADDED, "", True), (QUERY, PADDED, True)],
    ids=["short", "long query", "padded query", "padded instruction"],
)
async def test_every_cut_is_reported(models, query, instruction, is_query_cut):
    scorer, judge = models
    request = score_request([RELEVANT, TOO_LONG, PADDED], make_query(query, instruction))
    scores = (await scores_of(scorer, request)).scores
    assert [scores[at][1:3] for at in range(3)] == [(is_cut, is_query_cut) for is_cut in (False, True, True)]
    await judge.compare(request, [comparison := Comparison([0, 1, 2])], ScoreSink())
    assert (list(map(bool, comparison.excerpts)), comparison.query_truncated) == (
        [False, True, True],
        is_query_cut,
    )


async def test_a_long_passage_is_read_where_it_matches(models):
    page, (scorer, judge) = f"{TOO_LONG} {RELEVANT} {TOO_LONG}", models
    request = score_request([page, RELEVANT], make_query(QUERY))
    assert (await scores_of(scorer, request.only([0]))).stats.calls == 2
    await judge.compare(request, [comparison := Comparison([0, 1])], ScoreSink())
    start, end, _ = comparison.excerpts[0]
    assert RELEVANT in page[start:end]


async def test_chunks_read_all_of_a_long_passage(models):
    request = score_request([TOO_LONG], make_query(QUERY)._replace(max_chunks=8))
    sink = await scores_of(models[0], request)
    assert (sink.scores[0].truncated, 1 < sink.stats.calls < 8) == (False, True)


async def test_what_was_scored_survives_a_cancellation(models):
    passages, sink = [f"{number} {LONG}" for number in range(2000)], ScoreSink()
    scoring = asyncio.create_task(models[0].score(score_request(passages, make_query(QUERY)), sink))
    await eventually(lambda: sink.scores)
    scoring.cancel()
    await asyncio.wait([scoring])
    assert 0 < len(sink.scores) < len(passages)
    assert sink.failure is None


async def test_it_describes_itself_and_its_speed(models):
    for model in models:
        assert (model.info.name.count("@"), model.info.takes_instruction) == (1, True)
        assert model.info.can_read(QUERY, [Passage(RELEVANT)])
        assert model.expected_seconds([Passage(RELEVANT)]) > 0
    assert len({model.info.fingerprint for model in models} - {None}) == 2
