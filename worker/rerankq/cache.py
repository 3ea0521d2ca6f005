"""The score cache, in memory and optionally in Redis. It is consulted before any text is tokenized."""

import asyncio
import hashlib
import math
import struct
import time
from collections.abc import Awaitable, Iterable, Sequence
from contextlib import AsyncExitStack
from typing import TypeVar

import orjson
from cachetools import TTLCache

from rerankq.concurrency import in_slices
from rerankq.config import CacheConfig
from rerankq.logs import log
from rerankq.ranking.types import Excerpt, Passage, Query, Score, Scorer, ScoreRequest, ScoreSink
from rerankq_client.errors import ConfigError, needing_extra

# Raise this when a change to tokenizing or to an engine changes scores, so that old ones are not found.
KEY_VERSION = 2
KEY_BYTES = 16
# Hashing more text than this takes about a millisecond, so it is done on a thread.
MAX_INLINE_CHARACTERS = 500_000

REDIS_KEY_PREFIX = b"rerankq:"
# A score's value and two flags, whether it has an excerpt, and that excerpt.
REDIS_VALUE = struct.Struct("<d???3I")
REDIS_WRITE_TIMEOUT_S = 1
MAX_PENDING_WRITES = 64
# After a failure Redis is not tried for this long, so that few requests wait on a dead server.
REDIS_PAUSE_S = 2
# A look-up may take this share of the time that a request has left.
MAX_SHARE_OF_DEADLINE = 0.25

T = TypeVar("T")


def score_keys(fingerprint: str, query: Query, inputs: Iterable[Sequence[Passage]]) -> list[bytes]:
    """The key of a model's answer to each input, which is the passages of one prompt."""
    # JSON marks where each part ends, so that two different inputs cannot give the same bytes.
    common = hashlib.sha256(orjson.dumps([KEY_VERSION, fingerprint, *query]))
    keys = []
    for passages in inputs:
        digest = common.copy()
        for text, version, body_start in passages:
            digest.update(orjson.dumps([text, repr(version), body_start]))
        keys.append(digest.digest()[:KEY_BYTES])
    return keys


class RedisStore:
    """The scores that workers share in Redis, as digests and numbers. Its failures cost only hits."""

    def __init__(self, url: str, ttl_seconds: float, timeout_s: float) -> None:
        with needing_extra("redis", "cache.redis_url"):
            from redis.asyncio import BlockingConnectionPool, Redis
            from redis.asyncio.retry import Retry
            from redis.backoff import NoBackoff
            from redis.exceptions import RedisError
        try:
            pool = BlockingConnectionPool.from_url(url, retry=Retry(NoBackoff(), 1))
        except ValueError:
            raise ConfigError("cache.redis_url should look like redis://host:6379/0") from None
        self._redis = Redis.from_pool(pool)
        self._failures = (RedisError, OSError)
        self._ttl_ms = math.ceil(ttl_seconds * 1000)
        self._timeout_s = timeout_s
        self._answered_at = 0.0
        self._paused_until = 0.0
        self._is_failing = False
        self._writes: set[asyncio.Task[None]] = set()

    async def connect(self) -> None:
        """Saves the first request the handshake, and reports a wrong address at start-up."""
        await self._attempt(self._redis.mget([REDIS_KEY_PREFIX]), REDIS_WRITE_TIMEOUT_S)

    async def close(self) -> None:
        await asyncio.gather(*self._writes)
        await self._redis.aclose()

    async def get(self, keys: list[bytes], deadline: float | None) -> list[Score | None]:
        now = time.monotonic()
        give_up_at = math.inf if deadline is None else now + MAX_SHARE_OF_DEADLINE * (deadline - now)
        found: list[Score | None] = []
        async for some in in_slices(keys):
            now, values = time.monotonic(), None
            if self._paused_until <= now < give_up_at:
                lookup = self._redis.mget([REDIS_KEY_PREFIX + key for key in some])
                values = await self._attempt(lookup, min(self._timeout_s, give_up_at - now))
            found += map(_unpack, values or [None] * len(some))
        return found

    def put(self, scores: list[tuple[bytes, Score]]) -> None:
        """Writes in the background."""
        if len(self._writes) < MAX_PENDING_WRITES:
            write = asyncio.create_task(self._write(scores))
            self._writes.add(write)
            write.add_done_callback(self._writes.discard)

    async def _write(self, scores: list[tuple[bytes, Score]]) -> None:
        async for some in in_slices(scores):
            if time.monotonic() >= self._paused_until:
                pipeline = self._redis.pipeline(transaction=False)
                for key, score in some:
                    pipeline.set(REDIS_KEY_PREFIX + key, _pack(score), px=self._ttl_ms)
                await self._attempt(pipeline.execute(), REDIS_WRITE_TIMEOUT_S)

    async def _attempt(self, call: Awaitable[T], timeout_s: float) -> T | None:
        started = time.monotonic()
        try:
            async with asyncio.timeout(timeout_s):
                reply = await call
        except self._failures as error:
            # Neither a tight deadline nor a queue for connections says anything about the server.
            was_hurried = isinstance(error, TimeoutError) and timeout_s < min(
                self._timeout_s, REDIS_WRITE_TIMEOUT_S
            )
            has_answered_others = self._answered_at >= started
            if not was_hurried and not has_answered_others:
                self._pause(error)
            return None
        self._is_failing, self._answered_at = False, time.monotonic()
        return reply

    def _pause(self, error: Exception) -> None:
        if not self._is_failing:
            log.warning("Redis is slow or down; ranking continues without it", error=type(error).__name__)
        self._is_failing = True
        self._paused_until = time.monotonic() + REDIS_PAUSE_S


