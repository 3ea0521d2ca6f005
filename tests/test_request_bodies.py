"""The bodies of other rerank APIs, ranked by a real model."""

import time
from pathlib import Path

import orjson
import pytest
import pytest_asyncio

from benchmarks.texts import IRRELEVANT, QUERY, RELEVANT, TOO_LONG
from rerankq import Config, Request, Reranker
from rerankq.codecs import decode
from rerankq.reranker import CompletedRequest, seconds_allowed
from rerankq.routing import find_pipeline
from rerankq.server.monitor import Monitor
from rerankq_client.settings import Limits
from tests.support.helpers import order
from tests.support.tiny_models import MINILM

SHAPES = (Path(__file__).parent / "cases/shapes.jsonl").read_bytes().splitlines()
SEVERAL = Config(
    models={"fast": {"model": "org/small"}, "judge": {"model": "org/large"}},
    pipelines={
        "default": {"stages": [{"use": "fast"}, {"use": "judge"}]},
        "quick": {"stages": [{"use": "fast"}], "deadline_ms": 500},
    },
)

in_module_loop = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def reranker():
    async with Reranker(Config(pipelines={"only": {"stages": [{"use": "default"}]}})) as reranker:
        yield reranker


@in_module_loop
@pytest.mark.parametrize("raw", SHAPES, ids=lambda raw: raw.split(b'"')[3].decode())
async def test_shapes(reranker, raw):
    request = decode(raw, 0, Limits())
    result = await reranker.submit(request.model_copy(update={"pipeline": "only"}))
    best = orjson.loads(result.to_json())["results"][0]
    assert (result.status, best["index"]) == ("ok", 1)
    assert best["id"] == {"search-hits": "b", "content": "b", "one-lacks-text": 2}.get(result.id)


@in_module_loop
@pytest.mark.parametrize(
    ("options", "warnings"),
    [
        ({}, []),
        ({"model": "only"}, []),
        ({"model": "rerank-v3.5"}, ["model_ignored"]),
        ({"priority": 1, "max_chunks_per_doc": 10, "relevant_spans": {"mode": "disabled"}}, []),
        ({"truncate": False, "truncation_direction": "Left", "raw_scores": False}, []),
        ({"raw_scores": True}, ["raw_scores_ignored"]),
        ({"return_embeddings": True}, ["return_embeddings_ignored"]),
        ({"relevant_spans": {"mode": "enabled"}}, ["relevant_spans_ignored"]),
        ({"rank_fields": ["text", "titel"]}, ["rank_field_missing"]),
        ({"rank_fields": ["text", "title"]}, []),
    ],
)
async def test_an_option_that_is_not_followed_gives_a_warning(reranker, options, warnings):
    documents = [{"text": IRRELEVANT, "version": [1]}, {"title": "A", "text": RELEVANT, "version": {}}]
    result = await reranker.rerank(QUERY, documents, **{"model": MINILM} | options)
    assert (result.pipeline, order(result), result.warnings) == ("only", [1, 0], warnings)


@in_module_loop
async def test_cutting_that_was_not_wanted_gives_a_warning_even_outside_the_top(reranker):
    options = {"truncation": False, "truncation_direction": "left", "top_k": 1}
    result = await reranker.rerank(QUERY, [TOO_LONG, RELEVANT], model=MINILM, **options)
    assert (order(result), result.warnings) == ([1], ["truncate_ignored", "truncation_direction_ignored"])


@in_module_loop
async def test_half_an_emoji_from_python(reranker):
    documents = [IRRELEVANT, {"id": "\udc00", "text": f"{RELEVANT}\ud83d"}]
    result = await reranker.rerank(f"{QUERY}\ud83d", documents, model=MINILM, return_documents=True)
    assert orjson.loads(result.to_json())["results"][0]["document"]["text"] == f"{RELEVANT}\ufffd"


@in_module_loop
async def test_monitoring_counts_the_pipeline_that_the_model_picked(reranker):
    request, monitor = Request(query=QUERY, documents=[RELEVANT], model=MINILM), Monitor(reranker.config)
    monitor.on_completed(CompletedRequest(request, await reranker.submit(request), [], False, time.time()))
    samples = [sample for family in monitor.metrics.registry.collect() for sample in family.samples]
    counted = [
        each.labels["pipeline"] for each in samples if each.name.endswith("results_total") and each.value
    ]
    assert counted == ["only"]


@pytest.mark.parametrize(
    ("fields", "pipeline", "seconds"),
    [
        ({}, "default", None),
        ({"model": ""}, "default", None),
        ({"model": "quick"}, "quick", 0.5),
        ({"model": "org/small"}, "quick", 0.5),
        ({"model": "fast"}, "quick", 0.5),
        ({"model": "org/large"}, "default", None),
        ({"model": "quick", "pipeline": "default"}, "default", None),
        ({"model": "quick", "pipeline": "absent"}, None, 0),
        ({"model": "org/another"}, None, 0),
    ],
)
def test_a_model_picks_a_pipeline_and_so_its_deadline(fields, pipeline, seconds):
    built = Request(query="q", documents=[], **fields)
    for request in (built, decode(built.to_json(), 0, Limits())):
        assert find_pipeline(SEVERAL, request) == pipeline
        assert seconds_allowed(SEVERAL, request, 0, bulk=False) == seconds


@in_module_loop
async def test_an_unknown_model_is_refused_where_there_is_a_choice():
    pipelines = {name: {"stages": [{"use": "default"}]} for name in ("default", "other")}
    async with Reranker(Config(pipelines=pipelines)) as reranker:
        error = (await reranker.rerank(QUERY, [RELEVANT], model="org/another")).error
    assert error.code == "unknown_pipeline"
    assert "the model 'org/another'; the pipelines are ['default', 'other']" in error.message
