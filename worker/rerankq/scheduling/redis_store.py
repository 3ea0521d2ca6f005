"""Shares scores among workers through Redis. Only digests and numbers are stored there."""

import asyncio
import math
import struct
import time
from collections.abc import Awaitable
from typing import TypeVar

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from rerankq.errors import ConfigError
from rerankq.logs import log
from rerankq.ranking.protocol import Score

KEY_PREFIX = b"rerankq:"
ENCODING = struct.Struct("<d??")
WRITE_TIMEOUT_S = 1
MAX_PENDING_WRITES = 64
# After a failure Redis is left alone for this long, so that few requests wait on a dead server.
REST_S = 2
# A look-up may take this share of the time that a request has left.
MAX_SHARE_OF_DEADLINE = 0.25

T = TypeVar("T")


class RedisStore:
    def __init__(self, url: str, ttl_seconds: float, timeout_s: float) -> None:
        try:
            pool = BlockingConnectionPool.from_url(url, retry=Retry(NoBackoff(), 1))
        except ValueError:
            raise ConfigError("cache.redis_url should look like redis://host:6379/0") from None
        self._redis = Redis.from_pool(pool)
        self._answered_at = 0.0
        self._ttl_ms = math.ceil(ttl_seconds * 1000)
        self._timeout_s = timeout_s
        self._resting_until = 0.0
        self._is_failing = False
        self._writes: set[asyncio.Task[object]] = set()

    async def connect(self) -> None:
        """Spare the first request the handshake, and report a wrong address at start-up."""
        await self._attempt(self._redis.mget([KEY_PREFIX]), WRITE_TIMEOUT_S)

    async def close(self) -> None:
        await asyncio.gather(*self._writes)
        await self._redis.aclose()

    async def get(self, keys: list[bytes], deadline: float | None) -> list[Score | None]:
        now = time.monotonic()
        values = None
        if now >= self._resting_until:
            patience_s = math.inf if deadline is None else MAX_SHARE_OF_DEADLINE * (deadline - now)
            lookup = self._redis.mget([KEY_PREFIX + key for key in keys])
            values = await self._attempt(lookup, min(self._timeout_s, patience_s))
        return [_decode(value) for value in values or [None] * len(keys)]

    def put(self, scores: dict[bytes, Score]) -> None:
        if time.monotonic() < self._resting_until or len(self._writes) >= MAX_PENDING_WRITES:
            return
        pipeline = self._redis.pipeline(transaction=False)
        for key, score in scores.items():
            pipeline.set(KEY_PREFIX + key, ENCODING.pack(*score), px=self._ttl_ms)
        write: asyncio.Task[object] = asyncio.create_task(self._attempt(pipeline.execute(), WRITE_TIMEOUT_S))
        self._writes.add(write)
        write.add_done_callback(self._writes.discard)

    async def _attempt(self, call: Awaitable[T], timeout_s: float) -> T | None:
        started = time.monotonic()
        try:
            async with asyncio.timeout(timeout_s):
                reply = await call
        except (RedisError, OSError) as error:
            # Neither a tight deadline nor a queue for connections says anything about the server.
            had_its_time = not isinstance(error, TimeoutError) or timeout_s >= min(
                self._timeout_s, WRITE_TIMEOUT_S
            )
            if had_its_time and self._answered_at < started:
                self._rest(error)
            return None
        self._is_failing, self._answered_at = False, time.monotonic()
        return reply

    def _rest(self, error: Exception) -> None:
        if not self._is_failing:
            log.warning("Redis is slow or away; ranking goes on without it", error=type(error).__name__)
        self._is_failing = True
        self._resting_until = time.monotonic() + REST_S


def _decode(value: object) -> Score | None:
    if not isinstance(value, bytes) or len(value) != ENCODING.size:
        return None
    score = Score(*ENCODING.unpack(value))
    return score if math.isfinite(score.value) else None
