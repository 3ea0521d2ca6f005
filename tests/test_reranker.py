import asyncio
import math
import threading
import time

import pytest
import pytest_asyncio

from benchmarks.texts import IRRELEVANT, LONG, PASSAGES, QUERY, RELEVANT, RUSSIAN, RUSSIAN_QUERY, TOO_LONG
from rerankq import Config, Request, Reranker
from tests.support.helpers import eventually, order, reranker_with
from tests.support.tiny_models import MINILM, MULTILINGUAL, SMOLLM2

pytestmark = pytest.mark.asyncio(loop_scope="module")

PIPELINES = {
    "default": {"stages": [{"use": "fast"}]},
    "cascade": {"stages": [{"use": "fast"}, {"use": "judge", "depth": 2}]},
    "chunked": {"stages": [{"use": "fast", "max_chunks_per_doc": 8}]},
    "any-language": {"stages": [{"use": "fast", "other_languages": "multilingual"}]},
    "hurried": {"stages": [{"use": "fast"}], "deadline_ms": 1000},
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def reranker():
    models = {"fast": {"model": MINILM}, "judge": {"model": SMOLLM2}, "multilingual": {"model": MULTILINGUAL}}
    async with Reranker(Config(models=models, pipelines=PIPELINES)) as reranker:
        yield reranker


async def test_the_relevant_passage_comes_first(reranker):
    result = await reranker.rerank(QUERY, PASSAGES, top_n=1)
    assert (result.status, order(result)) == ("ok", [PASSAGES.index(RELEVANT)])
    assert result.stages[0].model.startswith(f"{MINILM}@")


async def test_a_cascade_shares_its_first_model_and_its_scores_with_other_pipelines(reranker):
    await reranker.rerank(QUERY, PASSAGES)
    result = await reranker.rerank(QUERY, PASSAGES, pipeline="cascade")
    assert [(stage.scored, stage.cached, stage.calls) for stage in result.stages] == [(6, 6, 0), (2, 0, 2)]
    assert [ranked.relevance_score is None for ranked in result.results] == [False] * 2 + [True] * 4


async def test_an_edited_document_is_scored_anew_under_the_same_id_and_version(reranker):
    before, after = [
        await reranker.rerank(QUERY, [{"id": 1, "version": 1, "text": text}]) for text in (RELEVANT, LONG)
    ]
    assert before.results[0].relevance_score > 0.9 > 0.1 > after.results[0].relevance_score


async def test_identical_requests_in_flight_cost_one(reranker):
    results = await asyncio.gather(*(reranker.rerank("turtle food", [*PASSAGES, LONG]) for _ in range(5)))
    assert sum(result.stages[0].calls for result in results) == len(PASSAGES)
    assert all(result.results == results[0].results for result in results)


async def test_cutting_is_reported_even_from_the_cache(reranker):
    for _ in range(2):
        result = await reranker.rerank(TOO_LONG, [TOO_LONG, RELEVANT])
        assert {ranked.index: ranked.truncated for ranked in result.results} == {0: True, 1: False}
        assert result.warnings == ["query_truncated"]


async def test_chunks_find_an_answer_near_the_end(reranker):
    documents = ["Turtles lay their eggs in sand.", f"{TOO_LONG} {RELEVANT}"]
    chunked = await reranker.rerank(QUERY, documents, pipeline="chunked")
    assert (order(chunked), chunked.results[0].truncated, chunked.results[0].span) == ([1, 0], False, None)


async def test_a_script_that_the_model_cannot_read_is_left_in_order(reranker):
    result = await reranker.rerank(RUSSIAN_QUERY, RUSSIAN, min_score=0.5)
    assert (result.status, result.reason, order(result)) == ("fallback", "unsupported_language", [0, 1, 2])
    assert (result.stages[0].calls, result.no_evidence) == (0, None)


async def test_a_second_model_takes_the_other_scripts(reranker):
    russian = await reranker.rerank(RUSSIAN_QUERY, RUSSIAN, pipeline="any-language")
    english = await reranker.rerank(QUERY, PASSAGES, pipeline="any-language")
    assert (russian.status, order(russian)[0]) == ("ok", 1)
    assert [result.stages[0].model.split("@")[0] for result in (russian, english)] == [MULTILINGUAL, MINILM]


async def test_an_unknown_pipeline(reranker):
    result = await reranker.rerank(QUERY, PASSAGES, pipeline="nope", id=3)
    assert (result.id, result.error.code) == (3, "unknown_pipeline")
    assert "'cascade'" in result.error.message


@pytest.mark.parametrize(
    ("fields", "options", "status"),
    [
        ({}, {"sent_at": 1}, "ok"),
        ({"deadline_ms": 0}, {}, "fallback"),
        ({"deadline_ms": 60_000}, {"sent_at": 1}, "fallback"),
        ({"deadline_ms": 0}, {"sent_at": time.time() + 1e6}, "fallback"),
        ({"deadline_ms": 60_000, "deadline_at": "2001-01-01T00:00:00Z"}, {}, "fallback"),
        ({"pipeline": "hurried"}, {"sent_at": 1}, "fallback"),
        ({"pipeline": "hurried"}, {"sent_at": 1, "bulk": True}, "ok"),
        ({"pipeline": "hurried", "deadline_ms": 1e15}, {"sent_at": 1}, "ok"),
    ],
)
async def test_which_deadline_applies(reranker, fields, options, status):
    result = await reranker.submit(Request(query=QUERY, documents=PASSAGES, **fields), **options)
    assert result.status == status


async def test_the_result_leaves_at_its_deadline_while_a_forward_pass_is_stuck(tiny, interceptor):
    unstuck, passes = threading.Event(), []

    def stuck_after_one_pass(run, prompts):
        passes.append(prompts)
        if len(passes) > 1:
            unstuck.wait()
        return run(prompts)

    async with reranker_with(tiny.settings("bert", batch_tokens=1), engines=interceptor.engines) as reranker:
        interceptor.around = stuck_after_one_pass
        try:
            result = await reranker.rerank(QUERY, PASSAGES, deadline_ms=1000)
        finally:
            unstuck.set()
    assert (result.status, result.reason, result.stages[0].scored) == ("partial", "deadline", 1)


async def test_a_non_finite_score_is_unscored_and_never_cached(tiny, interceptor, monkeypatch):
    async with reranker_with(tiny.settings("bert"), engines=interceptor.engines) as reranker:
        with monkeypatch.context() as patch:
            patch.setattr(interceptor, "around", lambda *_: [[-1], [math.nan], [1]])
            broken = await reranker.rerank(QUERY, ["a", "b", "c"])
        mended = await reranker.rerank(QUERY, ["a", "b", "c"])
    assert (broken.status, broken.reason, order(broken)) == ("partial", "model_error", [2, 1, 0])
    assert (mended.status, mended.stages[0].calls) == ("ok", 1)


async def test_a_small_request_overtakes_a_huge_one_which_still_finishes(tiny):
    async with reranker_with(tiny.settings("bert")) as reranker:
        huge = asyncio.create_task(reranker.rerank(QUERY, [f"{IRRELEVANT} {n}" for n in range(3000)]))
        await asyncio.sleep(0.05)
        assert (await reranker.rerank(QUERY, PASSAGES)).status == "ok"
        assert not huge.done()
        assert ((await huge).status, len((await huge).results)) == ("ok", 3000)


async def test_closing_fails_the_calls_in_flight_instead_of_leaving_them_waiting(tiny, interceptor):
    running, closing = threading.Event(), threading.Event()

    def held_until_closing(run, prompts):
        running.set()
        closing.wait()
        return run(prompts)

    async with reranker_with(tiny.settings("bert", batch_tokens=1), engines=interceptor.engines) as reranker:
        interceptor.around = held_until_closing
        call = asyncio.create_task(reranker.rerank(QUERY, PASSAGES))
        await eventually(running.is_set)
        asyncio.get_running_loop().call_soon(closing.set)
    result = await asyncio.wait_for(call, 10)
    assert (result.status, result.reason, result.stages[0].scored) == ("partial", "model_error", 1)
