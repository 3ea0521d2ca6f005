"""A real model behind a real broker."""

import asyncio
import math

import pytest

from benchmarks.texts import IRRELEVANT, PASSAGES, QUERY, RELEVANT
from rerankq import RerankClient, Reranker
from tests.support.helpers import order, record_passes
from tests.support.kafka import await_results, body, produce, running_worker
from tests.support.tiny_models import MINILM, stock_logits

QUERIES = [QUERY, "which platform for the Leeds train", "how to bake bread"]
DOCUMENTS = [RELEVANT, IRRELEVANT, "Bake the bread for forty minutes."]


async def test_one_forward_pass_carries_several_messages_each_scored_against_its_own_query(
    config, interceptor
):
    config.models["default"].device = "cpu"
    config.models["default"].precision = "fp32"
    await produce(
        config, *(body(n, query, documents=DOCUMENTS) for n, query in enumerate(QUERIES)), partition=0
    )
    async with Reranker(config, engines=interceptor.engines) as reranker:
        passes = record_passes(interceptor)
        async with running_worker(config, reranker):
            results = await await_results(config, len(QUERIES))

    assert max(len({prompt.prefix for prompt in prompts}) for prompts in passes) > 1
    for result in results:
        pairs = [(QUERIES[result.id], DOCUMENTS[index]) for index in order(result)]
        logits = [math.log(r.relevance_score / (1 - r.relevance_score)) for r in result.results]
        assert order(result)[0] == result.id
        assert logits == pytest.approx(stock_logits(MINILM, pairs), abs=1e-3)


async def test_waiting_in_the_topic_counts_against_a_deadline_and_a_backlog_without_one_is_ranked(config):
    await produce(config, body("late", QUERY, deadline_ms=200), body("patient", QUERY))
    await asyncio.sleep(0.2)
    async with (
        Reranker(config) as reranker,
        running_worker(config, reranker),
        RerankClient(config=config) as client,
    ):
        late, patient = sorted(await await_results(config, 2), key=lambda result: result.id)
        fresh = await client.rerank(QUERY, PASSAGES, deadline_ms=30_000, top_n=1)
    assert (late.status, late.reason, late.stages[0].calls) == ("fallback", "deadline", 0)
    assert (patient.status, patient.latency_ms.queue > 200) == ("ok", True)
    assert (fresh.status, order(fresh)) == ("ok", [PASSAGES.index(RELEVANT)])