def _pack(score: Score) -> bytes:
    flags = score.truncated, score.query_truncated, score.excerpt is not None
    return REDIS_VALUE.pack(score.value, *flags, *score.excerpt or Excerpt(0, 0))


def _unpack(value: object) -> Score | None:
    if not isinstance(value, bytes) or len(value) != REDIS_VALUE.size:
        return None
    number, truncated, query_truncated, has_excerpt, *excerpt = REDIS_VALUE.unpack(value)
    score = Score(number, truncated, query_truncated, Excerpt(*excerpt) if has_excerpt else None)
    return score if math.isfinite(score.value) else None


class ScoreCache:
    """A bounded, expiring cache in memory, in front of an optional Redis."""

    def __init__(self, max_entries: int, ttl_seconds: float, redis: RedisStore | None = None) -> None:
        self._memory: TTLCache[bytes, Score] = TTLCache(max_entries, ttl_seconds)
        self._redis = redis

    async def load(self, keys: dict[int, bytes], deadline: float | None, sink: ScoreSink) -> None:
        """Writes the scores that it has to the sink. `keys` has the key of each position."""
        misses = []
        async for positions in in_slices(list(keys)):
            with self._memory.timer:  # One reading of the clock serves all the look-ups.
                for position in positions:
                    if (key := keys[position]) in self._memory:
                        sink.scores[position] = self._memory[key]
                        sink.stats.cached += 1
                    else:
                        misses.append(position)
        if not self._redis or not misses:
            return
        found = await self._redis.get([keys[position] for position in misses], deadline)
        hits = {position: score for position, score in zip(misses, found, strict=True) if score}
        sink.scores |= hits
        sink.stats.cached += len(hits)
        await self._remember([(keys[position], score) for position, score in hits.items()])

    async def save(self, scores: list[tuple[bytes, Score]]) -> None:
        if self._redis and scores:
            self._redis.put(scores)
        await self._remember(scores)

    async def _remember(self, scores: list[tuple[bytes, Score]]) -> None:
        async for some in in_slices(scores):
            with self._memory.timer:
                self._memory.update(some)


async def open_cache(config: CacheConfig, resources: AsyncExitStack) -> ScoreCache | None:
    if not config.enabled:
        return None
    redis = None
    if config.redis_url is not None:
        redis = RedisStore(
            config.redis_url.get_secret_value(), config.ttl_seconds, config.redis_timeout_ms / 1000
        )
        resources.push_async_callback(redis.close)
        await redis.connect()
    return ScoreCache(config.max_entries, config.ttl_seconds, redis)


class CachedScorer:
    """A scorer that asks its model only for the scores that the cache lacks."""

    def __init__(self, scorer: Scorer, fingerprint: str, cache: ScoreCache) -> None:
        self.info = scorer.info
        self._scorer = scorer
        self._fingerprint = hashlib.sha256(fingerprint.encode()).hexdigest()
        self._cache = cache

    def expected_seconds(self, passages: list[Passage]) -> float:
        return self._scorer.expected_seconds(passages)

    async def score(self, request: ScoreRequest, sink: ScoreSink) -> None:
        keys = await self._keys(request)
        await self._cache.load(keys, request.priority.deadline, sink)
        misses = [position for position in keys if position not in sink.scores]
        if not misses:
            return
        try:
            await self._scorer.score(request.only(misses) if len(misses) < len(keys) else request, sink)
        finally:
            await self._cache.save(
                [(keys[position], sink.scores[position]) for position in misses if position in sink.scores]
            )

    async def _keys(self, request: ScoreRequest) -> dict[int, bytes]:
        query, keys = request.query, []
        async for passages in in_slices(list(request.passages.values())):
            arguments = self._fingerprint, query, zip(passages)
            characters = len(query.text) + len(query.instruction) + sum([len(each.text) for each in passages])
            if characters <= MAX_INLINE_CHARACTERS:
                keys += score_keys(*arguments)
            else:
                keys += await asyncio.to_thread(score_keys, *arguments)
        return dict(zip(request.passages, keys, strict=True))
