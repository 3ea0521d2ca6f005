"""A huge request leaves the event loop to others. Work is counted here; benchmarks/loop_stall.py times it."""

import asyncio
import hashlib
import sys
import threading

import pytest

from benchmarks.servers import RedisServer
from rerankq import Request
from rerankq.cache import CachedScorer, RedisStore, ScoreCache
from rerankq.ranking.types import Priority
from tests.support.fakes import PerfectJudge, TableScorer, pipeline_of, rank
from tests.support.helpers import order
from tests.support.programs import needs

DOCUMENTS = [str(number) for number in range(600)]
LOGITS = {text: int(text) / 100 for text in DOCUMENTS}


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr("rerankq.concurrency.SLICE_ITEMS", 10)


async def with_longest_step(pipeline, **fields):
    """The result, and the most Python functions that were called in one iteration of the event loop."""
    calls = most = 0

    def count(frame, event, _):
        nonlocal calls
        calls += event == "call" and "tests" not in frame.f_code.co_filename

    request = Request(query="q", documents=DOCUMENTS, **fields)
    ranking = asyncio.create_task(pipeline.rank(request, Priority(0, bulk=True)))
    sys.setprofile(count)
    try:
        while not ranking.done():
            await asyncio.sleep(0)
            most, calls = max(most, calls), 0
    finally:
        sys.setprofile(None)
    return ranking.result(), most


class SlicingScorer(TableScorer):
    async def score(self, request, sink):
        positions = list(request.passages)
        for start in range(0, len(positions), 10):
            await asyncio.sleep(0)
            await super().score(request.only(positions[start : start + 10]), sink)


def cached_pipeline(redis=None):
    return pipeline_of({"m": CachedScorer(SlicingScorer(LOGITS), "model", ScoreCache(1000, 60, redis))})


async def test_no_step_of_a_pointwise_ranking_does_work_for_every_document():
    pipeline = cached_pipeline()
    for cached in (0, len(DOCUMENTS)):
        result, calls = await with_longest_step(pipeline, min_score=0.7, return_documents=True)
        assert (order(result), result.stages[0].cached) == (list(range(599, 84, -1)), cached)
        assert result.results[0].document == "599"
        assert calls < len(DOCUMENTS)


@needs("redis-server")
async def test_nor_does_writing_to_redis_or_reading_from_it():
    async with RedisServer() as server:
        for cached in (0, len(DOCUMENTS)):
            store = RedisStore(server.url, 60, timeout_s=20)
            await store.connect()
            result, calls = await with_longest_step(cached_pipeline(store))
            await store.close()
            assert (result.stages[0].cached, server.client.dbsize()) == (cached, len(DOCUMENTS))
            assert calls < len(DOCUMENTS)


@pytest.mark.parametrize("mode", ["pairwise", "setwise", "listwise"])
async def test_nor_does_a_ranking_by_comparisons(mode):
    class YieldingJudge(PerfectJudge):
        async def compare(self, *arguments):
            await asyncio.sleep(0)
            await super().compare(*arguments)

    result, calls = await with_longest_step(pipeline_of({"m": YieldingJudge()}, [{"use": "m", "mode": mode}]))
    assert order(result)[:3] == [599, 598, 597]
    assert calls < len(DOCUMENTS)


async def test_only_long_text_is_hashed_on_a_thread(monkeypatch):
    pipeline, threads = cached_pipeline(), []

    def sha256(data, original=hashlib.sha256):
        threads.append(threading.current_thread())
        return original(data)

    monkeypatch.setattr(hashlib, "sha256", sha256)
    for text in ("short", "long" * 10**6):
        await rank(pipeline, [text])
    assert [thread is threading.current_thread() for thread in threads] == [True, False]
