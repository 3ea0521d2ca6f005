import asyncio
import signal
import subprocess

import pytest
from redis import Redis
from redis.exceptions import RedisError

from rerankq.kafka.local.broker import free_port
from rerankq.ranking.protocol import Passage, Score, Scoresheet, Urgency
from rerankq.scheduling import redis_store
from rerankq.scheduling.cache import CachedScorer, ScoreCache
from rerankq.scheduling.redis_store import RedisStore
from tests.support.fakes import TableScorer
from tests.support.helpers import eventually, question, reranker_with
from tests.support.programs import needs
from tests.support.texts import PASSAGES, QUERY
from tests.support.tiny_models import save_tiny_model

LOGITS = {"a": 1.5, "b": -2.25, "bc": 3, "c": 4}
ASKED = question("q")


async def scored(cache, passages, asked=ASKED, fingerprint="model", scorer=None):
    passages = [Passage(passage) if isinstance(passage, str) else passage for passage in passages]
    sheet = Scoresheet(asked, passages, Urgency(0))
    await CachedScorer(scorer or TableScorer(LOGITS), fingerprint, cache).score(sheet)
    return sheet


@pytest.fixture
def cache():
    return ScoreCache(100, 60)


async def test_only_misses_reach_the_model(cache):
    await scored(cache, "a")
    sheet = await scored(cache, "ba")
    assert (sheet.scores, sheet.cached, sheet.calls) == ({0: Score(-2.25), 1: Score(1.5)}, 1, 1)


@pytest.mark.parametrize(
    "change",
    [
        {"passages": [Passage("b", "1")]},
        {"passages": [Passage("bc", "2")]},
        {"passages": [Passage("c", "1")], "asked": question("qb")},
        {"asked": question("q", "be strict")},
        {"asked": question("q", max_query_tokens=9)},
        {"asked": question("q", max_document_tokens=9)},
        {"asked": ASKED._replace(max_chunks=2)},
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


class RedisServer:
    def __init__(self):
        self._port = free_port()
        self.url = f"redis://127.0.0.1:{self._port}"
        self.client = Redis.from_url(self.url)

    async def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self._port), "--save", ""]
        self.process = await asyncio.create_subprocess_exec(
            "redis-server", *options, stdout=subprocess.DEVNULL
        )
        await eventually(self._answers)

    async def kill(self):
        if self.process.returncode is None:
            self.process.kill()
            await self.process.wait()

    def _answers(self):
        try:
            return self.client.ping()
        except RedisError:
            return False


@pytest.fixture
async def redis():
    server = RedisServer()
    await server.start()
    yield server
    await server.kill()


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
        sheet = await scored(ScoreCache(100, 60, store), "cba")
        assert (sheet.calls, sheet.scores) == (0, {0: Score(4), 1: Score(-2.25), 2: Score(1.5)})
        assert redis.client.info("commandstats")["cmdstat_mget"]["calls"] == 1
        assert all(0 < redis.client.ttl(key) <= 60 for key in redis.client.scan_iter())

    async def test_a_burst_of_look_ups_all_hit(self, redis):
        store = RedisStore(redis.url, 60, timeout_s=20)
        await scored(ScoreCache(100, 60, store), "a")
        await eventually(redis.client.dbsize)
        sheets = await asyncio.gather(*(scored(ScoreCache(100, 60, store), "a") for _ in range(300)))
        await store.close()
        assert sum(sheet.cached for sheet in sheets) == 300

    async def test_a_damaged_entry_is_a_miss(self, redis, store):
        await scored(ScoreCache(100, 60, store), "a")
        [key] = await eventually(redis.client.keys)
        redis.client.set(key, b"junk")
        assert (await scored(ScoreCache(100, 60, store), "a")).calls == 1

    @pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL])
    async def test_a_slow_or_dead_server_only_costs_hits(self, redis, store, fault, monkeypatch):
        monkeypatch.setattr(redis_store, "REST_S", 0.1)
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
