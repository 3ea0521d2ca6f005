import asyncio
import signal
from types import SimpleNamespace

import pytest

from benchmarks.servers import RedisServer
from benchmarks.texts import PASSAGES, QUERY
from rerankq.cache import CachedScorer, RedisStore, ScoreCache
from rerankq.ranking.types import Excerpt, Passage, Score, ScoreSink
from tests.support.fakes import TableScorer
from tests.support.helpers import eventually, make_query, reranker_with, score_request
from tests.support.programs import needs
from tests.support.tiny_models import save_tiny_model

LOGITS = {"a": 1.5, "b": -2.25, "bc": 3, "c": 4}
ASKED = make_query("q")


async def scored(cache, passages, asked=ASKED, fingerprint="model", scorer=None):
    sink = ScoreSink()
    await CachedScorer(scorer or TableScorer(LOGITS), fingerprint, cache).score(
        score_request(passages, asked), sink
    )
    return SimpleNamespace(scores=sink.scores, cached=sink.stats.cached, calls=sink.stats.calls)


@pytest.fixture
def cache():
    return ScoreCache(100, 60)


async def test_only_misses_reach_the_model(cache):
    await scored(cache, "a")
    outcome = await scored(cache, "ba")
    assert (outcome.scores, outcome.cached, outcome.calls) == ({0: Score(-2.25), 1: Score(1.5)}, 1, 1)


@pytest.mark.parametrize(
    "change",
    [
        {"passages": [Passage("b", "1")]},
        {"passages": [Passage("bc", "2")]},
        {"passages": [Passage("c", "1")], "asked": make_query("qb")},
        {"asked": make_query("q", "be strict")},
        {"asked": make_query("q", max_query_tokens=9)},
        {"asked": make_query("q", max_document_tokens=9)},
        {"asked": ASKED._replace(max_chunks=2)},
        {"asked": ASKED._replace(best_window=False)},
        {"passages": [Passage("bc", "1", body_start=2)]},
        {"fingerprint": "another"},
    ],
)
async def test_no_change_gets_an_old_score(cache, change):
    original = {"passages": [Passage("bc", "1")]}
    await scored(cache, **original)
    assert (await scored(cache, **original | change)).cached == 0
    assert (await scored(cache, **original)).cached == 1


async def test_bounded_and_expiring():
    small, brief = ScoreCache(2, 60), ScoreCache(100, 0.01)
    for cache in small, brief:
        await scored(cache, "abc")
    await asyncio.sleep(0.02)
    assert [(await scored(cache, "abc")).cached for cache in (small, brief)] == [2, 0]


async def test_what_was_scored_before_a_deadline_is_kept_and_a_failure_is_not(cache):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(scored(cache, "ab", scorer=TableScorer({"a": 1}, hangs=True)), 0.05)
    assert (await scored(cache, "ab")).cached == 1


@pytest.fixture
async def redis():
    async with RedisServer() as server:
        yield server


@pytest.fixture
async def store(redis):
    store = RedisStore(redis.url, 60, timeout_s=0.5)
    yield store
    await store.close()


@needs("redis-server")
class TestRedis:
    async def test_workers_share_expiring_scores_with_one_round_trip(self, redis, store):
        await scored(ScoreCache(100, 60, store), "abc")
        await eventually(lambda: redis.client.dbsize() == 3)
        redis.client.config_resetstat()
        outcome = await scored(ScoreCache(100, 60, store), "cba")
        assert (outcome.calls, outcome.scores) == (0, {0: Score(4), 1: Score(-2.25), 2: Score(1.5)})
        assert redis.client.info("commandstats")["cmdstat_mget"]["calls"] == 1
        assert all(0 < redis.client.ttl(key) <= 60 for key in redis.client.scan_iter())

    async def test_a_score_keeps_its_excerpt(self, redis, store):
        scores = [
            Score(1, True, False, Excerpt(70_000, 72_000, 9)),
            Score(2, True, True, Excerpt(0, 0)),
            Score(3),
        ]
        store.put(list(zip([b"a", b"b", b"c"], scores, strict=True)))
        await eventually(lambda: redis.client.dbsize() == 3)
        assert await store.get([b"a", b"b", b"c"], None) == scores

    async def test_a_burst_of_look_ups_all_hit(self, redis):
        store = RedisStore(redis.url, 60, timeout_s=20)
        await scored(ScoreCache(100, 60, store), "a")
        await eventually(redis.client.dbsize)
        outcomes = await asyncio.gather(*(scored(ScoreCache(100, 60, store), "a") for _ in range(300)))
        await store.close()
        assert sum(outcome.cached for outcome in outcomes) == 300

    async def test_a_damaged_entry_is_a_miss(self, redis, store):
        await scored(ScoreCache(100, 60, store), "a")
        [key] = await eventually(redis.client.keys)
        redis.client.set(key, b"junk")
        assert (await scored(ScoreCache(100, 60, store), "a")).calls == 1

    @pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL])
    async def test_a_slow_or_dead_server_only_costs_hits(self, redis, store, fault, monkeypatch):
        monkeypatch.setattr("rerankq.cache.REDIS_PAUSE_S", 0.1)
        await store.connect()
        redis.process.send_signal(fault)
        assert (await scored(ScoreCache(100, 60, store), "ab")).calls == 2

        await redis.kill()
        await redis.start()

        async def hits_again():
            return (await scored(ScoreCache(100, 60, store), "ab")).cached == 2

        await eventually(hits_again)

    async def test_only_the_very_same_model_finds_a_score(self, redis, tmp_path):
        async def cached(**model):
            model = {
                "model": str(tmp_path),
                "self_check": False,
                "device": "cpu",
                "precision": "fp32",
                **model,
            }
            async with reranker_with(
                model, cache={"redis_url": redis.url, "redis_timeout_ms": 5000}
            ) as reranker:
                return (await reranker.rerank(QUERY, PASSAGES)).stages[0].cached

        save_tiny_model("llama", tmp_path)
        assert [await cached(), await cached()] == [0, len(PASSAGES)]
        assert await cached(precision="bf16") == 0
        assert await cached(profile="qwen3-reranker") == 0
        save_tiny_model("llama", tmp_path, seed=1)
        assert await cached() == 0
        assert not any(b"turtle" in key + redis.client.get(key) for key in redis.client.scan_iter())
